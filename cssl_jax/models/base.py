"""What a model family provides. A family is one subclass of `Backbone`, in a file of its own."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError
from cssl_jax.fields import Count, Natural, Positive
from cssl_jax.models.layers import Activation, OnnxGraph, Tensors
from cssl_jax.system import formats

Keys = dict[str, Any]  # Values for some of the keys `encoder.*`.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The keys `encoder.*`. A size that is 0 or empty is that of the name.

    Widths and heads are those of the first stage. `auto` is filled in from `init_from`.
    """

    # Such as `resnet50` or `vit_small`. `auto` follows the pretrained model.
    name: str = "resnet18"
    init_from: str = ""  # The pretrained model.
    depths: tuple[Count, ...] = ()  # Blocks per stage. Empty follows `name`.
    width: Natural = 0  # The first stage's channels. 0 follows `name`.
    stem: Literal["standard", "small"] = "standard"  # ResNet's first layer: 7×7 or 3×3.
    small_stem_padding: Natural = 1  # The 3×3 stem's padding.
    heads: Natural = 0  # Attention heads. 0 follows `name`.
    patch_size: Natural = 0  # 0 follows `name`.
    # How a ViT's tokens become features.
    pooling: Literal["class_token", "mean", "auto"] = "class_token"
    positions: Literal["learned", "fixed"] = "learned"  # A ViT's position embeddings.
    window: Natural = 0  # Swin's window. 0 follows the image size.
    layer_scale: bool = False  # DINOv2's LayerScale.
    registers: Natural = 0  # A ViT's register tokens.
    norm_epsilon: Positive = 1e-6  # A ViT's layer norm ε.
    activation: Literal[Activation, "auto"] = "auto"  # `auto` follows the pretrained model.
    mlp_width: Natural = 0  # 0 means four times `width`.
    gated_mlp: bool = False  # A gated MLP, as in SwiGLU.
    projection: Natural = 0  # The width of CLIP's projection.
    stage_widths: tuple[Count, ...] = ()  # ConvNeXt's channels, if they do not double.
    network: str = ""  # Chooses among a checkpoint's networks.

    @property
    def applied_activation(self) -> Activation:
        if self.activation == "auto":
            return "silu" if self.gated_mlp else "gelu"
        return self.activation


class Backbone(nn.Module):
    """Images [view, image, height, width, 3] to the tokens or maps of its blocks.

    Besides the methods below, a family has an `input_shape`, `blocks`, a dict by the blocks' names,
    and their outputs' `widths`. Layers have PyTorch's names, so that a state dict needs no table.
    """

    _: dataclasses.KW_ONLY  # Options of training. A family ignores those that do not apply to it.
    rematerialize: bool = False
    fused_attention: bool = False
    frozen_statistics: bool = False  # Whether batch norm trains with its running ones, unchanged.

    variants: ClassVar[dict[str, tuple]]  # By `encoder.name`: depths, width, heads and patch size.
    architectures: ClassVar[str]  # Matches timm's `architecture` or transformers' `model_type`.
    # Of the fields in its `config.json`, any that is in none of these three must be unset.
    honoured_fields: ClassVar[dict[str, str]] = {}  # With the key `encoder.*` that each one sets.
    harmless_fields: ClassVar[str]  # Matches those that the shapes show, or that only a head reads.
    fixed_fields: ClassVar[dict[str, Any]] = {}  # With the one value that is computed here.
    usual_normalisation: ClassVar[tuple] = DataSettings.mean, DataSettings.std
    marks: ClassVar[tuple[str, ...]]  # In each library's names, a tensor that occurs once.
    other_names: ClassVar[dict[str, Any]] = {}  # For `re.sub`, in turn. An empty name is dropped.
    last_layer: ClassVar[str]  # In PyTorch, the classifier.

    has_attention = has_batch_norm = can_fuse_attention = can_drop_patches = False
    takes_any_size = False  # Whether a model's own size may leave a part of a patch unread.
    projection = 0  # The width of a last linear layer that lies in the classifier's place.
    default_last_blocks = 0  # How many of a pretrained model's blocks are trained, or 0 for all.
    token_scale = 1.0  # For `scale_tokens`, so that `timm_config` gives the same features.

    def __call__(
        self, x: Array, train: bool, *, pooled: bool = True, joined: bool = False, **options: Any
    ) -> Array:
        """The features [view, image, feature_dim], or the last block's tokens or map.

        `joined` puts those of the earlier `joined_blocks` in front of them.
        """
        indices = [*self.joined_blocks] if joined else [-1]
        *earlier, last = self.forward_intermediates(x, train, indices, **options)
        if not pooled:
            return last
        return jnp.concatenate([*map(self.pool, earlier), self.read_out(last)], axis=-1)

    def forward_intermediates(self, x: Array, train: bool, indices: Sequence[int]) -> list[Array]:
        """The outputs of the blocks at `indices`, from one pass."""
        raise NotImplementedError

    def pool(self, output: Array) -> Array:
        """Any block's output as one vector for each image."""
        raise NotImplementedError

    def read_out(self, output: Array) -> Array:
        """The model's own features, from the last block's output. It may have weights."""
        return self.pool(output)

    @property
    def feature_dim(self) -> int:
        return self.projection or self.widths[-1]

    @property
    def map_layer(self) -> str:
        """Where an export has a linear map: in the classifier's place, if that is free."""
        return formats.WHITENING if self.projection else self.last_layer

    @property
    def joined_blocks(self) -> dict[int, int]:
        """The widths of the blocks whose features a transform may read, by index.

        They end the last three stages. Stored maps depend on a family's choice, so it is final.
        """
        ends = {width: i for i, width in enumerate(self.widths)}
        return {i: width for width, i in [*ends.items()][-3:]}

    @property
    def levels(self) -> dict[str, int]:
        """The depth of each layer, with the blocks from 1. Layers that are not named lie at 0."""
        return {name: level for level, name in enumerate(self.blocks, start=1)}

    @classmethod
    def nearest_variant(cls, depths: tuple[int, ...], width: int) -> str:
        sizes = cls.variants
        return min(sizes, key=lambda name: (abs(sizes[name][1] - width), sizes[name][0] != depths))

    @classmethod
    def from_settings(cls, settings: Settings, image_size: int) -> Self:
        raise NotImplementedError

    @classmethod
    def recognise(cls, tensors: Tensors, network: str) -> tuple[Keys, Keys, int]:
        """What the shapes tell, usual values for what they do not, and the usual image size."""
        raise NotImplementedError

    @classmethod
    def with_defaults(cls, architecture: str, fields: dict[str, Any]) -> dict[str, Any]:
        """A config's fields, with what its library takes for the honoured ones that it omits."""
        return fields

    @classmethod
    def rename(cls, tensors: Tensors) -> Tensors:
        """A state dict from any library, under our names."""
        renamed = {}
        for name, tensor in tensors.items():
            for pattern, ours in cls.other_names.items():
                name = re.sub(pattern, ours, name)
            renamed[name] = tensor
        renamed.pop("", None)
        return renamed

    def convert(self, tensors: Tensors) -> Tensors:
        """As `rename`. A family also resizes here, where another library has a way of its own."""
        return self.rename(tensors)

    def resize(self, tensors: Tensors) -> Tensors:
        """A state dict under our names, for this image size."""
        return tensors

    @staticmethod
    def scale_tokens(tensors: Tensors, scale: float) -> Tensors:
        """Multiplies the weights that write to the tokens, which stands in for another epsilon."""
        return tensors

    def onnx(self, g: OnnxGraph, x: str, indices: Sequence[int]) -> list[str]:
        """Adds the operators from images [n, 3, size, size] to those blocks' pooled features."""
        raise NotImplementedError

    def timm_config(self) -> dict[str, Any]:
        """The `architecture` and `model_args` from which timm builds it."""
        raise NotImplementedError

    def torch_lines(self) -> list[str]:
        """Python that builds it as `model`, without a classifier. It may use `torch.nn` as `nn`."""
        return self.timm_lines()

    def timm_lines(self, *more: str) -> list[str]:
        architecture, arguments = self.timm_config().values()
        given = [f"{key}={value!r}" for key, value in arguments.items()]
        listed = ", ".join([repr(architecture), *given, *more, f"num_classes={self.projection}"])
        return ["import timm", f"model = timm.create_model(\n    {listed},\n)"]

    def torch_joining(self) -> list[str]:
        """Python that lists the `joined_blocks`' features as `parts`, from `model` and `x`."""
        raise NotImplementedError

    def torch_code(self, inputs: int = 0, outputs: int = 0) -> list[str]:
        """Whole Python that builds `model`, with a layer for any linear map."""
        lines = ["from torch import nn", *self.torch_lines()]
        if outputs:
            lines.append(f"model.{self.map_layer} = nn.Linear({inputs}, {outputs})")
        return lines


def count_layers(tensors: Tensors, pattern: str, first: int = 0) -> int:
    """For how many numbers in a row, from `first`, `pattern.format(number)` names a tensor."""
    return next(i for i in itertools.count(first) if pattern.format(i) not in tensors) - first


def join_layers(tensors: Tensors, parts: Sequence[str], joined: str) -> None:
    """Stacks the tensors whose names differ only in `parts`, where one layer here has several."""
    for first in [name for name in tensors if parts[0] in name]:
        names = [first.replace(parts[0], part) for part in parts]
        if len({np.shape(tensors.get(name, 0)) for name in names}) == 1:
            tensors[first.replace(parts[0], joined)] = np.concatenate([*map(tensors.pop, names)])


def require_multiple(what: str, value: int, factor: int, of: str) -> None:
    if value % factor:
        example = value + -value % factor
        raise UserError(
            f"{what} is {value}, but must be a multiple of {of}, {factor}, such as {example}."
        )


def resize_grid(
    rows: np.ndarray, side: int, antialias: bool = True, offset: float = 0
) -> np.ndarray:
    """A square grid of vectors at another side, bicubically. Anything else is left alone.

    Without antialiasing, it is sampled as for a side that is `offset` longer.
    """
    old = math.isqrt(len(rows))
    if old in (0, side) or rows.ndim != 2 or len(rows) != old**2:
        return rows
    grid = rows.reshape(old, old, -1).astype(np.float32)
    if antialias:
        resized = jax.image.resize(grid, (side, side, rows.shape[1]), "cubic", precision="highest")
        return np.asarray(resized).reshape(side**2, -1)
    # Without antialiasing PyTorch has another kernel, with a = -0.75, and repeats the edges.
    places = (np.arange(side)[:, None] + 0.5) * old / (side + offset) - 0.5
    taps = np.floor(places).astype(int) + np.arange(-1, 3)
    x = abs(taps - places)
    kernel = np.where(x < 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (((x - 5) * x + 8) * x - 4))
    weights = np.einsum("nt,nto->no", kernel, np.eye(old)[taps.clip(0, old - 1)])
    return np.einsum("yh,hwc,xw->yxc", weights, grid, weights, optimize=True).reshape(side**2, -1)
