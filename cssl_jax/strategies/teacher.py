"""The frozen copy of the model that the distilling strategies learn from."""

import dataclasses
from typing import Any, Literal

from jax import Array

from cssl_jax.models.model import Model
from cssl_jax.strategies.base import StepLoss, Strategy, TaskStart


@dataclasses.dataclass(frozen=True)
class WithTeacher(Strategy):
    """Keeps the model as the previous task left it. In the first task the state is None."""

    teacher_statistics: Literal["stored", "batch"] = "stored"

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        if task.index == 0:
            return task.model, None
        return task.model, {"teacher": task.model.only("encoder", "projector")}

    def ask_teacher(self, step: StepLoss) -> tuple[Array, Array]:
        """The teacher's features and embeddings of this step's views."""
        train = self.teacher_statistics == "batch"
        features, embeddings, _ = step.state["teacher"].embed(step.batch.views, train=train)
        return features, embeddings
