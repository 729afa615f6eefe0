"""Anchor, which is ours: distillation on synthetic images, so that no real one is kept."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from cssl_jax.data import UNLABELLED, Batch
from cssl_jax.data.augment import dead_leaves
from cssl_jax.fields import Count, NonNegative
from cssl_jax.models import Model
from cssl_jax.objectives.base import Forward
from cssl_jax.ops import losses, parallel
from cssl_jax.strategies.base import StepLoss, Strategy, TaskStart
from cssl_jax.strategies.replay import Replay


@dataclasses.dataclass(frozen=True)
class Anchor(Strategy):
    """Adds weight · (1 - cos) between the encoder's and the teacher's features of dead leaves.

    A teacher that is asked about the task's images holds back the very features that are to be
    learned. These images are like no task's, so it holds what the encoder does in general. The
    teacher is the encoder as the task found it.
    """

    weight: NonNegative = 3.0
    images: Count = 16  # New in each step.

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        teacher = {"teacher": task.model.only("encoder")} if task.has_past else {}
        return task.model, (task.state or {}) | teacher

    def loss(self, step: StepLoss) -> Forward:
        if "teacher" not in step.state:
            return step.forward
        draw_key, augment_key = jax.random.split(step.key)
        count, side = -(-self.images // parallel.global_size(1)), step.batch.views.shape[-2]
        keys = parallel.example_keys(draw_key, count)
        canvases = jax.vmap(dead_leaves.draw, (0, None))(keys, side)
        batch = Batch(canvases, jnp.ones(count), jnp.full(count, UNLABELLED))
        views = step.augment(batch, augment_key).views[:1]
        # With the stored statistics, which these images must not change.
        now, _ = step.forward.model.apply("encoder", views, train=False)
        then, _ = step.state["teacher"].apply("encoder", views, train=False)
        return step.forward.plus(anchor=self.weight * (1 - losses.cosine(now, then)))


@dataclasses.dataclass(frozen=True)
class AnchorReplay(Anchor, Replay):
    """Both: the memory holds the earlier tasks, and the teacher all else."""
