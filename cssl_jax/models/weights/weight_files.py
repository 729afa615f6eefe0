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

from cssl_jax.errors import UserError, printable
from cssl_jax.models.heads import Whitening
from cssl_jax.models.model import Model
from cssl_jax.models.weights import torch_names
from cssl_jax.system import formats, storage
from cssl_jax.system.formats import WHITENING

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
            f"Cannot read {printable(path)} as safetensors: {error}. Restore or replace it."
        ) from error
    version = metadata(content).get("format_version", "")
    storage.check_version(int(version) if version.isdecimal() else 0, path)
    return tensors


def metadata(content: bytes) -> dict[str, str]:
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return header.get("__metadata__") or {}


def tensors_of(model: Model, map_name: str = WHITENING) -> dict[str, np.ndarray]:
    """The encoder's, with those of any whitening map as the layer `map_name`."""
    whitening = torch_names.to_torch(model, WHITENING) if model.is_whitened else {}
    whitening = {f"{map_name}.{name}": tensor for name, tensor in whitening.items()}
    return torch_names.to_torch(model, "encoder") | whitening


def encoder_from(
    module: nn.Module, tensors: Mapping[str, np.ndarray], antialias: bool = True
) -> Model:
    """The encoder with these weights. Apart from its resolution, they must fit exactly."""
    model = Model().add("encoder", module, jax.random.key(0))
    fitted = {name: t for name, t in tensors.items() if not _NOT_ENCODER.fullmatch(name)}
    if own := [name for name in fitted if name.startswith(f"{WHITENING}.")]:
        model = model.add(WHITENING, Whitening(model.feature_dim), jax.random.key(0))
        whitening = {name.partition(".")[2]: fitted.pop(name) for name in own}
        model = torch_names.from_torch(model, WHITENING, whitening)
    for name, shape in torch_names.shapes(model, "encoder").items():
        if (found := fitted.get(name)) is None or found.ndim != len(shape):
            continue
        if name == "pos_embed":
            leading = module.layout.leading
            grid = _resized(found[0, leading:], shape[1] - leading, shape[2], antialias)
            fitted[name] = np.concatenate([found[0, :leading], grid])[None]
        elif name.endswith("relative_position_bias_table"):
            fitted[name] = _resized(found, shape[0], shape[1], antialias=True)
    return torch_names.from_torch(model, "encoder", fitted)


def _resized(rows: np.ndarray, count: int, width: int, antialias: bool) -> np.ndarray:
    """A square grid of vectors with `count` of them, bicubically. Anything else is left alone."""
    old, new = math.isqrt(len(rows)), math.isqrt(count)
    if old == new or rows.shape != (old * old, width):
        return rows
    grid = rows.reshape(old, old, width).astype(np.float32)
    if antialias:
        resized = jax.image.resize(grid, (new, new, width), "cubic", precision="highest")
        return np.asarray(resized).reshape(count, width)
    # Without antialiasing PyTorch has another kernel, with a = -0.75, and repeats the edges.
    places = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(places).astype(int) + np.arange(-1, 3)
    x = abs(taps - places)
    kernel = np.where(x < 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (((x - 5) * x + 8) * x - 4))
    weights = np.einsum("nt,nto->no", kernel, np.eye(old)[taps.clip(0, old - 1)])
    return np.einsum("yh,hwc,xw->yxc", weights, grid, weights, optimize=True).reshape(count, width)
