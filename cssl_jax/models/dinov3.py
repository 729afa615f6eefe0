"""DINOv3's ViT (Siméoni et al., 2025), with the layer names of timm's `Eva`."""

import dataclasses
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.errors import UserError
from cssl_jax.models.base import Keys, Settings, require_multiple
from cssl_jax.models.layers import Tensors
from cssl_jax.models.transformer import Layout
from cssl_jax.models.vit import HEADS, ViT

_EPSILON, _BASE = 1e-5, 100
_HEADS = HEADS | {"huge": 20, "7b": 32}


class RotaryLayout(Layout):
    def rotation(self, size: int) -> np.ndarray:
        """Channels j and j + size / 2 of a patch's query and key turn by 2π c / 100^(4i / size).

        c is its row for the first size / 4 pairs, and its column for the others, each from -1 to 1
        over the image, and i counts within those. The class token and the registers do not turn.
        """
        places = (2 * np.indices((self.grid, self.grid)).reshape(2, -1, 1) + 1) / self.grid - 1
        periods = _BASE ** (np.arange(0, size, 4) / size)
        angles = np.hstack([2 * np.pi * c / periods for c in places])
        angles = np.pad(np.hstack([-angles, angles]), ((self.leading, 0), (0, 0)))
        return np.array([np.cos(angles), np.sin(angles)], np.float32)


class DINOv3(ViT):
    """Its positions are rotary, so the same weights suit any size."""

    variants: ClassVar = {
        "dinov3_small": ((12,), 384, 6, 16),
        "dinov3_base": ((12,), 768, 12, 16),
        "dinov3_large": ((24,), 1024, 16, 16),
    }
    architectures = r"vit_(tiny|small|base|large|huge|7b)(_plus)?_patch16_dinov3(_qkvb)?|dinov3_vit"
    harmless_fields = (
        f"{ViT.harmless_fields}|num_reg_tokens|swiglu_mlp|swiglu_align_to|use_gated_mlp"
        "|(qkv|query|key|value)_bias|attn_type|pos_embed_(shift|jitter|rescale)"
        "|rope_(shift|jitter|rescale)_coords"
    )
    fixed_fields: ClassVar = {"rope_theta": _BASE, "rope_temperature": _BASE, "rope_type": "dinov3"}
    fixed_fields |= dict.fromkeys(("use_rot_pos_emb", "rope_rotate_half", "class_token"), True)
    fixed_fields |= {"proj_bias": True, "mlp_bias": True, "rope_grid_indexing": "ij"}
    marks = "embeddings.patch_embeddings.weight", "blocks.0.gamma_1"
    other_names: ClassVar = ViT.other_names | {
        r"ls(\d)\.gamma": r"gamma_\1",
        r"attn\.(q|v)_bias": r"attn.\1_proj.bias",
        "fc1_g": "gate_proj",
        "fc1_x": "up_proj",
    }
    layer_scales = ("gamma_1", "gamma_2")
    timm_name, timm_epsilon = "vit_{size}_patch16_dinov3", _EPSILON
    can_drop_patches = False

    @property
    def layout(self) -> Layout:
        return RotaryLayout(*dataclasses.astuple(super().layout))

    @nn.nowrap
    def positions(self) -> Array:
        return jnp.zeros((1, self.layout.keys, 1))

    @classmethod
    def from_settings(cls, settings: Settings, image_size: int) -> Self:
        require_multiple("encoder.width", settings.width, 4 * settings.heads, "4 × encoder.heads")
        tower = super().from_settings(settings, image_size)
        return tower.clone(layer_scale=True, fixed_positions=False)

    @classmethod
    def recognise(cls, tensors: Tensors, network: str) -> tuple[Keys, Keys, int]:
        keys, usual, size = super().recognise(tensors, network)
        usual |= {"heads": _HEADS["7b"]} if keys["width"] == 4096 else {}
        return keys | {"norm_epsilon": _EPSILON}, usual, size

    @classmethod
    def with_defaults(cls, architecture: str, fields: dict[str, Any]) -> dict[str, Any]:
        usual = {"num_heads": 6, "layer_norm_eps": _EPSILON}
        if architecture == "dinov3_vit":
            return usual | {"act_layer": "gelu"} | fields
        heads = _HEADS[architecture.split("_")[1]]
        return usual | {"num_heads": heads, "global_pool": "avg"} | fields

    @classmethod
    def rename(cls, tensors: Tensors) -> Tensors:
        """A query, key or value that has no bias gets one of zeros."""
        tensors = super().rename(tensors)
        for name in [name for name in tensors if name.endswith(".attn.qkv.weight")]:
            layer, zeros = name.removesuffix("qkv.weight"), np.zeros(len(tensors[name]) // 3)
            biases = [tensors.pop(f"{layer}{part}_proj.bias", zeros) for part in "qkv"]
            tensors.setdefault(f"{layer}qkv.bias", np.concatenate(biases, dtype=np.float32))
        # An MLP without a gate has only `up_proj`, and a model without registers an empty tensor.
        return {name.replace("up_proj", "fc1"): t for name, t in tensors.items() if t.size}

    def timm_config(self) -> dict[str, Any]:
        if self.activation != ("silu" if self.mlp.gated else "gelu"):
            raise UserError(f"timm has no DINOv3 with {self.activation}. Give --out=FILE.onnx.")
        arguments = self.timm_sizes | {"depth": self.depth, "num_heads": self.heads}
        arguments["mlp_ratio"] = self.timm_ratio(self.mlp.hidden or 4 * self.width)
        arguments |= {"swiglu_mlp": self.mlp.gated, "num_reg_tokens": self.registers}
        arguments |= {"attn_type": "rope", "qkv_bias": True}  # So that the keys have a bias too.
        arguments["global_pool"] = "avg" if self.mean_pooling else "token"
        return {"architecture": self.timm_architecture, "model_args": arguments}
