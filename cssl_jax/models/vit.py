"""The vision transformer (Dosovitskiy et al., 2021) and DINOv2, with timm's layer names."""

import math
import re
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.models.base import (
    Keys,
    Settings,
    count_layers,
    join_layers,
    require_multiple,
    resize_grid,
)
from cssl_jax.models.layers import Activation, FeedForward, OnnxGraph, Tensors, layer_norm, normal
from cssl_jax.models.transformer import Block, BlockShape, Layout, Replaced, Transformer, onnx_block

EPSILON = Settings.norm_epsilon  # timm's.
# By the size in timm's name for an architecture.
HEADS = {"tiny": 3, "xsmall": 4, "small": 6, "medium": 8, "betwixt": 10, "base": 12}
HEADS |= dict.fromkeys(("large", "so400m", "huge", "giant", "giantopt", "gigantic"), 16)
SIZES = "|".join(HEADS)
_USUAL_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16, 1152: 16, 1280: 16}  # By the width.
# What writes to the tokens. All that reads them has a layer norm first.
_INTO_TOKENS = r"cls_token|reg_token|pos_embed|patch_embed|norm_pre|blocks.*(attn\.proj|mlp\.fc2)"


class ViT(Transformer):
    """Every block's tokens are read through the last norm, as DINOv2's authors read them."""

    depth: int
    mean_pooling: bool = False  # The features are the patches' mean, not the class token.
    fixed_positions: bool = False  # They start as sines and cosines, and are not trained.
    layer_scale: bool = False  # A learned factor for each channel of a branch, as in DINOv2.
    registers: int = 0  # Further tokens, which no output reads (Darcet et al., 2024).
    epsilon: float = EPSILON
    mlp: FeedForward = FeedForward()

    variants: ClassVar = {
        "vit_tiny": ((12,), 192, 3, 16),
        "vit_small": ((12,), 384, 6, 16),
        "vit_base": ((12,), 768, 12, 16),
        "vit_large": ((24,), 1024, 16, 16),
        "vit_huge": ((32,), 1280, 16, 14),
        "vit_giant": ((40,), 1536, 24, 14),
    }
    architectures = (
        rf"(vit|deit3?)_({SIZES})_patch\d+_(reg\d_)?(\d+|dinov2)"
        r"|vit(_mae|_msn)?|dinov2(_with_registers)?"
    )
    honoured_fields: ClassVar = {"num_heads": "heads", "num_attention_heads": "heads"}
    honoured_fields |= {"act_layer": "activation", "hidden_act": "activation"}
    honoured_fields |= {"global_pool": "pooling", "layer_norm_eps": "norm_epsilon"}
    honoured_fields |= {"gated_mlp": "gated_mlp"}
    harmless_fields = (
        "patch_size|embed_dim|depth|mlp_ratio|init_values|reg_tokens|no_embed_class|hidden_size"
        "|num_hidden_layers|intermediate_size|layerscale_value|num_register_tokens|use_swiglu_ffn"
        "|use_mask_token|apply_layernorm|reshape_hidden_states|interpolate_(antialias|offset)"
        "|pooler_.*|encoder_stride|decoder_.*|mask_ratio|norm_pix_loss"
    )
    fixed_fields: ClassVar = dict.fromkeys(("qkv_bias", "proj_bias", "class_token"), True)
    marks: ClassVar[tuple[str, ...]] = (
        "patch_embed.proj.weight",
        "embeddings.patch_embeddings.projection.weight",
    )
    other_names: ClassVar = {
        r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",  # DINOv2 trains its blocks in numbered chunks.
        r"^(embeddings\.)?register_tokens": "reg_token",
        r"^embeddings\.patch_embeddings?(\.projection)?": "patch_embed.proj",
        r"^embeddings\.position_embedding(s|\.weight)": "pos_embed",
        r"^embeddings\.(cls_token|class_embedding)": "cls_token",
        r"^embeddings\.position_ids": "",
        r"^(encoder\.|model\.)?layers?\.": "blocks.",
        r"attention\.attention\.(q|k|v)[a-z]+": r"attn.\1_proj",
        r"(self_attn|attention)\.(o_proj|out_proj|output\.dense)": "attn.proj",
        r"self_attn|attention": "attn",
        r"intermediate\.dense|mlp\.(weights_in|w12)": "mlp.fc1",
        r"output\.dense|mlp\.(weights_out|w3|down_proj)": "mlp.fc2",
        r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
        "layernorm_before|layer_norm1": "norm1",
        "layernorm_after|layer_norm2": "norm2",
        "(post_)?layernorm": "norm",
    }
    layer_scales = ("ls1.gamma", "ls2.gamma")
    timm_name, timm_epsilon = "vit_{size}_patch{patch}_224", EPSILON
    last_layer = "head"
    can_fuse_attention = can_drop_patches = True

    @property
    def activation(self) -> Activation:
        return self.mlp.activation

    @property
    def leading_tokens(self) -> dict[str, int]:
        return {"cls_token": 1} | ({"reg_token": self.registers} if self.registers else {})

    @property
    def layout(self) -> Layout:
        grid = self.image_size // self.patch_size
        return Layout(grid, self.patch_size, leading=sum(self.leading_tokens.values()))

    @property
    def blocks(self) -> dict[str, BlockShape]:
        options = self.fused_attention, self.query_stride
        shape = BlockShape(self.width, self.heads, self.layout, *options)
        return {f"blocks.{i}": shape for i in range(self.depth)}

    @property
    def joined_blocks(self) -> dict[int, int]:
        """At a half, two thirds, five sixths and all of the depth."""
        earlier = {math.ceil(self.depth * sixths / 6) - 1: self.width for sixths in (3, 4, 5)}
        return earlier | {self.depth - 1: self.feature_dim}

    @property
    def _block_options(self) -> tuple[float, FeedForward, tuple[str, ...]]:
        return self.epsilon, self.mlp, self.layer_scales if self.layer_scale else ()

    def __call__(self, x: Array, train: bool, *, pooled: bool = True, **options: Any) -> Array:
        options["class_token_only"] = pooled and not self.mean_pooling
        return super().__call__(x, train, pooled=pooled, **options)

    @nn.compact
    def forward_intermediates(
        self,
        x: Array,
        train: bool,
        indices: Sequence[int],
        replaced: Replaced | None = None,
        visible: Array | None = None,  # MAE's masking: the patches to keep, [view, image, patch].
        kept: Array | None = None,
        class_token_only: bool = False,  # Whether the outputs may lack the other tokens.
    ) -> list[Array]:
        x = self.tokens(x, replaced, visible)
        block = nn.remat(Block) if self.rematerialize and train else Block
        outputs = []
        for i, (name, shape) in enumerate(self.blocks.items()):
            skips = class_token_only and i == self.depth - 1
            layer = block(shape, *self._block_options, skips, name=name)
            x = layer(x, None if kept is None else kept[i])
            outputs.append(x)
        norm = layer_norm("norm", self.epsilon)
        return [norm(outputs[i][..., : 1 if class_token_only else None, :]) for i in indices]

    @nn.nowrap
    def tokens(self, x: Array, replaced: Replaced | None, visible: Array | None) -> Array:
        """What the first block reads."""
        x = self.embed_patches(x)
        positions, leading = self.positions().astype(x.dtype), self.layout.leading
        x = (replaced(x) if replaced else x) + positions[:, leading:]
        if visible is not None:
            x = jnp.take_along_axis(x, visible[..., None], axis=-2)
        if not leading:
            return x
        counts = self.leading_tokens.items()
        learned = [self.param(name, normal(1e-6), (1, n, self.width)) for name, n in counts]
        first = jnp.concatenate(learned, axis=1) + positions[:, :leading]
        return jnp.concatenate([jnp.broadcast_to(first, x.shape[:2] + first.shape[1:]), x], axis=-2)

    @nn.nowrap
    def positions(self) -> Array:
        if not self.fixed_positions:
            return self.param("pos_embed", normal(0.02), (1, self.layout.keys, self.width))
        waves = sine_cosine_positions(self.layout.grid, self.width)[:, 1:]
        waves = np.pad(waves, ((0, 0), (self.layout.leading, 0), (0, 0)))
        return jax.lax.stop_gradient(self.param("pos_embed", lambda key: jnp.asarray(waves)))

    def pool(self, output: Array) -> Array:
        if self.mean_pooling:
            return output[..., self.layout.leading :, :].mean(axis=-2)
        return output[..., 0, :]

    @classmethod
    def from_settings(cls, settings: Settings, image_size: int) -> Self:
        patch, width, heads = settings.patch_size, settings.width, settings.heads
        if not cls.takes_any_size or image_size < patch:
            require_multiple("The image size", image_size, patch, "encoder.patch_size")
        return cls(image_size, patch, width, heads, sum(settings.depths)).clone(
            mean_pooling=settings.pooling == "mean",
            fixed_positions=settings.positions == "fixed",
            layer_scale=settings.layer_scale,
            registers=settings.registers,
            epsilon=settings.norm_epsilon,
            mlp=FeedForward(settings.mlp_width, settings.applied_activation, settings.gated_mlp),
        )

    @classmethod
    def recognise(cls, tensors: Tensors, network: str) -> tuple[Keys, Keys, int]:
        width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
        depths = (count_layers(tensors, "blocks.{}.norm1.weight"),)
        registers = tensors["reg_token"].shape[1] if "reg_token" in tensors else 0
        hidden = tensors["blocks.0.mlp.fc2.weight"].shape[1]
        keys = {"name": cls.nearest_variant(depths, width), "depths": depths, "width": width}
        keys |= {"patch_size": patch, "registers": registers}
        keys["layer_scale"] = f"blocks.0.{cls.layer_scales[0]}" in tensors
        keys["mlp_width"] = 0 if hidden == 4 * width else hidden
        keys["gated_mlp"] = len(tensors["blocks.0.mlp.fc1.weight"]) == 2 * hidden
        is_moco_small = width == 384 and network.endswith(("base_encoder", "momentum_encoder"))
        heads = width // 64 if keys["gated_mlp"] else _USUAL_HEADS.get(width, 0)
        leading = ("cls_token" in tensors) + registers
        size = 224
        if "pos_embed" in tensors:
            size = math.isqrt(max(tensors["pos_embed"].shape[1] - leading, 1)) * patch
        return keys, {"heads": 12 if is_moco_small else heads}, size

    @classmethod
    def with_defaults(cls, architecture: str, fields: dict[str, Any]) -> dict[str, Any]:
        if "_patch" not in architecture:
            epsilon = 1e-12 if architecture in ("vit", "vit_mae") else 1e-6
            gate = {"hidden_act": "silu"} if fields.get("use_swiglu_ffn") else {}
            return {"num_heads": 12, "act_layer": "gelu", "layer_norm_eps": epsilon} | fields | gate
        usual = {"num_heads": HEADS[architecture.split("_")[1]], "global_pool": "token"}
        if re.fullmatch("vit_giant_.*_dinov2", architecture):
            return usual | {"num_heads": 24, "act_layer": "silu"} | fields
        # Gated weights under another name need arguments that their config lacks.
        return usual | {"act_layer": "gelu", "gated_mlp": False} | fields

    @classmethod
    def rename(cls, tensors: Tensors) -> Tensors:
        tensors = super().rename(tensors)
        join_layers(tensors, (".q_proj.", ".k_proj.", ".v_proj."), ".qkv.")
        join_layers(tensors, (".gate_proj.", ".up_proj."), ".fc1.")
        for name in {"cls_token", "pos_embed"} & tensors.keys():
            tensors[name] = np.array(tensors[name], ndmin=3)
        # Every token has a position here. DINOv2's registers have none, nor may timm's class token.
        if {"cls_token", "pos_embed"} <= tensors.keys():
            positions = tensors["pos_embed"]
            registers = tensors["reg_token"].shape[1] if "reg_token" in tensors else 0
            leading = positions.shape[1] - math.isqrt(positions.shape[1]) ** 2
            if leading <= 1:
                places = np.full(1 + registers - leading, leading)
                tensors["pos_embed"] = np.insert(positions, places, 0, axis=1)
        return tensors

    def convert(self, tensors: Tensors) -> Tensors:
        """transformers and DINOv2's authors antialias the positions only with registers."""
        is_by_authors = self.layer_scale and "mask_token" in tensors
        is_timms = "pos_embed" in tensors and not is_by_authors
        antialias, offset = is_timms or self.registers > 0, 0.1 if is_by_authors else 0
        return self.resize(self.rename(tensors), antialias, offset)

    def resize(self, tensors: Tensors, antialias: bool = True, offset: float = 0) -> Tensors:
        if np.ndim(tensors.get("pos_embed", 0)) != 3:
            return tensors
        leading, patches = np.split(tensors["pos_embed"][0], [self.layout.leading])
        patches = resize_grid(patches, self.layout.grid, antialias, offset)
        return tensors | {"pos_embed": np.concatenate([leading, patches])[None]}

    @property
    def token_scale(self) -> float:  # type: ignore[override]
        """timm's epsilon is fixed. Its layer norm of c · x is that of x with epsilon / c²."""
        return (self.timm_epsilon / self.epsilon) ** 0.5

    @staticmethod
    def scale_tokens(tensors: Tensors, scale: float) -> Tensors:
        return tensors | {n: t * scale for n, t in tensors.items() if re.match(_INTO_TOKENS, n)}

    def onnx(self, g: OnnxGraph, x: str, indices: Sequence[int]) -> list[str]:
        x, outputs = self.onnx_tokens(g, x), []
        for name, shape in self.blocks.items():
            x = onnx_block(g, x, name, Block(shape, *self._block_options, parent=None))
            outputs.append(x)
        start, end = (self.layout.leading, self.layout.keys) if self.mean_pooling else (0, 1)
        tokens = (g("Slice", outputs[i], [start], [end], [1]) for i in indices)
        *earlier, last = (g.layer_norm(each, "norm", self.epsilon) for each in tokens)
        read = [*earlier, self.onnx_read_out(g, last)]
        return [g("ReduceMean", each, axes=[1], keepdims=0) for each in read]

    def onnx_tokens(self, g: OnnxGraph, x: str) -> str:
        leading = self.layout.leading
        learned = [g.tensors[name] for name in self.leading_tokens]
        added = np.concatenate([*learned, np.zeros((1, self.layout.grid**2, self.width))], axis=1)
        x = g("Pad", self.onnx_patches(g, x), [0, leading, 0, 0, 0, 0])
        return g("Add", x, added + g.tensors.get("pos_embed", 0))

    def onnx_read_out(self, g: OnnxGraph, tokens: str) -> str:
        """From the last block's tokens that are pooled, those whose mean is the features."""
        return tokens

    def timm_config(self) -> dict[str, Any]:
        arguments = self.timm_sizes | {"depth": self.depth, "num_heads": self.heads}
        arguments["mlp_ratio"] = self.timm_ratio(self.mlp.first_width(self.width))
        arguments |= {"act_layer": self.activation, "init_values": float(self.layer_scale)}
        if self.mean_pooling:  # By default timm would move the last norm behind the mean.
            arguments |= {"global_pool": "avg", "fc_norm": False}
        if self.registers:
            arguments["reg_tokens"] = self.registers
        name = "vit_giant_patch14_dinov2" if self.mlp.gated else self.timm_architecture
        return {"architecture": name, "model_args": arguments}

    @property
    def timm_architecture(self) -> str:
        variant = self.nearest_variant((self.depth,), self.width)
        return self.timm_name.format(size=variant.split("_")[1], patch=self.variants[variant][3])

    def timm_ratio(self, hidden: int) -> float:
        """timm rounds its product with the width down."""
        return (hidden + 0.5 * bool(hidden % self.width)) / self.width

    def torch_joining(self) -> list[str]:
        pooled = "patches.mean((2, 3))" if self.mean_pooling else "leading[:, 0]"
        return [
            "options = dict(norm=True, return_prefix_tokens=True, intermediates_only=True)",
            f"tokens = model.forward_intermediates(x, {[*self.joined_blocks]}, **options)",
            f"parts = [{pooled} for patches, leading in tokens]",
        ]

    def torch_lines(self) -> list[str]:
        norm = f"norm_layer=partial(nn.LayerNorm, eps={self.epsilon})"
        lines = ["from functools import partial", *self.timm_lines(norm)]
        if self.fixed_positions:
            lines.append("model.pos_embed.requires_grad_(False)")
        return lines


def sine_cosine_positions(grid: int, width: int) -> np.ndarray:
    """[1, token, width] as in MAE: zeros for the class token, then waves of the column and row."""
    rows, columns = np.indices((grid, grid)).reshape(2, -1, 1)
    rates = 1e4 ** -(np.arange(width // 4) / (width // 4))
    waves = np.hstack([wave(at * rates) for at in (columns, rows) for wave in (np.sin, np.cos)])
    return np.pad(waves, ((1, 0), (0, width % 4)))[None]
