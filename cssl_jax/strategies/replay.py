"""DER and LUMP: keep a few unaugmented images, and train on them again."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cssl_jax import losses, parallel
from cssl_jax.buffers import Reservoir
from cssl_jax.data.batch import Batch
from cssl_jax.models.model import Model
from cssl_jax.objectives.base import Forward, Objective
from cssl_jax.settings import Count, NonNegative, Positive
from cssl_jax.strategies.base import Step, StepLoss, StepUpdate, Strategy, TaskStart


@dataclasses.dataclass(frozen=True)
class Replay(Strategy):
    """The state is a reservoir of all images seen. Replay starts as soon as it holds any."""

    reservoir_size: Count = 200

    def replay(self, step: Step, key: Array) -> tuple[Batch, Any]:
        """A batch drawn with replacement and augmented anew, and all that is stored with it."""
        draw_key, augment_key = jax.random.split(key)
        items = step.state.sample(parallel.example_keys(draw_key, len(step.batch.labels)))
        batch = items["batch"]
        # An empty reservoir gives aspect ratios of 0, which would make the unused views NaN.
        batch = batch.replace(aspects=jnp.where(step.state.seen > 0, batch.aspects, 1))
        return step.augment(batch, augment_key), items

    def remember(self, step: StepUpdate, **more: Array) -> Reservoir:
        items = {"batch": step.batch.replace(views=None), **more}
        return step.state.offer(step.key, parallel.gather(items, axis=0))


@dataclasses.dataclass(frozen=True)
class DER(Replay):
    """Dark experience replay (Buzzega et al., 2020), on the encoder's features.

    Adds weight · mse between a replayed image's features now and when it was stored.
    """

    weight: NonNegative = 0.1

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        if task.state is not None:
            return task.model, task.state
        like = {"batch": task.batch_like, "features": jnp.zeros((1, task.model.feature_dim))}
        return task.model, Reservoir.empty(self.reservoir_size, like)

    def loss(self, step: StepLoss) -> Forward:
        batch, items = self.replay(step, step.key)
        ready = step.state.seen > 0
        # Batch norm on an empty reservoir's blank images would overflow the backward pass.
        views = jnp.where(ready, batch.views, step.batch.views)[:1]
        # The model that this pass returns is dropped, and with it the running statistics.
        features, _ = step.forward.model.apply("encoder", views, train=True)
        error = losses.mse(features[0], items["features"])
        return step.forward.plus(replay=jnp.where(ready, self.weight * error, 0))

    def update(self, step: StepUpdate) -> Any:
        return self.remember(step, features=step.forward.outputs["features"][0])


@dataclasses.dataclass(frozen=True)
class LUMP(Replay):
    """Lifelong unsupervised mixup (Madaan et al., 2022).

    Each view becomes m · current + (1 - m) · replayed, with one m ~ Beta(α, α) per step.
    """

    alpha: Positive = 0.1

    def refusal(self, objective: Objective) -> str | None:
        return "a mixture of two images has no label" if objective.uses_labels else None

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        if task.state is not None:
            return task.model, task.state
        return task.model, Reservoir.empty(self.reservoir_size, {"batch": task.batch_like})

    def prepare(self, step: Step) -> Batch:
        replay_key, mix_key = jax.random.split(step.key)
        replayed, _ = self.replay(step, replay_key)
        m = jnp.where(step.state.seen > 0, jax.random.beta(mix_key, self.alpha, self.alpha), 1)
        return step.batch.replace(views=m * step.batch.views + (1 - m) * replayed.views)

    def update(self, step: StepUpdate) -> Any:
        return self.remember(step)
