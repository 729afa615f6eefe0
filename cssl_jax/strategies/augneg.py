"""AugNeg: "Augmenting Negative Representations for Continual Self-Supervised Learning"."""

import dataclasses
from typing import Any, cast

import jax

from cssl_jax.fields import NonNegative
from cssl_jax.models import Model
from cssl_jax.objectives.base import Contrastive, Forward, TwoView
from cssl_jax.ops import parallel
from cssl_jax.ops.buffers import Queue
from cssl_jax.ops.losses import l2_normalize
from cssl_jax.strategies.base import StepLoss, StepUpdate, TaskStart
from cssl_jax.strategies.cassle import CaSSLe


@dataclasses.dataclass(frozen=True)
class ContrastiveAugNeg(CaSSLe):
    """Replaces the objective's loss with L1 + L2 (§3.3, Eq. 2; Algorithm 1):

        L1 = contrast(u(z), the objective's positives, N_t ∪ N_{t-1})
        L2 = contrast(u(p), u(f),                      N_t ∪ N_{t-1})

    N_t are the objective's own negatives and N_{t-1} the teacher's: a queue of u(f) where the
    objective has a queue, otherwise u(f) of the batch. The two switches are those of Table 5.
    """

    teacher_negatives_in_l1: bool = True  # The ablation of Table 5.
    current_negatives_in_l2: bool = True  # The ablation of Table 5.

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        model, state = super().begin_task(task)
        objective = cast(Contrastive, task.objective)
        if state is None or not objective.queue_length:
            return model, state
        if self.carries_over(task):
            return model, {**state, "queue": task.state["queue"]}
        key = jax.random.fold_in(task.key, 1)
        queue = Queue.random(key, objective.queue_length, objective.embedding_dim)
        return model, {**state, "queue": queue}

    def loss(self, step: StepLoss) -> Forward:
        if step.state is None:
            return step.forward
        objective = cast(Contrastive, step.objective)
        forward = self.predict(step)
        z, p, f = (l2_normalize(forward.outputs[name]) for name in ("embeddings", "p", "f"))

        current = forward.outputs["negatives"]
        previous = step.state["queue"].entries if objective.queue_length else f
        negatives_1 = [current, previous] if self.teacher_negatives_in_l1 else [current]
        negatives_2 = [current, previous] if self.current_negatives_in_l2 else [previous]

        l1 = objective.contrast(z, forward.outputs["positives"], negatives_1, objective.temperature)
        l2 = objective.contrast(p, f, negatives_2, objective.teacher_temperature)
        return forward.replace(terms={"contrast": l1, "distill": self.distill_weight * l2})

    def update(self, step: StepUpdate) -> Any:
        if step.state is None or "queue" not in step.state:
            return step.state
        f = parallel.gather(l2_normalize(step.forward.outputs["f"]))
        return {**step.state, "queue": step.state["queue"].push(f)}


@dataclasses.dataclass(frozen=True)
class NonContrastiveAugNeg(CaSSLe):
    """CaSSLe's loss minus negative_weight · sym d(p_a, f_b) (§3.4, Eq. 3 to 5).

    The teacher's embedding of the other view stands in for a negative.
    """

    negative_weight: NonNegative = 1.0  # The repelling term's weight.

    def loss(self, step: StepLoss) -> Forward:
        forward = super().loss(step)
        if step.state is None:
            return forward
        z, p, f = (forward.outputs[name] for name in ("embeddings", "p", "f"))
        repel = cast(TwoView, step.objective).repel(z, p, f)
        return forward.plus(repel=self.negative_weight * repel)
