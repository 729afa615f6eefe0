"""What a frozen encoder makes of images, with no labels: features, their statistics, attention."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import scipy.special
from jax import Array

from cssl_jax.data import Batch, Loader, Views
from cssl_jax.errors import DivergedError
from cssl_jax.models import Model
from cssl_jax.ops import parallel

Measure = Callable[[Views, Any, Batch], Any]  # It gives arrays [view, image, ...].


def map_images(
    function: Measure, state: Any, views: Views, loader: Loader, images: np.ndarray, batch_size: int
) -> Iterator[Any]:
    """`function(views, state, batch)` of each batch in turn, on all devices. The last is padded."""
    devices = tuple(parallel.devices())
    compiled, state = _compiled(function, views, devices), parallel.replicate(state)
    for batch in loader.in_order(images, batch_size + -batch_size % len(devices)):
        yield jax.device_get(compiled(state, batch))


@functools.lru_cache(maxsize=8)
def _compiled(function: Measure, views: Views, devices: tuple) -> Callable[[Any, Batch], Any]:
    return parallel.across_devices(lambda *given: parallel.gather(function(views, *given)))


def extract(
    encoder: Model, views: Views, loader: Loader, images: np.ndarray, batch_size: int
) -> np.ndarray:
    """[image, feature], from each image's central view."""
    features = np.empty((len(images), encoder.feature_dim), np.float32)
    for i, [rows] in enumerate(map_images(_features, encoder, views, loader, images, batch_size)):
        own = features[i * len(rows) : (i + 1) * len(rows)]
        own[:] = finite(rows)[: len(own)]
    return features


def attention(
    encoder: Model, views: Views, loader: Loader, images: np.ndarray, batch_size: int
) -> dict[str, list[list[float]]]:
    """The mean `distance` in pixels and `entropy` in nats, each [block][head] (GLAD's §4.1)."""

    def mean(*parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, axis=1)[0, : len(images)].mean(axis=0, dtype=float).round(5)

    blocks = jax.tree.map(mean, *map_images(_attention, encoder, views, loader, images, batch_size))
    return {name: [block[name].tolist() for block in blocks] for name in ("distance", "entropy")}


def _features(views: Views, encoder: Model, batch: Batch) -> Array:
    return encoder.features(views.centre(batch).views)


def exact_features(views: Views, encoder: Model, batch: Batch) -> Array:
    with jax.default_matmul_precision("highest"):  # An accelerator's default keeps 3 digits.
        return _features(views, encoder, batch)


def _attention(views: Views, encoder: Model, batch: Batch) -> Any:
    return encoder.attention(views.centre(batch).views)


def finite(features: Array) -> np.ndarray:
    if not np.isfinite(rows := np.asarray(features)).all():
        raise DivergedError(
            "The encoder's features are not finite: training diverged. Use an earlier task's "
            "encoder, or start a new run with a lower optimizer.learning_rate."
        )
    return rows


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def spread(rows: np.ndarray) -> float:
    """The root of the unit features' total variance: 1 where they point every way, 0 if one."""
    return round(float(np.sqrt(unit(rows.astype(np.float64)).var(axis=0).sum())), 4)


def effective_rank(rows: np.ndarray) -> float:
    """exp of the entropy of the centred features' singular values (Roy and Vetterli, 2007)."""
    values = np.linalg.svd(rows - rows.mean(axis=0, dtype=np.float64), compute_uv=False)
    if not values.any():
        return 0.0
    return round(float(np.exp(scipy.special.entr(values / values.sum()).sum())), 2)
