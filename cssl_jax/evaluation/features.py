"""The frozen encoder's features of images, and statistics of them that need no labels."""

import functools
from collections.abc import Callable

import numpy as np
import scipy.special
from jax import Array

from cssl_jax.data.augment.views import Views
from cssl_jax.data.batch import Batch
from cssl_jax.data.loader import Loader
from cssl_jax.errors import UserError
from cssl_jax.models.model import Model
from cssl_jax.ops import parallel


def extract(
    encoder: Model, views: Views, loader: Loader, images: np.ndarray, batch_size: int
) -> np.ndarray:
    """[image, feature], from each image's central view."""
    devices = tuple(parallel.devices())
    batch_size += -batch_size % len(devices)
    encoder = parallel.replicate(encoder)
    features = np.empty((len(images), encoder.feature_dim), np.float32)
    for i, batch in enumerate(loader.in_order(images, batch_size)):
        rows = features[i * batch_size : (i + 1) * batch_size]
        rows[:] = finite(_compiled(views, devices)(encoder, batch))[: len(rows)]
    return features


def finite(features: Array) -> np.ndarray:
    if not np.isfinite(rows := np.asarray(features)).all():
        raise UserError(
            "The encoder's features are not finite: training diverged. Use an earlier task's "
            "encoder, or start a new run with a lower optimizer.learning_rate."
        )
    return rows


@functools.lru_cache(maxsize=4)
def _compiled(views: Views, devices: tuple) -> Callable[[Model, Batch], Array]:
    def encode(encoder: Model, batch: Batch) -> Array:
        features, _ = encoder.apply("encoder", views.centre(batch).views, train=False)
        return parallel.gather(features)[0]

    return parallel.across_devices(encode)


def spread(rows: np.ndarray) -> float:
    """The root of the unit features' total variance: 1 where they point every way, 0 if one."""
    rows = rows.astype(np.float64)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return round(float(np.sqrt(rows.var(axis=0).sum())), 4)


def effective_rank(rows: np.ndarray) -> float:
    """exp of the entropy of the centred features' singular values (Roy and Vetterli, 2007)."""
    values = np.linalg.svd(rows - rows.mean(axis=0, dtype=np.float64), compute_uv=False)
    if not values.any():
        return 0.0
    return round(float(np.exp(scipy.special.entr(values / values.sum()).sum())), 2)
