"""The linear probe of the AugNeg paper (Table 14): SGD on the features of augmented images."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cssl_jax.data import Batch, Views, crop_and_flip
from cssl_jax.data.loader import Loader, steps_per_epoch
from cssl_jax.data.shuffling import Purpose
from cssl_jax.errors import UserError
from cssl_jax.evaluation.metrics import top_k
from cssl_jax.fields import Count, Fraction, Positive, Probability
from cssl_jax.models import MLP, Model
from cssl_jax.ops import parallel
from cssl_jax.system import console

_MOMENTUM = optax.trace(0.9)


@dataclasses.dataclass(frozen=True)
class PaperProbe:
    """Momentum 0.9, no weight decay, and the rate divided by 10 at 60% and 80% of the epochs."""

    learning_rate: Positive = 3.0  # As applied: it is not scaled by the batch size.
    epochs: Count = 100
    batch_size: Count = 256
    crop_scale_from: Fraction = 0.08
    flip_probability: Probability = 0.5

    def rate(self, epoch: int) -> float:
        return self.learning_rate / 10 ** sum(10 * epoch >= n * self.epochs for n in (6, 8))

    def classify(
        self,
        encoder: Model,
        views: Views,
        loader: Loader,
        train: np.ndarray,
        test: np.ndarray,
        seed: int,
    ) -> np.ndarray:
        """The top predictions for the features `test`, after learning from the images `train`."""
        classes = np.unique(loader.dataset.labels[train])
        recipe = crop_and_flip(self.crop_scale_from, self.flip_probability)
        step = _compiled(Views(views.data, recipe, count=1), tuple(parallel.devices()))
        head = MLP((encoder.feature_dim, len(classes)))
        weights = Model().add("head", head, jax.random.key(seed)).params["head"]["0"]
        velocity = _MOMENTUM.init(weights)

        per_epoch = steps_per_epoch(len(train), self.batch_size)
        steps = range(self.epochs * per_epoch)
        batches = loader.shuffled(train, self.batch_size, (seed, Purpose.PROBE, 0), steps)
        encoder = parallel.replicate(encoder)
        for i, batch in enumerate(console.track(batches, "Linear probe", len(steps))):
            batch = batch.replace(labels=np.searchsorted(classes, batch.labels))
            numbers = np.int32(seed), np.int32(i), np.float32(self.rate(i // per_epoch))
            weights, velocity = step((encoder, weights, velocity, *numbers), batch)

        logits = test @ np.asarray(weights["kernel"]) + np.asarray(weights["bias"])
        if not np.isfinite(logits).all():
            raise UserError("The linear probe diverged. Lower evaluation.paper.learning_rate.")
        return top_k(logits, classes)


@functools.lru_cache(maxsize=4)
def _compiled(views: Views, devices: tuple) -> Callable[[Any, Batch], Any]:
    def step(state: Any, batch: Batch) -> Any:
        encoder, weights, velocity, seed, index, rate = state
        batch = views.augment(batch, jax.random.fold_in(jax.random.key(seed), index))
        features = encoder.features(batch.views)

        def loss(weights: Any) -> Array:
            logits = jnp.dot(features[0], weights["kernel"], precision="highest") + weights["bias"]
            return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels))

        direction, velocity = _MOMENTUM.update(parallel.mean(jax.grad(loss)(weights)), velocity)
        return optax.tree.add_scale(weights, -rate, direction), velocity

    return parallel.across_devices(step)
