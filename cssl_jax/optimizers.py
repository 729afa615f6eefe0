"""LARS and its schedule. The rate is an argument, so tasks of any length share a compiled step."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cssl_jax.settings import Count, NonNegative, Positive, Probability


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """LARS (You et al., 2017) in the clipped form of the AugNeg code, unlike `optax.lars`.

    For a tensor w with gradient g, where both norms are positive, the direction is q (g + wd w)
    with q = min(η ‖w‖ / (‖g‖ + wd ‖w‖ + 1e-8) / lr, 1); otherwise it is g. Momentum comes next,
    and the learning rate last.
    """

    name: Literal["lars"] = "lars"
    learning_rate: Positive = 0.4
    base_batch_size: Count = 256
    warmup_epochs: NonNegative = 10.0
    warmup_from: NonNegative = 0.003
    weight_decay: NonNegative = 1e-4
    momentum: Probability = 0.9
    lars_eta: Positive = 0.02
    lars_skips_bias_and_norm: bool = True

    def peak_rate(self, batch_size: int) -> float:
        return self.learning_rate * batch_size / self.base_batch_size

    def rate(self, batch_size: int, step: Array, steps: Array, steps_per_epoch: Array) -> Array:
        """A linear warm-up to the peak rate, then a cosine that reaches 0 at the task's end."""
        peak = self.peak_rate(batch_size)
        warmup = self.warmup_epochs * steps_per_epoch.astype(float)
        rising = self.warmup_from + (peak - self.warmup_from) * step / jnp.maximum(warmup, 1)
        falling = (
            peak * (1 + jnp.cos(jnp.pi * (step - warmup) / jnp.maximum(steps - warmup, 1))) / 2
        )
        return jnp.where(step < warmup, rising, falling)

    def init(self, params: optax.Params) -> optax.OptState:
        return optax.TraceState(jax.tree.map(np.zeros_like, params))

    def update(
        self, grads: optax.Updates, state: optax.OptState, params: optax.Params, rates: Any
    ) -> tuple[Any, optax.OptState]:
        """The change to add to `params`. `rates` holds a learning rate for each tensor."""
        directions = jax.tree.map(self._direction, grads, params, rates)
        velocity, state = optax.trace(self.momentum).update(directions, state)
        return jax.tree.map(lambda v, rate: (-rate * v).astype(v.dtype), velocity, rates), state

    def _direction(self, g: Array, w: Array, rate: Array) -> Array:
        if self.lars_skips_bias_and_norm and w.ndim == 1:
            return g
        w_norm, g_norm = jnp.linalg.norm(w), jnp.linalg.norm(g)
        trust = self.lars_eta * w_norm / (g_norm + self.weight_decay * w_norm + 1e-8)
        q = jnp.minimum(trust / rate, 1).astype(g.dtype)
        return jnp.where((w_norm > 0) & (g_norm > 0), q * (g + self.weight_decay * w), g)
