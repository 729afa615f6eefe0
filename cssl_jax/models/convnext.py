"""ConvNeXt (Liu et al., 2022), with timm's structure and layer names."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from cssl_jax.errors import UserError
from cssl_jax.models.base import Backbone, Keys, Settings, count_layers
from cssl_jax.models.layers import Activation, FeedForward, OnnxGraph, Tensors, layer_norm, normal
from cssl_jax.models.transformer import PatchEmbedding
from cssl_jax.ops import cpu

_PATCH, _KERNEL = 4, 7
_SHALLOW, _DEEP = (2, 2, 6, 2), (3, 3, 27, 3)


class Block(nn.Module):
    epsilon: float
    mlp: FeedForward

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = nn.Conv(
            width,
            (_KERNEL, _KERNEL),
            feature_group_count=width,
            kernel_init=normal(0.02),
            bias_init=normal(0),
            conv_general_dilated=cpu.depthwise,
            name="conv_dw",
        )(x)
        y = self.mlp(layer_norm("norm", self.epsilon)(y))
        return x + y * self.param("gamma", nn.initializers.constant(1e-6), width, float)


class ConvNeXt(Backbone):
    """Its blocks give maps [view, image, row, column, channel]. A norm follows the last's mean."""

    depths: tuple[int, ...]
    stage_widths: tuple[int, ...]
    epsilon: float
    activation: Activation

    variants: ClassVar = {
        "convnext_atto": (_SHALLOW, 40, 0, _PATCH),
        "convnext_femto": (_SHALLOW, 48, 0, _PATCH),
        "convnext_pico": (_SHALLOW, 64, 0, _PATCH),
        "convnext_nano": ((2, 2, 8, 2), 80, 0, _PATCH),
        "convnext_tiny": ((3, 3, 9, 3), 96, 0, _PATCH),
        "convnext_small": (_DEEP, 96, 0, _PATCH),
        "convnext_base": (_DEEP, 128, 0, _PATCH),
        "convnext_large": (_DEEP, 192, 0, _PATCH),
    }
    architectures = "|".join([*variants, "convnext_xx?large", "(dinov3_)?convnext"])
    honoured_fields: ClassVar = {"norm_eps": "norm_epsilon"}
    honoured_fields |= {"act_layer": "activation", "hidden_act": "activation"}
    harmless_fields = "depths|dims|hidden_sizes|num_stages|conv_mlp|.*_init_(value|scale)"
    fixed_fields: ClassVar = {"global_pool": "avg", "output_stride": 32, "stem_type": "patch"}
    fixed_fields |= {"patch_size": _PATCH, "kernel_sizes": _KERNEL, "conv_bias": True}
    # timm's names, its authors', and transformers' for ConvNeXt and for DINOv3.
    marks = (
        "stages.0.blocks.0.conv_dw.weight",
        "stages.0.0.dwconv.weight",
        "encoder.stages.0.layers.0.dwconv.weight",
        "model.stages.0.layers.0.depthwise_conv.weight",
        "stages.0.layers.0.depthwise_conv.weight",
    )
    other_names: ClassVar = {
        r"^(encoder|model)\.|^norms\..*": "",
        r"^embeddings\.patch_embeddings": "stem.0",
        r"^embeddings\.layernorm": "stem.1",
        r"^downsample_layers\.(\d+)": r"stages.\1.downsample",
        "downsample_layers|downsampling_layer": "downsample",
        r"^stages\.0\.downsample": "stem",
        r"^(stages\.\d+)\.(?:layers\.)?(\d+)": r"\1.blocks.\2",
        "dwconv|depthwise_conv": "conv_dw",
        "pwconv|pointwise_conv": "mlp.fc",
        "layer_scale_parameter": "gamma",
        "layer_?norm": "norm",
        r"^norm\.": "head.norm.",
    }
    last_layer = "head.fc"

    @property
    def stride(self) -> int:
        return _PATCH << (len(self.depths) - 1)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """For initialisation. The weights suit any larger size."""
        return self.stride, self.stride, 3

    @property
    def blocks(self) -> dict[str, int]:
        """The stage of each."""
        depths = enumerate(self.depths)
        return {f"stages.{s}.blocks.{i}": s for s, depth in depths for i in range(depth)}

    @property
    def widths(self) -> list[int]:
        return [self.stage_widths[stage] for stage in self.blocks.values()]

    @property
    def joined_blocks(self) -> dict[int, int]:
        ends = [sum(self.depths[: stage + 1]) - 1 for stage in range(len(self.depths))]
        return {i: self.widths[i] for i in ends[-3:]}

    @property
    def levels(self) -> dict[str, int]:
        """A stage's downsampling counts as part of its first block."""
        levels = super().levels | {"head.norm": len(self.blocks) + 1}
        for stage in range(1, len(self.depths)):
            names = (f"stages.{stage}.downsample.{i}" for i in range(2))
            levels |= dict.fromkeys(names, levels[f"stages.{stage}.blocks.0"])
        return levels

    @nn.compact
    def forward_intermediates(self, x: Array, train: bool, indices: Sequence[int]) -> list[Array]:
        def strided(x: Array, size: int, width: int, name: str) -> Array:
            grid = x.shape[-2] // size
            return PatchEmbedding(size, width, name=name)(x).reshape(*x.shape[:2], grid, grid, -1)

        x = layer_norm("stem.1", self.epsilon)(strided(x, _PATCH, self.widths[0], "stem.0"))
        block = nn.remat(Block) if self.rematerialize and train else Block
        maps = []
        for name, stage in self.blocks.items():
            if stage and name.endswith(".0"):
                x = layer_norm(f"stages.{stage}.downsample.0", self.epsilon)(x)
                x = strided(x, 2, self.stage_widths[stage], f"stages.{stage}.downsample.1")
            x = block(self.epsilon, FeedForward(0, self.activation), name=name)(x)
            maps.append(x)
        return [maps[i] for i in indices]

    def pool(self, output: Array) -> Array:
        return output.mean(axis=(-3, -2), dtype=jnp.promote_types(output.dtype, jnp.float32))

    @nn.compact
    def read_out(self, output: Array) -> Array:
        return layer_norm("head.norm", self.epsilon)(self.pool(output))

    @classmethod
    def from_settings(cls, settings: Settings, image_size: int) -> Self:
        depths = settings.depths
        widths = settings.stage_widths or _doubling(settings.width, len(depths))
        if len(widths) != len(depths):
            raise UserError("encoder.stage_widths must have as many values as encoder.depths.")
        net = cls(depths, widths, settings.norm_epsilon, settings.applied_activation)
        if image_size < net.stride:
            raise UserError(f"The image size is {image_size}, but must be at least {net.stride}.")
        return net

    @classmethod
    def recognise(cls, tensors: Tensors, network: str) -> tuple[Keys, Keys, int]:
        stages = range(count_layers(tensors, "stages.{}.blocks.0.norm.bias"))
        depths = tuple(count_layers(tensors, f"stages.{s}.blocks.{{}}.norm.bias") for s in stages)
        widths = tuple(len(tensors[f"stages.{s}.blocks.0.norm.bias"]) for s in stages)
        keys: Keys = {"name": cls.nearest_variant(depths, widths[0]), "depths": depths}
        keys |= {"width": widths[0], "patch_size": _PATCH}
        if widths != _doubling(widths[0], len(widths)):
            keys["stage_widths"] = widths
        return keys, {"norm_epsilon": Settings.norm_epsilon}, 224

    @classmethod
    def with_defaults(cls, architecture: str, fields: dict[str, Any]) -> dict[str, Any]:
        fields = {"norm_eps": 1e-5 if architecture == "convnext_xxlarge" else 1e-6} | fields
        if architecture == "dinov3_convnext":
            fields["norm_eps"] = fields.pop("layer_norm_eps", 1e-6)
        elif fields.get("layer_norm_eps", 1) <= 1e-6:
            del fields["layer_norm_eps"]  # It is the last norm's alone, and too small to show.
        return fields

    @classmethod
    def rename(cls, tensors: Tensors) -> Tensors:
        """timm's small models have 1 × 1 convolutions in their MLPs."""
        return {
            name: t[..., 0, 0] if ".mlp." in name and t.ndim == 4 else t
            for name, t in super().rename(tensors).items()
        }

    def onnx(self, g: OnnxGraph, x: str, indices: Sequence[int]) -> list[str]:
        def conv(x: str, *arguments: Any, **options: Any) -> str:
            y = g.conv(g("Transpose", x, perm=[0, 3, 1, 2]), *arguments, **options)
            return g("Transpose", y, perm=[0, 2, 3, 1])

        x = g("Transpose", g.conv(x, "stem.0", _PATCH, padding=0), perm=[0, 2, 3, 1])
        x, maps = g.layer_norm(x, "stem.1", self.epsilon), []
        for name, stage in self.blocks.items():
            if stage and name.endswith(".0"):
                x = g.layer_norm(x, f"stages.{stage}.downsample.0", self.epsilon)
                x = conv(x, f"stages.{stage}.downsample.1", 2, padding=0)
            y = conv(x, f"{name}.conv_dw", 1, groups=self.stage_widths[stage])
            y = g.layer_norm(y, f"{name}.norm", self.epsilon)
            y = FeedForward(0, self.activation).onnx(g, y, name)
            maps.append(x := g("Add", x, g("Mul", y, g.tensors[f"{name}.gamma"])))
        *earlier, last = (g("ReduceMean", maps[i], axes=[1, 2], keepdims=0) for i in indices)
        return [*earlier, g.layer_norm(last, "head.norm", self.epsilon)]

    def timm_config(self) -> dict[str, Any]:
        if len(self.depths) != 4:
            raise UserError("timm builds a ConvNeXt only with four stages. Give --out=FILE.onnx.")
        arguments = {"depths": [*self.depths], "dims": [*self.stage_widths], "conv_mlp": False}
        arguments |= {"norm_eps": self.epsilon, "act_layer": self.activation}
        name = self.nearest_variant(self.depths, self.widths[0])
        return {"architecture": name, "model_args": arguments}

    def torch_joining(self) -> list[str]:
        return [
            "maps = model.forward_intermediates(x, 3, intermediates_only=True)",
            "parts = [each.mean((2, 3)) for each in maps[:-1]]",
            "parts.append(model.forward_head(maps[-1], pre_logits=True))",
        ]


def _doubling(width: int, stages: int) -> tuple[int, ...]:
    return tuple(width << stage for stage in range(stages))
