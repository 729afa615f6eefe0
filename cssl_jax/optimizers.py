"""LARS, AdamW and their schedule. The rate is an argument, so that tasks share a compiled step."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cssl_jax.settings import BelowOne, Count, Fraction, Natural, NonNegative, Positive, Probability


@dataclasses.dataclass(frozen=True)
class Optimizer:
    name: Literal["lars", "adamw"] = "lars"
    learning_rate: Positive = 0.4
    base_batch_size: Count = 256
    warmup_epochs: NonNegative = 10.0
    warmup_from: NonNegative = 0.003
    weight_decay: NonNegative = 1e-4
    clip_norm: NonNegative = 0.0  # Of the whole gradient; 0 for no clipping.
    layer_decay: Fraction = 1.0
    freeze_lowest: Natural = 0  # Blocks of the encoder, from the second task on.
    freeze_deepest: Natural = 0
    momentum: Probability = 0.9
    lars_eta: Positive = 0.02
    lars_skips_bias_and_norm: bool = True
    adam_betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)

    def peak_rate(self, batch_size: int) -> float:
        return self.learning_rate * batch_size / self.base_batch_size

    def rate(self, batch_size: int, step: Array, steps: Array, steps_per_epoch: Array) -> Array:
        """A linear warm-up to the peak rate, then a cosine that reaches 0 at the task's end."""
        peak = self.peak_rate(batch_size)
        warmup = self.warmup_epochs * steps_per_epoch.astype(float)
        rising = self.warmup_from + (peak - self.warmup_from) * step / jnp.maximum(warmup, 1)
        angle = jnp.pi * (step - warmup) / jnp.maximum(steps - warmup, 1)
        return jnp.where(step < warmup, rising, peak * (1 + jnp.cos(angle)) / 2)

    def init(self, params: optax.Params) -> optax.OptState:
        zeros = jax.tree.map(np.zeros_like, params)
        if self.name == "lars":
            return optax.TraceState(zeros)
        return optax.ScaleByAdamState(jnp.int32(0), zeros, zeros)

    def update(
        self, grads: optax.Updates, state: optax.OptState, params: optax.Params, rates: Any
    ) -> tuple[Any, optax.OptState]:
        """The change to add to `params`. `rates` holds a learning rate for each tensor."""
        if self.clip_norm:
            grads, _ = optax.clip_by_global_norm(self.clip_norm).update(grads, optax.EmptyState())
        if self.name == "lars":
            directions = jax.tree.map(self._lars, grads, params, rates)
            velocity, state = optax.trace(self.momentum).update(directions, state)
        else:
            directions, state = optax.scale_by_adam(*self.adam_betas).update(grads, state)
            velocity = jax.tree.map_with_path(self._decay_kernels, directions, params)
        return jax.tree.map(lambda v, rate: (-rate * v).astype(v.dtype), velocity, rates), state

    def _lars(self, g: Array, w: Array, rate: Array) -> Array:
        """LARS (You et al., 2017) in the clipped form of the AugNeg code, unlike `optax.lars`.

        Where both norms are positive the direction is q (g + wd w), with
        q = min(η ‖w‖ / (‖g‖ + wd ‖w‖ + 1e-8) / lr, 1). Otherwise it is g.
        """
        if self.lars_skips_bias_and_norm and w.ndim == 1:
            return g
        w_norm, g_norm = jnp.linalg.norm(w), jnp.linalg.norm(g)
        trust = self.lars_eta * w_norm / (g_norm + self.weight_decay * w_norm + 1e-8)
        q = jnp.minimum(trust / rate, 1).astype(g.dtype)
        return jnp.where((w_norm > 0) & (g_norm > 0), q * (g + self.weight_decay * w), g)

    def _decay_kernels(self, path: Any, direction: Array, w: Array) -> Array:
        """AdamW's decay spares biases, norms, positions, tokens and adapters."""
        return direction + self.weight_decay * w if path[-1].key == "kernel" else direction
