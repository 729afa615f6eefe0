"""What depends on a layer's depth in the encoder: its share of the learning rate, and freezing."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cssl_jax.optimizers import Optimizer


@dataclasses.dataclass(frozen=True)
class Layerwise:
    optimizer: Optimizer
    levels: Mapping[str, int]  # By layer: the blocks from 1 to `blocks`. A layer not named is at 0.
    blocks: int

    def rates(self, encoder: dict[str, Any], rate: Array) -> dict[str, Array]:
        """Each level below the heads multiplies the rate by `layer_decay` once more."""
        below = {name: self.blocks + 1 - self.levels.get(name, 0) for name in encoder}
        return {name: rate * self.optimizer.layer_decay**steps for name, steps in below.items()}

    def hold(self, task: Array, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
        """The parts `new`, but with the encoder's frozen blocks from `old` after the first task."""
        levels = range(1, self.blocks + 1)
        frozen = [
            *levels[: self.optimizer.freeze_lowest],
            *levels[::-1][: self.optimizer.freeze_deepest],
        ]
        held = {
            name: jax.tree.map(lambda a, b: jnp.where(task > 0, a, b), old["encoder"][name], layer)
            for name, layer in new["encoder"].items()
            if self.levels.get(name) in frozen
        }
        return {**new, "encoder": {**new["encoder"], **held}}
