"""CLIP's image tower (Radford et al., 2021): a ViT with a norm before its blocks."""

from typing import Any, ClassVar, Self

import flax.linen as nn
import numpy as np
from jax import Array

from cssl_jax.models.base import Keys, Settings
from cssl_jax.models.layers import OnnxGraph, Tensors, layer_norm, transformer_linear
from cssl_jax.models.transformer import Replaced
from cssl_jax.models.vit import SIZES, ViT

_EPSILON = 1e-5


class CLIP(ViT):
    """With a `projection`, its features are the image's embedding in the space shared with text."""

    projection: int = 0

    variants: ClassVar = {
        "clip_base": ((12,), 768, 12, 16),
        "clip_large": ((24,), 1024, 16, 14),
        "clip_huge": ((32,), 1280, 16, 14),
    }
    architectures = rf"vit_({SIZES})_patch\d+_clip(_quickgelu)?_\d+|clip(_vision_model)?"
    harmless_fields = f"{ViT.harmless_fields}|projection_dim"
    fixed_fields: ClassVar = ViT.fixed_fields | {"pre_norm": True}
    usual_normalisation = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    # transformers keeps the projection outside `vision_model`.
    marks = "vision_model.pre_layrnorm.weight", "pre_layrnorm.weight", "norm_pre.weight"
    other_names: ClassVar = {
        r"^(text_model\.|text_projection\.|logit_scale).*": "",
        r"^vision_model\.": "",
        "^pre_layrnorm": "norm_pre",
        "^visual_projection": "head",
        **ViT.other_names,
    }
    timm_name, timm_epsilon = "vit_{size}_patch{patch}_clip_224", _EPSILON
    has_patch_bias = False

    @nn.nowrap
    def tokens(self, x: Array, replaced: Replaced | None, visible: Array | None) -> Array:
        return layer_norm("norm_pre", self.epsilon)(super().tokens(x, replaced, visible))

    @nn.compact
    def read_out(self, output: Array) -> Array:
        x = self.pool(output)
        return transformer_linear(self.projection, "head")(x) if self.projection else x

    @classmethod
    def from_settings(cls, settings: Settings, image_size: int) -> Self:
        tower = super().from_settings(settings, image_size)
        return tower.clone(projection=settings.projection, mlp=tower.mlp._replace(gated=False))

    @classmethod
    def recognise(cls, tensors: Tensors, network: str) -> tuple[Keys, Keys, int]:
        keys, usual, size = super().recognise(tensors, network)
        keys |= {"projection": len(tensors.get("head.weight", ())), "norm_epsilon": _EPSILON}
        return keys, usual | {"activation": None}, size  # OpenAI's have another than LAION's.

    @classmethod
    def with_defaults(cls, architecture: str, fields: dict[str, Any]) -> dict[str, Any]:
        is_quick = "_patch" not in architecture or "quickgelu" in architecture
        usual = {"act_layer": "quick_gelu" if is_quick else "gelu", "layer_norm_eps": _EPSILON}
        return super().with_defaults(architecture, {}) | usual | fields

    @classmethod
    def rename(cls, tensors: Tensors) -> Tensors:
        """In timm's files `head` is the projection, or with a bias a classifier."""
        tensors = super().rename(tensors)
        if np.any(tensors.get("head.bias", 0)):
            return {name: t for name, t in tensors.items() if not name.startswith("head.")}
        if "head.weight" in tensors:
            tensors["head.bias"] = np.zeros(len(tensors["head.weight"]), np.float32)
        return tensors

    def onnx_tokens(self, g: OnnxGraph, x: str) -> str:
        return g.layer_norm(super().onnx_tokens(g, x), "norm_pre", self.epsilon)

    def onnx_read_out(self, g: OnnxGraph, tokens: str) -> str:
        return g.linear(tokens, "head") if self.projection else tokens

    def torch_joining(self) -> list[str]:
        projected = ["parts[-1] = model.head(parts[-1])"] if self.projection else []
        return [*super().torch_joining(), *projected]
