"""The momentum network of MoCo and BYOL: a moving average of the encoder and projector."""

import jax.numpy as jnp
import optax
from jax import Array

from cssl_jax.models import Model

PARTS = ("encoder", "projector")


def ema_update(target: Model, online: Model, decay: tuple[float, float], progress: Array) -> Model:
    """ξ ← m ξ + (1 - m) θ, with m rising along a cosine from the first decay to the second."""
    first, last = decay
    m = last - (last - first) * (1 + jnp.cos(jnp.pi * progress)) / 2
    params = optax.incremental_update(online.only(*PARTS).params, target.params, 1 - m)
    return target.replace(params=params)
