"""What a strategy is: hooks that do nothing by default, each with one context."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.models import Model
from cssl_jax.objectives.base import Forward, Objective, TaskEnd


@dataclasses.dataclass(frozen=True)
class TaskStart:
    """What `begin_task` sees.

    Attributes:
        index: The task's number, from 0.
        model: The model as the last task left it, with the objective's parts for this one.
        state: The strategy's own. It is None before the first task.
        objective: The run's.
        batch_like: One image's batch before augmentation, for its shapes and types.
        key: A random key, new for each task.
        has_past: Whether the model knows something to keep: after the first task, and in it too
            with `train.protect_start`.
    """

    index: int
    model: Model
    state: Any
    objective: Objective
    batch_like: Batch
    key: Array
    has_past: bool


@dataclasses.dataclass(frozen=True)
class Step:
    """What `prepare` sees.

    Attributes:
        batch: This device's shard, with its views.
        state: The strategy's own.
        objective: The run's.
        key: The same on every device, and new for each hook and step.
        augment: `augment(batch, key)` gives a batch with new random views.
        own_images: How many images this device had before `prepare`, which may add others.
        frozen: The encoder's layers that this task does not train.
    """

    batch: Batch
    state: Any
    objective: Objective
    key: Array
    augment: Callable[[Batch, Array], Batch]
    own_images: int
    frozen: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class StepLoss(Step):
    """What `loss` sees, besides all of `Step`.

    Attributes:
        forward: The objective's pass. Gradients flow through its model.
    """

    forward: Forward

    @property
    def features(self) -> Array:
        """The encoder's, [view, image, dim]. It takes a pass if the objective masked or mixed."""
        if "features" in self.forward.outputs:
            return self.forward.outputs["features"]
        return self.forward.model.apply("encoder", self.batch.views, train=True)[0]

    def sharing_frozen(self, teacher: Model) -> Model:
        """A copy of the model from the task's start, whose frozen layers are then computed once."""
        own = jax.lax.stop_gradient(self.forward.model.params["encoder"])
        encoder = teacher.params["encoder"] | {name: own[name] for name in self.frozen}
        return teacher.replace(params=teacher.params | {"encoder": encoder})


@dataclasses.dataclass(frozen=True)
class StepUpdate(StepLoss):
    """What `update` sees, besides all of `StepLoss`.

    Attributes:
        gradient: Of the whole loss, averaged over the devices, and shaped as the model's `params`.
        updates: What the optimiser adds to those.
        learning_rate: The schedule's, at this step.
    """

    gradient: dict[str, Any]
    updates: dict[str, Any]
    learning_rate: Array


@dataclasses.dataclass(frozen=True)
class Strategy:
    """What is kept from earlier tasks. By itself it is fine-tuning, which keeps only the weights.

    Its attributes are hyperparameters. Whatever changes in training is in its state, a pytree of
    arrays that is saved with the run. `prepare`, `loss` and `update` are compiled, so they must be
    pure. Only `begin_task` and `end_task` may change the state's shapes.

    Attributes:
        merges_tasks: Whether all tasks are trained at once. Only the config's strategy is asked.
        task_parts: The parts that belong to one task, and are stored apart from its encoder.
        adds_images: Whether `prepare` joins images of earlier tasks to the batch. They do not raise
            the learning rate, and a supervised head is then over all the classes so far.
    """

    merges_tasks: ClassVar[bool] = False
    task_parts: ClassVar[tuple[str, ...]] = ()
    adds_images: ClassVar[bool] = False

    def refusal(self, objective: Objective, encoder: nn.Module) -> str | None:
        """Why it cannot be used with this objective and encoder, or None. Asked before any work."""
        return None

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        """The model, with any parts added that the strategy trains, and the strategy's state."""
        return task.model, task.state

    def prepare(self, step: Step) -> Batch:
        """The batch that the objective sees, such as `step.batch.replace(views=...)`."""
        return step.batch

    def loss(self, step: StepLoss) -> Forward:
        """The objective's pass with terms added, as by `step.forward.plus(name=scalar)`."""
        return step.forward

    def update(self, step: StepUpdate) -> Any:
        """The state after a step, with the same shapes, and the same on every device."""
        return step.state

    def model_after_task(self, task: TaskEnd) -> Model:
        """The model that is stored, scored and trained next, such as an average of weights."""
        return task.model

    def end_task(self, task: TaskEnd) -> Any:
        """The state after a task. Its `task.model` is that from `model_after_task`."""
        return task.state


class Joint(Strategy):
    """Fine-tuning on all the tasks at once, which is the upper bound of continual learning."""

    merges_tasks = True


@dataclasses.dataclass(frozen=True)
class WithTeacher(Strategy):
    """Keeps the model as the previous task left it. Without a past the state is None."""

    # The teacher's batch norm statistics.
    teacher_statistics: Literal["stored", "batch"] = "stored"

    teacher_parts: ClassVar[tuple[str, ...]] = ("encoder",)

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        if not task.has_past:
            return task.model, None
        return task.model, {"teacher": task.model.only(*self.teacher_parts)}

    def ask_teacher(self, step: StepLoss) -> Array:
        """This step's views, passed through the teacher's parts."""
        x, teacher = step.batch.views, step.sharing_frozen(step.state["teacher"])
        for part in self.teacher_parts:
            x, _ = teacher.apply(part, x, train=self.teacher_statistics == "batch")
        return x
