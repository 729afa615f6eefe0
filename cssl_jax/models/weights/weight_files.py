"""Weights in safetensors files, in PyTorch's names."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from cssl_jax.errors import UserError
from cssl_jax.models.model import Model
from cssl_jax.models.weights import torch_names
from cssl_jax.system import formats, storage

_TYPES: dict[str, Any] = {"BOOL": "?", "U8": "u1", "I32": "<i4", "I64": "<i8", "BF16": jnp.bfloat16}
_TYPES |= {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
# What a classifier's file holds besides its encoder: the last layer, counters and constants.
_NOT_ENCODER = re.compile(
    r"(fc|head)\..*|.*\.(num_batches_tracked|relative_position_index|attn_mask)"
)


def to_bytes(tensors: dict[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save(tensors, {"format_version": str(formats.VERSION)})


def from_bytes(content: bytes, path: Path) -> dict[str, np.ndarray]:
    try:
        views = safetensors.deserialize(content)
        tensors = {
            n: np.frombuffer(v["data"], _TYPES[v["dtype"]]).reshape(v["shape"]) for n, v in views
        }
    except (KeyError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot read {path} as safetensors: {error}. Restore or replace it."
        ) from error
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    version = (header.get("__metadata__") or {}).get("format_version", "")
    storage.check_version(int(version) if version.isdecimal() else 0, path)
    return tensors


def encoder_from(module: nn.Module, tensors: Mapping[str, np.ndarray]) -> Model:
    """The encoder with these weights. Apart from its resolution, they must fit exactly."""
    model = Model().add("encoder", module, jax.random.key(0))
    fitted = {name: t for name, t in tensors.items() if not _NOT_ENCODER.fullmatch(name)}
    for name, shape in torch_names.shapes(model, "encoder").items():
        if (found := fitted.get(name)) is None or found.ndim != len(shape):
            continue
        if name == "pos_embed":
            grid = _resized(found[0, 1:], shape[1] - 1, shape[2])
            fitted[name] = np.concatenate([found[0, :1], grid])[None]
        elif name.endswith("relative_position_bias_table"):
            fitted[name] = _resized(found, *shape)
    return torch_names.from_torch(model, "encoder", fitted)


def _resized(rows: np.ndarray, count: int, width: int) -> np.ndarray:
    """A square grid of vectors with `count` of them, bicubically. Anything else is left alone."""
    old, new = math.isqrt(len(rows)), math.isqrt(count)
    if old == new or rows.shape != (old * old, width):
        return rows
    grid = rows.reshape(old, old, width).astype(np.float32)
    resized = jax.image.resize(grid, (new, new, width), "cubic", precision="highest")
    return np.asarray(resized).reshape(count, width)
