"""The frozen encoder's features of images."""

import functools
from collections.abc import Callable

import numpy as np
from jax import Array

from cssl_jax import parallel
from cssl_jax.data.batch import Batch
from cssl_jax.data.loader import Loader
from cssl_jax.data.views import Views
from cssl_jax.errors import UserError
from cssl_jax.models.model import Model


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
        rows[:] = np.asarray(_compiled(views, devices)(encoder, batch))[: len(rows)]
        if not np.isfinite(rows).all():
            raise UserError(
                "The encoder's features are not finite: training diverged. "
                "Start a new run with a lower optimizer.learning_rate."
            )
    return features


@functools.lru_cache(maxsize=4)
def _compiled(views: Views, devices: tuple) -> Callable[[Model, Batch], Array]:
    def encode(encoder: Model, batch: Batch) -> Array:
        features, _ = encoder.apply("encoder", views.centre(batch).views, train=False)
        return parallel.gather(features)[0]

    return parallel.across_devices(encode)
