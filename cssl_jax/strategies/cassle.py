"""CaSSLe (Fini et al., 2022)."""

import dataclasses
from typing import Any, cast

import flax.linen as nn

from cssl_jax.errors import UserError
from cssl_jax.fields import Count, NonNegative
from cssl_jax.models import MLP, Model
from cssl_jax.objectives.base import Forward, Objective, TwoView
from cssl_jax.strategies.base import StepLoss, TaskStart, WithTeacher


@dataclasses.dataclass(frozen=True)
class CaSSLe(WithTeacher):
    """Adds distill_weight · distill(g(z), f): the present embeddings must predict the teacher's.

    `distill` is the objective's own way to compare two embeddings (AugNeg's §3.2).
    """

    distill_weight: NonNegative = 1.0  # The distillation term's weight.
    predictor_hidden_dim: Count = 2048  # The predictor's hidden width.
    carry_over: bool = False  # Whether the predictor and teacher queue outlive a task.

    teacher_parts = ("encoder", "projector")

    def refusal(self, objective: Objective, encoder: nn.Module) -> str | None:
        if "projector" not in objective.heads(encoder) or not hasattr(objective, "embedding_dim"):
            return "it needs a head named projector, and its size as the attribute embedding_dim"
        return None

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        model, state = super().begin_task(task)
        if state is not None and not self.carries_over(task):
            dim = cast(TwoView, task.objective).embedding_dim
            g = MLP((dim, self.predictor_hidden_dim, dim))
            model = model.add("distill_predictor", g, task.key)
        return model, state

    def carries_over(self, task: TaskStart) -> bool:
        return self.carry_over and task.state is not None

    def predict(self, step: StepLoss) -> Forward:
        """The objective's pass, with the outputs p = g(z) and f."""
        z = step.forward.outputs["embeddings"]
        p, model = step.forward.model.apply("distill_predictor", z, train=True)
        f = self.ask_teacher(step)
        return step.forward.replace(model=model).with_outputs(p=p, f=f)

    def loss(self, step: StepLoss) -> Forward:
        if "embeddings" not in step.forward.outputs:  # Said at the first step, not a task later.
            raise UserError("The objective's loss must return self.forward(..., embeddings=z).")
        if step.state is None:
            return step.forward
        forward = self.predict(step)
        distill = cast(TwoView, step.objective).distill(forward.outputs["p"], forward.outputs["f"])
        return forward.plus(distill=self.distill_weight * distill)
