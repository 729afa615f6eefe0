"""DER and LUMP: keep a few unaugmented images, and train on them again."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.fields import Count, NonNegative, Positive
from cssl_jax.models import Model
from cssl_jax.objectives.base import Forward, Objective, TaskEnd
from cssl_jax.ops import losses, parallel
from cssl_jax.ops.buffers import Reservoir
from cssl_jax.strategies.base import Step, StepLoss, StepUpdate, Strategy, TaskStart


@dataclasses.dataclass(frozen=True)
class WithReservoir(Strategy):
    """Keeps a reservoir of all images seen. Replay starts as soon as it holds any."""

    reservoir_size: Count = 200  # Images kept.

    def begin(self, task: TaskStart, **more_like: Array) -> dict[str, Any]:
        like = {"batch": task.batch_like, **more_like}
        return task.state or {"reservoir": Reservoir.empty(self.reservoir_size, like)}

    def replay(self, step: Step, key: Array) -> tuple[Array, Any, Array]:
        """New views of images drawn with replacement, their items, and whether there are any."""
        draw_key, augment_key = jax.random.split(key)
        reservoir = step.state["reservoir"]
        items = reservoir.sample(parallel.example_keys(draw_key, len(step.batch.labels)))
        # Batch norm on an empty reservoir's blank images would overflow the backward pass.
        ready = reservoir.seen > 0
        views = jnp.where(ready, step.augment(items["batch"], augment_key).views, step.batch.views)
        return views, items, ready

    def remember(self, step: StepUpdate, **more: Array) -> dict[str, Any]:
        items = parallel.gather({"batch": step.batch.replace(views=None), **more}, axis=0)
        return {**step.state, "reservoir": step.state["reservoir"].offer(step.key, items)}


@dataclasses.dataclass(frozen=True)
class DER(WithReservoir):
    """Dark experience replay (Buzzega et al., 2020), on the encoder's features.

    Adds weight · mse between a replayed image's features now and when it was stored.
    """

    weight: NonNegative = 0.1

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        return task.model, self.begin(task, features=jnp.zeros((1, task.model.feature_dim)))

    def loss(self, step: StepLoss) -> Forward:
        views, items, ready = self.replay(step, step.key)
        # The model that this pass returns is dropped, and with it the running statistics.
        features, _ = step.forward.model.apply("encoder", views[:1], train=True)
        error = self.error(step, features[0], items)
        return step.forward.plus(replay=jnp.where(ready, self.weight * error, 0))

    def error(self, step: StepLoss, features: Array, items: Any) -> Array:
        return losses.mse(features, items["features"])

    def update(self, step: StepUpdate) -> Any:
        return self.remember(step, features=step.features[0])


@dataclasses.dataclass(frozen=True)
class SupervisedDER(DER):
    """DER on the logits of each image's own task. Earlier heads stay as their tasks left them."""

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        state = {"heads": (), **self.begin(task, logits=jnp.zeros((1, 1)), head=jnp.zeros(1, int))}
        items = state["reservoir"].items
        logits = _padded(items["logits"], task.model.modules["head"].sizes[-1])
        reservoir = state["reservoir"].replace(items={**items, "logits": logits})
        return task.model, {**state, "reservoir": reservoir}

    def error(self, step: StepLoss, features: Array, items: Any) -> Array:
        errors = []
        for head in *step.state["heads"], step.forward.model:
            logits, _ = head.apply("head", features, train=False)
            errors.append(jnp.mean((logits - items["logits"][:, : logits.shape[1]]) ** 2, axis=1))
        return jnp.stack(errors)[items["head"], jnp.arange(len(features))].mean()

    def update(self, step: StepUpdate) -> Any:
        logits, _ = step.forward.model.apply("head", step.features[0], train=False)
        logits = _padded(logits, step.state["reservoir"].items["logits"].shape[1])
        return self.remember(
            step, logits=logits, head=jnp.full(len(logits), len(step.state["heads"]))
        )

    def end_task(self, task: TaskEnd) -> Any:
        return {**task.state, "heads": (*task.state["heads"], task.model.only("head"))}


def _padded(logits: Array, width: int) -> Array:
    """Tasks may differ in their number of classes."""
    return jnp.pad(logits, ((0, 0), (0, max(0, width - logits.shape[1]))))


@dataclasses.dataclass(frozen=True)
class LUMP(WithReservoir):
    """Lifelong unsupervised mixup (Madaan et al., 2022).

    Each view becomes m · current + (1 - m) · replayed, with one m ~ Beta(α, α) per step.
    """

    alpha: Positive = 0.1  # The α of the mixing weight.

    def refusal(self, objective: Objective, encoder: nn.Module) -> str | None:
        return "a mixture of two images has no label" if objective.uses_labels else None

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        return task.model, self.begin(task)

    def prepare(self, step: Step) -> Batch:
        replay_key, mix_key = jax.random.split(step.key)
        replayed, _, ready = self.replay(step, replay_key)
        m = jnp.where(ready, jax.random.beta(mix_key, self.alpha, self.alpha), 1)
        return step.batch.replace(views=m * step.batch.views + (1 - m) * replayed)

    def update(self, step: StepUpdate) -> Any:
        return self.remember(step)
