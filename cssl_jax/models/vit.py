"""The vision transformer (Dosovitskiy et al., 2021) and DINOv2, with timm's layer names."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.models.base import Keys, Settings, count_layers, require_multiple, resize_grid
from cssl_jax.models.layers import OnnxGraph, Tensors, layer_norm, normal
from cssl_jax.models.transformer import Block, BlockShape, Layout, Replaced, Transformer

EPSILON = Settings.norm_epsilon  # timm's.
_USUAL_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16}  # By the width.
# What writes to the tokens. All that reads them has a layer norm first.
_INTO_TOKENS = r"cls_token|reg_token|pos_embed|patch_embed\.|.*\.attn\.proj\.|.*\.mlp\.fc2\."


class ViT(Transformer):
    """Every block's tokens are read through the last norm, as DINOv2's authors read them."""

    depth: int
    mean_pooling: bool = False  # The features are the patches' mean, not the class token.
    fixed_positions: bool = False  # They start as sines and cosines, and are not trained.
    layer_scale: bool = False
    registers: int = 0  # Further tokens, which no output reads (Darcet et al., 2024).
    epsilon: float = EPSILON

    variants: ClassVar = {
        "vit_tiny": ((12,), 192, 3, 16),
        "vit_small": ((12,), 384, 6, 16),
        "vit_base": ((12,), 768, 12, 16),
        "vit_large": ((24,), 1024, 16, 16),
    }
    architectures = (
        r"(vit|deit)_[a-z]+_patch\d+_(reg\d_)?(\d+|dinov2)|vit(_mae|_msn)?|dinov2(_with_registers)?"
    )
    required_config: ClassVar = {"hidden_act": "gelu"}
    marks = ("patch_embed.proj.weight", "embeddings.patch_embeddings.projection.weight")
    other_names: ClassVar = {
        r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",  # DINOv2 trains its blocks in numbered chunks.
        r"^(embeddings\.)?register_tokens": "reg_token",
        r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
        r"^embeddings\.position_embeddings": "pos_embed",
        r"^embeddings\.cls_token": "cls_token",
        r"^encoder\.layer\.": "blocks.",
        r"attention\.attention": "attn",
        r"attention\.output\.dense": "attn.proj",
        r"intermediate\.dense": "mlp.fc1",
        r"output\.dense": "mlp.fc2",
        r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        "layernorm": "norm",
    }
    last_layer = "head"
    can_fuse_attention = can_drop_patches = True

    @property
    def layout(self) -> Layout:
        grid = self.image_size // self.patch_size
        return Layout(grid, self.patch_size, leading=1 + self.registers)

    @property
    def blocks(self) -> dict[str, BlockShape]:
        options = self.fused_attention, self.query_stride
        shape = BlockShape(self.width, self.heads, self.layout, *options)
        return {f"blocks.{i}": shape for i in range(self.depth)}

    @property
    def joined_blocks(self) -> dict[int, int]:
        """At a half, two thirds, five sixths and all of the depth."""
        return {math.ceil(self.depth * sixths / 6) - 1: self.width for sixths in (3, 4, 5, 6)}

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
        x = self.embed_patches(x)
        positions, leading = self._positions(), self.layout.leading
        x = (replaced(x) if replaced else x) + positions[:, leading:]
        if visible is not None:
            x = jnp.take_along_axis(x, visible[..., None], axis=-2)
        first = self.param("cls_token", normal(1e-6), (1, 1, self.width))
        if self.registers:
            registers = self.param("reg_token", normal(1e-6), (1, self.registers, self.width))
            first = jnp.concatenate([first, registers], axis=1)
        first = jnp.broadcast_to(first + positions[:, :leading], (*x.shape[:2], *first.shape[1:]))
        x = jnp.concatenate([first, x], axis=-2)
        block = nn.remat(Block) if self.rematerialize and train else Block
        outputs = []
        for i, (name, shape) in enumerate(self.blocks.items()):
            skips = class_token_only and i == self.depth - 1
            layer = block(shape, self.epsilon, self.layer_scale, skips, name=name)
            x = layer(x, None if kept is None else kept[i])
            outputs.append(x)
        norm = layer_norm("norm", self.epsilon)
        return [norm(outputs[i][..., : 1 if class_token_only else None, :]) for i in indices]

    def pool(self, output: Array) -> Array:
        if self.mean_pooling:
            return output[..., self.layout.leading :, :].mean(axis=-2)
        return output[..., 0, :]

    def _positions(self) -> Array:
        if not self.fixed_positions:
            return self.param("pos_embed", normal(0.02), (1, self.layout.keys, self.width))
        waves = sine_cosine_positions(self.layout.grid, self.width)
        waves = np.pad(waves, ((0, 0), (self.registers, 0), (0, 0)))
        return jax.lax.stop_gradient(self.param("pos_embed", lambda key: jnp.asarray(waves)))

    @classmethod
    def from_settings(cls, settings: Settings, image_size: int) -> Self:
        patch, width, heads = settings.patch_size, settings.width, settings.heads
        require_multiple("The image size", image_size, patch, "encoder.patch_size")
        return cls(image_size, patch, width, heads, sum(settings.depths)).clone(
            mean_pooling=settings.pooling == "mean",
            fixed_positions=settings.positions == "fixed",
            layer_scale=settings.layer_scale,
            registers=settings.registers,
            epsilon=settings.norm_epsilon,
        )

    @classmethod
    def recognise(cls, tensors: Tensors, network: str) -> tuple[Keys, Keys, int]:
        width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
        registers = tensors["reg_token"].shape[1] if "reg_token" in tensors else 0
        keys = {"width": width, "patch_size": patch, "registers": registers}
        keys["name"] = min(cls.variants, key=lambda name: abs(cls.variants[name][1] - width))
        keys["depths"] = (count_layers(tensors, "blocks.{}.norm1.weight"),)
        keys["layer_scale"] = "blocks.0.ls1.gamma" in tensors
        is_moco_small = width == 384 and network.endswith(("base_encoder", "momentum_encoder"))
        heads = 12 if is_moco_small else _USUAL_HEADS.get(width, 0)
        grid = math.isqrt(max(tensors["pos_embed"].shape[1] - 1 - registers, 1))
        return keys, {"heads": heads}, grid * patch

    @classmethod
    def read_config(cls, config: Mapping[str, Any]) -> Keys:
        if "num_attention_heads" in config:
            usual = 1e-6 if "dino" in config["model_type"] else 1e-12
            epsilon = config.get("layer_norm_eps", usual)
            return {"heads": int(config["num_attention_heads"]), "norm_epsilon": float(epsilon)}
        keys: Keys = {"pooling": "mean" if config.get("global_pool") == "avg" else "class_token"}
        if sizes := cls.variants.get(config.get("architecture", "").partition("_patch")[0]):
            keys["heads"] = int(config.get("model_args", {}).get("num_heads", sizes[2]))
        return keys

    @classmethod
    def rename(cls, tensors: Tensors) -> Tensors:
        tensors = super().rename(tensors)
        # transformers has three layers where timm has one.
        for query in [name for name in tensors if ".attn.query." in name]:
            parts = [query.replace("query", part) for part in ("query", "key", "value")]
            if len({np.shape(tensors.get(part, 0)) for part in parts}) == 1:
                joined = np.concatenate([tensors.pop(part) for part in parts])
                tensors[query.replace("query", "qkv")] = joined
        # Every token has a position here. DINOv2's registers have none, nor timm's class token.
        if {"reg_token", "pos_embed"} <= tensors.keys():
            positions, registers = tensors["pos_embed"], tensors["reg_token"].shape[1]
            leading = positions.shape[1] - math.isqrt(positions.shape[1]) ** 2
            if leading <= 1:
                places = [leading] * (1 + registers - leading)
                tensors["pos_embed"] = np.insert(positions, places, 0, axis=1)
        return tensors

    def fit_weights(self, tensors: Tensors) -> Tensors:
        # timm resizes the positions with antialiasing, and transformers only with registers.
        antialias = "embeddings.position_embeddings" not in tensors or self.registers > 0
        tensors = self.rename(tensors)
        if np.ndim(tensors.get("pos_embed", 0)) == 3:
            leading, patches = np.split(tensors["pos_embed"][0], [self.layout.leading])
            patches = resize_grid(patches, self.layout.grid, antialias)
            tensors["pos_embed"] = np.concatenate([leading, patches])[None]
        return tensors

    @property
    def token_scale(self) -> float:  # type: ignore[override]
        """timm's epsilon is fixed. Its layer norm of c · x is that of x with epsilon / c²."""
        return (EPSILON / self.epsilon) ** 0.5

    @staticmethod
    def scale_tokens(tensors: Tensors, scale: float) -> Tensors:
        return tensors | {n: t * scale for n, t in tensors.items() if re.match(_INTO_TOKENS, n)}

    def onnx(self, g: OnnxGraph, x: str, indices: Sequence[int]) -> list[str]:
        leading, positions = self.layout.leading, g.tensors["pos_embed"].copy()
        first = [g.tensors[name] for name in ("cls_token", "reg_token") if name in g.tensors]
        positions[:, :leading] += np.concatenate(first, axis=1)
        x = g("Add", g("Pad", self.onnx_patches(g, x), [0, leading, 0, 0, 0, 0]), positions)
        outputs = [x := self.onnx_block(g, x, name, self.epsilon) for name in self.blocks]
        start, end = (leading, self.layout.keys) if self.mean_pooling else (0, 1)
        tokens = (g("Slice", outputs[i], [start], [end], [1]) for i in indices)
        normed = (g.layer_norm(each, "norm", self.epsilon) for each in tokens)
        return [g("ReduceMean", each, axes=[1], keepdims=0) for each in normed]

    def timm_config(self, name: str) -> dict[str, Any]:
        arguments = self.timm_sizes | {"depth": self.depth, "num_heads": self.heads}
        if self.mean_pooling:  # By default timm would move the last norm behind the mean.
            arguments |= {"global_pool": "avg", "fc_norm": False}
        if self.layer_scale:
            arguments["init_values"] = 1.0
        if self.registers:
            arguments["reg_tokens"] = self.registers
        return {"architecture": f"{name}_patch16_224", "model_args": arguments}

    def torch_joining(self) -> list[str]:
        pooled = "patches.mean((2, 3))" if self.mean_pooling else "leading[:, 0]"
        return [
            "options = dict(norm=True, return_prefix_tokens=True, intermediates_only=True)",
            f"tokens = model.forward_intermediates(x, {[*self.joined_blocks]}, **options)",
            f"parts = [{pooled} for patches, leading in tokens]",
        ]

    def torch_lines(self) -> list[str]:
        norm = f"norm_layer=partial(nn.LayerNorm, eps={self.epsilon})"
        lines = ["from functools import partial", *self.timm_lines("VisionTransformer", norm)]
        if self.fixed_positions:
            lines.append("model.pos_embed.requires_grad_(False)")
        return lines


def sine_cosine_positions(grid: int, width: int) -> np.ndarray:
    """[1, token, width] as in MAE: zeros for the class token, then waves of the column and row."""
    rows, columns = np.indices((grid, grid)).reshape(2, -1, 1)
    rates = 1e4 ** -(np.arange(width // 4) / (width // 4))
    waves = np.hstack([wave(at * rates) for at in (columns, rows) for wave in (np.sin, np.cos)])
    return np.pad(waves, ((1, 0), (0, width % 4)))[None]
