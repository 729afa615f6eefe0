"""The image tower of SigLIP (Zhai et al., 2023), and of SigLIP 2 at a fixed size."""

import re
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.errors import UserError
from cssl_jax.models.base import Keys, Settings
from cssl_jax.models.layers import (
    FeedForward,
    OnnxGraph,
    Tensors,
    layer_norm,
    normal,
    transformer_linear,
)
from cssl_jax.models.vit import SIZES, ViT

# SigLIP was trained with the tanh form of GELU, which timm has only in its later architectures.
_EXACT_GELU = "vit_(base_patch16|large_patch16_siglip_(256|384)|so400m_patch14)"


class SigLIP(ViT):
    """A ViT without a class token. Attention pools its last block, and a mean the earlier ones."""

    variants: ClassVar = {
        "siglip_base": ((12,), 768, 12, 16),
        "siglip_large": ((24,), 1024, 16, 16),
        "siglip_so400m": ((27,), 1152, 16, 14),
    }
    architectures = rf"vit_({SIZES})_patch\d+_siglip_\d+|siglip(_vision_model)?"
    honoured_fields: ClassVar = {f: k for f, k in ViT.honoured_fields.items() if k != "pooling"}
    fixed_fields: ClassVar = ViT.fixed_fields | {"class_token": False, "global_pool": "map"}
    fixed_fields |= {"vision_use_head": True}
    usual_normalisation = (0.5,) * 3, (0.5,) * 3
    marks = "head.probe", "attn_pool.latent"
    other_names: ClassVar = {
        r"^head\.probe": "attn_pool.latent",
        r"^head\.attention\.in_proj_": "attn_pool.qkv.",
        r"^head\.attention\.out_proj": "attn_pool.proj",
        r"^head\.(layernorm|mlp)": r"attn_pool.\1",
        **ViT.other_names,
    }
    timm_name = "vit_{size}_patch16_siglip_256"
    can_drop_patches = False
    takes_any_size = True  # Some read 384 px in patches of 14.

    @property
    def leading_tokens(self) -> dict[str, int]:
        return {}

    @nn.compact
    def read_out(self, output: Array) -> Array:
        return AttentionPooling(self.heads, self.epsilon, self.mlp, name="attn_pool")(output)

    @classmethod
    def from_settings(cls, settings: Settings, image_size: int) -> Self:
        tower = super().from_settings(settings, image_size)
        return tower.clone(mean_pooling=True, registers=0, mlp=tower.mlp._replace(gated=False))

    @classmethod
    def recognise(cls, tensors: Tensors, network: str) -> tuple[Keys, Keys, int]:
        keys, usual, size = super().recognise(tensors, network)
        return keys, usual | {"activation": "gelu_tanh"}, size

    @classmethod
    def with_defaults(cls, architecture: str, fields: dict[str, Any]) -> dict[str, Any]:
        is_exact = re.match(_EXACT_GELU, architecture)
        usual = {"act_layer": "gelu" if is_exact else "gelu_tanh", "global_pool": "map"}
        return super().with_defaults(architecture, {}) | usual | fields

    @classmethod
    def rename(cls, tensors: Tensors) -> Tensors:
        tensors = super().rename(tensors)
        for leaf in "weight", "bias":
            if (qkv := tensors.pop(f"attn_pool.qkv.{leaf}", None)) is not None:
                parts = np.split(qkv, [len(qkv) // 3])
                tensors[f"attn_pool.q.{leaf}"], tensors[f"attn_pool.kv.{leaf}"] = parts
        return tensors

    @property
    def token_scale(self) -> float:  # type: ignore[override]
        if self.epsilon != self.timm_epsilon:  # No scale makes up for it in the pooling.
            raise UserError(
                f"timm builds SigLIP from a config only with the epsilon {self.timm_epsilon}. "
                "Leave out --format, and give --out=FILE.onnx or FILE.safetensors."
            )
        return 1.0

    def onnx_read_out(self, g: OnnxGraph, tokens: str) -> str:
        size, (weight, bias) = self.width // self.heads, g.weights("attn_pool.q")
        q = (g.tensors["attn_pool.latent"] @ weight.T + bias).reshape(self.heads, 1, size)
        kv = g("Reshape", g.linear(tokens, "attn_pool.kv"), [0, -1, 2, self.heads, size])
        k = g("Transpose", g("Gather", kv, 0, axis=2), perm=[0, 2, 3, 1])
        v = g("Transpose", g("Gather", kv, 1, axis=2), perm=[0, 2, 1, 3])
        y = g("MatMul", g("Softmax", g("MatMul", q * size**-0.5, k)), v)
        x = g.linear(g("Reshape", y, [0, 1, self.width]), "attn_pool.proj")
        y = self.mlp.onnx(g, g.layer_norm(x, "attn_pool.norm", self.epsilon), "attn_pool")
        return g("Add", x, y)

    def timm_config(self) -> dict[str, Any]:
        config = super().timm_config()
        config["model_args"]["global_pool"] = "map"
        return config

    def torch_joining(self) -> list[str]:
        return [
            'options = dict(norm=True, output_fmt="NLC", intermediates_only=True)',
            f"tokens = model.forward_intermediates(x, {[*self.joined_blocks]}, **options)",
            "parts = [each.mean(1) for each in tokens[:-1]] + [model.attn_pool(tokens[-1])]",
        ]


class AttentionPooling(nn.Module):
    """One learned query attends to the tokens, and an MLP adds to the result (Lee et al., 2019)."""

    heads: int
    epsilon: float
    mlp: FeedForward

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        *lead, count, width = tokens.shape
        latent = self.param("latent", normal(width**-0.5), (1, 1, width))
        q = transformer_linear(width, "q")(latent).reshape(self.heads, -1)
        kv = transformer_linear(2 * width, "kv")(tokens).reshape(*lead, count, 2, *q.shape)
        k, v = jnp.unstack(kv, axis=-3)
        logits = jnp.einsum("hd,...thd->...ht", q * q.shape[-1] ** -0.5, k)
        weights = nn.softmax(logits.astype(jnp.promote_types(logits.dtype, jnp.float32)))
        y = jnp.einsum("...ht,...thd->...hd", weights.astype(v.dtype), v)
        x = transformer_linear(width, "proj")(y.reshape(*lead, width))
        return x + self.mlp(layer_norm("norm", self.epsilon)(x))
