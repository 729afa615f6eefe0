"""Attention distance and entropy of each block and head, averaged over images (GLAD's §4.1)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cssl_jax.data.augment.views import Views
from cssl_jax.data.batch import Batch
from cssl_jax.data.loader import Loader
from cssl_jax.models.model import Model
from cssl_jax.ops import parallel


def measure(
    encoder: Model, views: Views, loader: Loader, images: np.ndarray, batch_size: int
) -> dict[str, list[list[float]]]:
    """`distance` in pixels and `entropy` in nats, each [block][head]."""
    devices = tuple(parallel.devices())
    batch_size += -batch_size % len(devices)
    encoder, compiled = parallel.replicate(encoder), _compiled(views, devices)
    batches = [jax.device_get(compiled(encoder, b)) for b in loader.in_order(images, batch_size)]

    def mean(*parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, axis=1)[0, : len(images)].mean(axis=0, dtype=float).round(5)

    blocks = jax.tree.map(mean, *batches)
    return {name: [block[name].tolist() for block in blocks] for name in ("distance", "entropy")}


@functools.lru_cache(maxsize=4)
def _compiled(views: Views, devices: tuple) -> Callable[[Model, Batch], Any]:
    return parallel.across_devices(
        lambda encoder, batch: parallel.gather(encoder.attention(views.centre(batch).views))
    )
