"""Experience replay, the baseline that later papers compare with."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.fields import Count, Positive
from cssl_jax.models import Model
from cssl_jax.objectives.base import TaskEnd
from cssl_jax.ops import parallel
from cssl_jax.ops.buffers import Memory
from cssl_jax.strategies.base import Step, Strategy, TaskStart


@dataclasses.dataclass(frozen=True)
class WithMemory(Strategy):
    """Keeps unaugmented images of the earlier tasks, as many of one as of another."""

    reservoir_size: Count = 256
    replay_fraction: Positive = 0.25  # Images replayed, relative to the batch.

    adds_images = True

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        return task.model, task.state or {}

    def draw(self, step: Step, key: Array) -> Batch:
        """The same on every device, and so many that the devices can share them."""
        batch = parallel.gather(step.batch.replace(views=None), axis=0)
        count = max(2, round(self.replay_fraction * len(batch.labels)))
        count += -count % parallel.global_size(1)
        memory, own = step.state["memory"], jnp.arange(count) % len(batch.labels)
        # It is empty where no earlier task was kept. Its blank images would spoil batch norm.
        return jax.tree.map(
            lambda old, new: jnp.where(memory.count > 0, old, new[own]),
            memory.sample(key, count),
            batch,
        )

    def end_task(self, task: TaskEnd) -> Any:
        memory = task.state.get("memory") or Memory.empty(self.reservoir_size, task.batch_like)
        return {**task.state, "memory": memory.with_task(task.batches())}


@dataclasses.dataclass(frozen=True)
class Replay(WithMemory):
    """Each batch is joined by images of earlier tasks, and the objective sees them as one."""

    def prepare(self, step: Step) -> Batch:
        if "memory" not in step.state:
            return step.batch
        draw_key, augment_key = jax.random.split(step.key)
        # Joined before it is shared out, so that no image's place depends on the devices.
        parts = parallel.gather(step.batch.replace(views=None), axis=0), self.draw(step, draw_key)
        joined = jax.tree.map(lambda *both: jnp.concatenate(both), *parts)
        own = jax.tree.map(functools.partial(parallel.local_shard, axis=0), joined)
        return step.augment(own, augment_key)
