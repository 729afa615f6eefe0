"""Finds the encoder among a file's tensors, and gives them timm's or torchvision's names."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cssl_jax.errors import UserError, some

Tensors = dict[str, np.ndarray]

# A tensor that each kind of encoder has once. What stands before its name leads to a network.
_MARKS = {
    "layer1.0.conv1.weight": False,
    "4.0.conv1.weight": False,  # A ResNet as nn.Sequential(*resnet.children()).
    "patch_embed.proj.weight": False,
    "embeddings.patch_embeddings.projection.weight": True,  # Whether the names are transformers'.
    "embedder.embedder.convolution.weight": True,
}
# The authors of DINO score its teacher, and those of MoCo and BYOL the network with the gradients.
_FIRST, _LAST = "teacher", "encoder_k|momentum|target|student|frozen|ema"
# What only training used: heads, MAE's decoder and the token for masked patches.
_UNUSED = re.compile(r"(embeddings\.)?mask_token|decoder_.*|(pooler|classifier)\..*")
_LAYER, _STAGE = r"encoder\.layer\.(\d+)\.", r"encoder\.stages\.(\d+)\.layers\.(\d+)\."
_RENAMED = {
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.cls_token": "cls_token",
    r"(embeddings\.)?register_tokens": "reg_token",
    r"layernorm\.": "norm.",
    _LAYER + r"attention\.attention\.": r"blocks.\1.attn.",
    _LAYER + r"attention\.output\.dense": r"blocks.\1.attn.proj",
    _LAYER + r"intermediate\.dense": r"blocks.\1.mlp.fc1",
    _LAYER + r"output\.dense": r"blocks.\1.mlp.fc2",
    _LAYER + "layernorm_before": r"blocks.\1.norm1",
    _LAYER + "layernorm_after": r"blocks.\1.norm2",
    _LAYER + r"layer_scale(\d)\.lambda1": r"blocks.\1.ls\2.gamma",
    _LAYER: r"blocks.\1.",
    r"blocks\.\d+\.(\d+)\.": r"blocks.\1.",  # DINOv2 trains its blocks in numbered chunks.
    **{rf"{i}\.": f"{name}." for i, name in enumerate(["conv1", "bn1"])},
    **{rf"{3 + stage}\.": f"layer{stage}." for stage in range(1, 5)},
    r"embedder\.embedder\.convolution": "conv1",
    r"embedder\.embedder\.normalization": "bn1",
}


class Network(NamedTuple):
    tensors: Tensors
    name: str  # Where it is in the file, such as `state_dict.module.encoder_q`.
    others: list[str]
    is_from_transformers: bool


def find(tensors: Mapping[str, np.ndarray], wanted: str = "") -> Network:
    """The network whose name holds `wanted`, or else the one that its authors would score."""
    found = {
        name.removesuffix(mark): is_from_transformers
        for name in tensors
        for mark, is_from_transformers in _MARKS.items()
        if f".{name}".endswith(f".{mark}")
    }
    names = {prefix: prefix.rstrip(".") for prefix in found}
    if not (matching := [prefix for prefix in found if wanted in prefix]):
        if len(found) == 1:
            raise UserError(f"It has no network {wanted}, but only one. Leave encoder.network out.")
        if found:
            raise UserError(f"It has no network {wanted}. Choose from {some(names.values(), 9)}.")
        raise UserError(
            f"It holds no ResNet, ViT or Swin in timm's, torchvision's or transformers' names. "
            f"Its tensors are {some(tensors, 3) or 'none: save model.state_dict(), not the model'}."
        )
    prefix = min(matching, key=lambda p: (_FIRST not in p, bool(re.search(_LAST, p))))
    inner = tuple(other for other in found if other != prefix and other.startswith(prefix))
    own = {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix) and not name.startswith(inner)
    }
    own = {_renamed(name): tensor for name, tensor in own.items() if not _UNUSED.fullmatch(name)}
    others = [name for other, name in names.items() if other != prefix]
    return Network(_with_register_positions(_with_qkv(own)), names[prefix], others, found[prefix])


def _renamed(name: str) -> str:
    for pattern, ours in _RENAMED.items():
        if match := re.match(pattern, name):
            return match.expand(ours) + name[match.end() :]
    if match := re.fullmatch(_STAGE + r"(?:layer\.(\d)|shortcut)\.(conv|norm)\w+\.(\w+)", name):
        stage, block, layer, kind, leaf = match.groups()
        if layer is None:
            part = "downsample.0" if kind == "conv" else "downsample.1"
        else:
            part = f"{'conv' if kind == 'conv' else 'bn'}{int(layer) + 1}"
        return f"layer{int(stage) + 1}.{block}.{part}.{leaf}"
    return name


def _with_qkv(tensors: Tensors) -> Tensors:
    """transformers has three layers where timm has one."""
    for query in [name for name in tensors if ".attn.query." in name]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in tensors and tensors[part].shape == tensors[query].shape for part in parts):
            tensors[query.replace("query", "qkv")] = np.concatenate([*map(tensors.pop, parts)])
    return tensors


def _with_register_positions(tensors: Tensors) -> Tensors:
    """Every token has a position here. DINOv2's registers have none, nor timm's class token."""
    if {"reg_token", "pos_embed"} <= tensors.keys():
        positions, registers = tensors["pos_embed"], tensors["reg_token"].shape[1]
        leading = positions.shape[1] - int(positions.shape[1] ** 0.5) ** 2
        if leading <= 1:
            at = [leading] * (1 + registers - leading)
            tensors["pos_embed"] = np.insert(positions, at, 0, axis=1)
    return tensors
