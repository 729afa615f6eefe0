"""The frozen copy of the model that the distilling strategies learn from."""

import dataclasses
from typing import Any, ClassVar, Literal

from jax import Array

from cssl_jax.models import Model
from cssl_jax.strategies.base import StepLoss, Strategy, TaskStart


@dataclasses.dataclass(frozen=True)
class WithTeacher(Strategy):
    """Keeps the model as the previous task left it. Without a past the state is None."""

    teacher_statistics: Literal["stored", "batch"] = "stored"

    teacher_parts: ClassVar[tuple[str, ...]] = ("encoder",)

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        if not task.has_past:
            return task.model, None
        return task.model, {"teacher": task.model.only(*self.teacher_parts)}

    def ask_teacher(self, step: StepLoss) -> Array:
        """This step's views, passed through the teacher's parts."""
        x = step.batch.views
        for part in self.teacher_parts:
            x, _ = step.state["teacher"].apply(part, x, train=self.teacher_statistics == "batch")
        return x
