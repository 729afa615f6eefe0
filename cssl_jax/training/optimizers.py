"""LARS, AdamW and their schedule. The rate is an argument, so that tasks share a compiled step."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from cssl_jax import fields
from cssl_jax.models.layers import uniform

BY_ENCODER = -1
LastBlocks = Annotated[int, fields.Range(lambda v: v >= BY_ENCODER, "at least 0, or -1")]


@dataclasses.dataclass(frozen=True)
class Optimizer:
    name: Literal["lars", "adamw"] = "lars"  # The optimiser.
    learning_rate: fields.Positive = 0.4  # The peak rate.
    base_batch_size: fields.Natural = 256  # The rate is per this many images. 0 disables scaling.
    warmup_epochs: fields.NonNegative = 10.0  # Each task's warm-up.
    warmup_from: fields.NonNegative = 0.003  # The warm-up's first rate.
    weight_decay: fields.NonNegative = 1e-4  # Weight decay.
    clip_norm: fields.NonNegative = 0.0  # The largest gradient norm. 0 disables clipping.
    layer_decay: fields.Fraction = 1.0  # The rate's factor per block downwards.
    freeze_lowest: fields.Natural = 0  # Blocks frozen after the first task.
    freeze_deepest: fields.Natural = 0  # The same, counted from the top.
    momentum: fields.Probability = 0.9  # LARS's momentum.
    lars_eta: fields.Positive = 0.02  # LARS's trust coefficient.
    lars_skips_bias_and_norm: bool = True  # Whether those take plain SGD steps.
    adam_betas: tuple[fields.BelowOne, fields.BelowOne] = (0.9, 0.999)  # AdamW's betas.
    warmup_fraction: fields.BelowOne = 0.0  # Further warm-up, relative to a task's steps.
    head_warmup_fraction: Annotated[float, fields.CONSTANT] = 0.0  # Of the first task.
    # Freezes all earlier blocks. 0 freezes none, and -1 suits the encoder.
    train_last_blocks: LastBlocks = 0
    low_rank: fields.Natural = 0  # The rank of LoRA updates. 0 trains in full.

    def peak_rate(self, batch_size: int) -> float:
        return self.learning_rate * batch_size / (self.base_batch_size or batch_size)

    def rate(self, batch_size: int, step: Any, steps: Any, steps_per_epoch: Any) -> Array:
        """A linear warm-up to the peak rate, then a cosine that reaches 0 at the task's end."""
        peak = self.peak_rate(batch_size)
        warmup = self.warmup_epochs * steps_per_epoch.astype(float) + self.warmup_fraction * steps
        rising = self.warmup_from + (peak - self.warmup_from) * step / jnp.maximum(warmup, 1)
        angle = jnp.pi * (step - warmup) / jnp.maximum(steps - warmup, 1)
        return jnp.where(step < warmup, rising, peak * (1 + jnp.cos(angle)) / 2)

    def encoder_factor(self, task: Array, step: Array, steps: Array) -> Array | float:
        """While the heads are new it is 0. It then rises to 1, in as many steps again."""
        if not self.head_warmup_fraction:
            return 1.0
        rising = jnp.clip((step + 1) / (self.head_warmup_fraction * steps) - 1, 0, 1)
        return jnp.where(task == 0, rising, 1)

    def layer_factor(self, encoder: nn.Module, layer: str) -> float:
        """Each level below the heads multiplies the rate by `layer_decay` once more."""
        return self.layer_decay ** (len(encoder.blocks) + 1 - encoder.levels.get(layer, 0))

    def last_blocks(self, encoder: nn.Module) -> int:
        """A ResNet gains half as much without its first layers. A ViT does well with a third."""
        if self.train_last_blocks != BY_ENCODER:
            return self.train_last_blocks
        return encoder.default_last_blocks

    def frozen_layers(self, encoder: nn.Module, layers: Iterable[str]) -> tuple[str, ...]:
        levels = range(1, len(encoder.blocks) + 1)
        frozen = [*levels[: self.freeze_lowest], *levels[::-1][: self.freeze_deepest]]
        if last := self.last_blocks(encoder):
            frozen += range(len(levels) + 1 - last)
        return tuple(name for name in sorted(layers) if encoder.levels.get(name, 0) in frozen)

    def init(self, params: dict[str, Any], key: Array) -> optax.OptState:
        if not self.low_rank:
            return self.chain().init(params)
        factors = _factors(params["encoder"], self.low_rank, key)
        return {"factors": factors, "inner": self.chain().init({**params, "encoder": factors})}

    def update(self, gradient: Any, state: Any, params: Any, rates: Any) -> tuple[Any, Any]:
        """The updates and the next state, at a learning rate for each tensor."""
        if self.low_rank:
            return self._low_rank_update(gradient, state, params, rates)
        return self.chain(rates).update(gradient, state, params)

    def chain(self, rates: Any = None) -> optax.GradientTransformation:
        """The optimiser at a learning rate for each tensor. Its `init` needs none."""
        links = [optax.clip_by_global_norm(self.clip_norm)] if self.clip_norm else []
        if self.name == "lars":
            lars = optax.stateless(lambda g, w: jax.tree.map(self._lars, g, w, rates))
            links += [lars, optax.trace(self.momentum)]
        else:
            decay = optax.add_decayed_weights(self.weight_decay, mask=_is_kernel)
            links += [optax.scale_by_adam(*self.adam_betas), decay]
        descend = optax.stateless(lambda v, _: jax.tree.map(_descend, v, rates))
        return optax.chain(*links, descend)

    def _low_rank_update(self, gradient: Any, state: Any, params: Any, rates: Any) -> tuple:
        """Low-rank adapters (Hu et al., 2022) as an optimiser, so that they are always merged.

        Each kernel of the encoder is W₀ + A B, and its other weights rest. From W's gradient G,
        those of the factors are G Bᵀ and Aᵀ G. The usual optimiser moves the factors, and W by what
        that does to their product. So hooks, teachers and stored files see plain weights.
        """
        factors = flatten_dict(state["factors"], is_leaf=lambda path, _: path[-1:] == ("kernel",))
        of_kernels, kernels_rates = (
            flatten_dict(gradient["encoder"]),
            flatten_dict(rates["encoder"]),
        )
        own_gradient, own_rates = {}, {}
        for path, old in factors.items():
            g = of_kernels[path].reshape(len(old["a"]), -1)
            own_gradient[path] = {"a": g @ old["b"].T, "b": old["a"].T @ g}
            own_rates[path] = dict.fromkeys(old, kernels_rates[path])

        updates, inner = self.chain({**rates, "encoder": unflatten_dict(own_rates)}).update(
            {**gradient, "encoder": unflatten_dict(own_gradient)},
            state["inner"],
            {**params, "encoder": state["factors"]},
        )
        steps, of_weights = flatten_dict(updates["encoder"]), optax.tree.zeros_like(of_kernels)
        for path, old in factors.items():
            da, db = steps[(*path, "a")], steps[(*path, "b")]
            change = da @ (old["b"] + db) + old["a"] @ db
            of_weights[path] = change.reshape(of_kernels[path].shape)
        moved = optax.apply_updates(state["factors"], updates["encoder"])
        updates = {**updates, "encoder": unflatten_dict(of_weights)}
        return updates, {"factors": moved, "inner": inner}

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


def freeze(layers: Sequence[str], old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """The parts `new`, but with these layers of the encoder from `old`."""
    kept = {name: old["encoder"][name] for name in layers if name in new["encoder"]}
    return {**new, "encoder": {**new["encoder"], **kept}}


def _factors(encoder: dict[str, Any], rank: int, key: Array) -> dict[str, Any]:
    """A random A, and B = 0, in the place of each kernel."""
    factors = {}
    for i, (path, kernel) in enumerate(sorted(flatten_dict(encoder).items())):
        if path[-1] == "kernel":
            inputs, outputs = math.prod(kernel.shape[:-1]), kernel.shape[-1]
            a = uniform(inputs)(jax.random.fold_in(key, i), (inputs, rank))
            factors[path] = {"a": a, "b": jnp.zeros((rank, outputs), a.dtype)}
    return unflatten_dict(factors)


def _descend(velocity: Array, rate: Array) -> Array:
    return (-rate * velocity).astype(velocity.dtype)


def _is_kernel(params: Any) -> Any:
    """AdamW's decay spares biases, norms, positions, tokens and adapters."""
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)
