"""What a strategy is: five hooks, each with one context that may gain fields."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.models.model import Model
from cssl_jax.objectives.base import Forward, Objective


@dataclasses.dataclass(frozen=True)
class TaskStart:
    index: int
    model: Model
    state: Any  # The strategy's own: None before the first task.
    objective: Objective
    batch_like: Batch  # The shapes and types of a batch before augmentation.
    key: Array


@dataclasses.dataclass(frozen=True)
class Step:
    batch: Batch  # This device's share.
    state: Any
    objective: Objective
    key: Array  # The same on every device, and new for each hook and step.
    augment: Callable[[Batch, Array], Batch]


@dataclasses.dataclass(frozen=True)
class StepLoss(Step):
    forward: Forward  # The objective's pass. Gradients flow through its model.

    @property
    def features(self) -> Array:
        """The encoder's, of the batch's views. It takes a pass if the objective masked or mixed."""
        if "features" in self.forward.outputs:
            return self.forward.outputs["features"]
        return self.forward.model.apply("encoder", self.batch.views, train=True)[0]


@dataclasses.dataclass(frozen=True)
class StepUpdate(StepLoss):
    gradient: dict[str, Any]  # Of the whole loss, averaged over the devices.
    change: dict[str, Any]  # What the optimiser adds to the parameters.
    learning_rate: Array


@dataclasses.dataclass(frozen=True)
class TaskEnd:
    model: Model
    state: Any
    # The objective's gradient on each batch of one pass over the task. It changes no state.
    gradients: Callable[[], Iterator[dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Strategy:
    """Fine-tuning, which keeps nothing but the weights. Other strategies override its hooks.

    `prepare`, `loss` and `update` run inside the compiled step. The structure of the state may
    change only in `begin_task` and `end_task`.
    """

    def refusal(self, objective: Objective, encoder: nn.Module) -> str | None:
        """Why this strategy cannot be used with them, if so."""
        return None

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        """The model, with any parts added that the strategy trains, and the strategy's state."""
        return task.model, task.state

    def prepare(self, step: Step) -> Batch:
        """The batch that the objective sees."""
        return step.batch

    def loss(self, step: StepLoss) -> Forward:
        """The objective's pass, with terms added or replaced."""
        return step.forward

    def update(self, step: StepUpdate) -> Any:
        """The strategy's state after a step."""
        return step.state

    def end_task(self, task: TaskEnd) -> Any:
        """The strategy's state after a task."""
        return task.state
