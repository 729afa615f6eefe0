"""Supervised learning with a head for each task (GLAD's Eq. 5), and SimMIM's fine-tuning recipe."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.fields import BelowOne, NonNegative, Probability
from cssl_jax.models import MLP, Model
from cssl_jax.objectives.base import Forward, Objective
from cssl_jax.ops import parallel


@dataclasses.dataclass(frozen=True)
class Supervised(Objective):
    """Cross-entropy over the task's own classes, with a linear head that is new in each task."""

    label_smoothing: Probability = 0.0  # Label smoothing.
    mixup: NonNegative = 0.0  # The α of mixup.
    cutmix: NonNegative = 0.0  # The α of CutMix.
    drop_path: BelowOne = 0.0  # Stochastic depth, for transformers.

    uses_labels = True
    views = 1
    classifies = True

    def begin_task(
        self, state: Any, model: Model, classes: np.ndarray, key: Array
    ) -> tuple[Model, Any]:
        head = MLP((model.feature_dim, len(classes)))
        return model.add("head", head, key), {"classes": classes.astype(np.int32)}

    def loss(self, model: Model, state: Any, batch: Batch, key: Array) -> Forward:
        mix_key, path_key = jax.random.split(key)
        views, targets = batch.views, (batch.labels[:, None] == state["classes"]).astype(float)
        if mixed := self.mixup or self.cutmix:
            views, targets = mix(mix_key, views, targets, self.mixup, self.cutmix)
        encoder, options = model.modules["encoder"], {}
        if self.drop_path and encoder.has_attention:
            keys = parallel.example_keys(path_key, len(targets))
            options["kept"] = encoder.drop_paths(keys, self.drop_path)

        features, model = model.apply("encoder", views, train=True, **options)
        logits, model = model.apply("head", features, train=True)
        targets = optax.smooth_labels(targets, self.label_smoothing)
        loss = jnp.mean(optax.softmax_cross_entropy(logits[0], targets))
        return Forward(model, {"cross_entropy": loss}, {} if mixed else {"features": features})


def mix(
    key: Array, views: Array, targets: Array, mixup: float, cutmix: float
) -> tuple[Array, Array]:
    """Mixup (Zhang et al., 2018) or CutMix (Yun et al., 2019), with one draw per batch as in timm.

    It mixes each image and its target [image, class] with its mirror in the global batch.
    The fraction kept is drawn from Beta(α, α), α being `mixup` or `cutmix`. Where both are above 0,
    a coin chooses between them.
    """
    coin_key, fraction_key, box_key = jax.random.split(key, 3)
    cuts = jax.random.bernoulli(coin_key) if mixup and cutmix else bool(cutmix)
    alpha = jnp.where(cuts, cutmix, mixup)
    fraction = jax.random.beta(fraction_key, alpha, alpha)

    side = views.shape[-2]
    half = jnp.floor(side * jnp.sqrt(1 - fraction)) // 2
    offsets = jnp.arange(side) - jax.random.randint(box_key, (2, 1), 0, side, jnp.int32)
    rows, columns = (offsets >= -half) & (offsets < half)
    own = jnp.where(cuts, ~(rows[:, None] & columns), fraction)[..., None]  # [side, side, 1]

    def mirrored(x: Array, axis: int) -> Array:
        return parallel.local_shard(jnp.flip(parallel.gather(x, axis), axis), axis)

    mixed = own * views + (1 - own) * mirrored(views, 1)
    return mixed, own.mean() * targets + (1 - own.mean()) * mirrored(targets, 0)
