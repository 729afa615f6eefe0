"""One of our encoders as timm builds it from a config alone."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cssl_jax.errors import UserError
from cssl_jax.models.resnet import ResNet
from cssl_jax.models.swin import Swin
from cssl_jax.models.vit import EPSILON, ViT

# What writes to a ViT's tokens. All that reads them has a layer norm first.
_INTO_TOKENS = re.compile(
    r"cls_token|reg_token|pos_embed|(patch_embed\.proj|.*\.attn\.proj|.*\.mlp\.fc2)\.(weight|bias)"
)


def arguments(module: ViT | Swin) -> dict[str, Any]:
    """Of timm's class. They leave out a ViT's epsilon, which no plain value can give."""
    own: dict[str, Any] = {"img_size": module.image_size, "patch_size": module.patch_size}
    own["embed_dim"] = module.width
    if isinstance(module, Swin):
        heads = [module.heads << stage for stage in range(len(module.depths))]
        return own | {"depths": [*module.depths], "num_heads": heads, "window_size": module.window}
    own |= {"depth": module.depth, "num_heads": module.heads}
    if module.mean_pooling:  # By default timm would move the last norm behind the mean.
        own |= {"global_pool": "avg", "fc_norm": False}
    if module.layer_scale:
        own["init_values"] = 1.0
    return own | ({"reg_tokens": module.registers} if module.registers else {})


def architecture(module: ResNet | ViT | Swin, name: str) -> dict[str, Any]:
    """A registered model, and the arguments that make it ours. `name` is `encoder.name`."""
    if not isinstance(module, ResNet):
        suffix = "_patch16_224" if isinstance(module, ViT) else "_patch4_window7_224"
        return {"architecture": name + suffix, "model_args": arguments(module)}
    if module.small_stem or module.width != 64 or len(module.depths) != 4:
        raise UserError(
            "timm builds a ResNet from a config only with the standard stem, a width of 64 and "
            "four stages. Leave out --format, and give --out=FILE.onnx or --out=FILE.safetensors."
        )
    return {"architecture": name, "model_args": {"layers": [*module.depths]}}


def token_scale(module: ResNet | ViT | Swin) -> float:
    """A layer norm of c · x with timm's epsilon is that of x with epsilon / c²."""
    return (EPSILON / module.epsilon) ** 0.5 if isinstance(module, ViT) else 1.0


def with_tokens_scaled(tensors: Mapping[str, np.ndarray], scale: float) -> dict[str, np.ndarray]:
    return {
        name: tensor * scale if scale != 1 and _INTO_TOKENS.fullmatch(name) else tensor
        for name, tensor in tensors.items()
    }
