"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), with one draw per batch as in timm."""

import jax
import jax.numpy as jnp
from jax import Array

from cssl_jax.ops import parallel


def mix(
    key: Array, views: Array, targets: Array, mixup: float, cutmix: float
) -> tuple[Array, Array]:
    """Mixes each image and its target [image, class] with its mirror in the global batch.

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
