"""GLAD: "Continual Learners are Incremental Model Generalizers" (Yoon, Hwang and Cao, 2023)."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from cssl_jax.fields import Count, NonNegative, Positive
from cssl_jax.models import ADAPTERS, Model
from cssl_jax.objectives.base import Forward, Objective
from cssl_jax.strategies.base import StepLoss, Strategy, TaskStart


@dataclasses.dataclass(frozen=True)
class GLAD(Strategy):
    """Trains each task with fresh adapters in every attention layer, and adds (§4.3, Eq. 6)

        weight · mean_l (1 / (std_i a[l, i] + ε) + λ (mean_i a[l, i])^power)

    where a[l, i] is the attention entropy of head i in layer l, without that layer's adapter.
    """

    weight: NonNegative = 0.001  # 0.1 costs a pretrained DINOv2-S ten points of k-NN.
    epsilon: Positive = 0.1  # The regulariser's ε.
    entropy_weight: NonNegative = 0.01  # The regulariser's λ.
    entropy_power: Positive = 1.0  # The regulariser's power.
    query_stride: Count = 1  # Subsamples queries to save time.

    task_parts = (ADAPTERS,)

    def refusal(self, objective: Objective, encoder: nn.Module) -> str | None:
        if objective.drops_patches:
            return "its adapters belong to patch positions, and the objective drops the patches"
        if not encoder.has_attention:
            return "it adapts attention, so encoder.name must be a ViT or Swin"
        return None

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        return task.model.with_adapters(self.query_stride), None

    def loss(self, step: StepLoss) -> Forward:
        layers = [self.penalty(a) for a in step.forward.model.entropies.values()]
        return step.forward.plus(glad=self.weight * jnp.mean(jnp.stack(layers)))

    def penalty(self, entropies: Array) -> Array:
        # The root's slope would be infinite where all heads are alike.
        spread = jnp.sqrt(entropies.var() + 1e-16)
        level = jnp.maximum(entropies.mean(), 1e-8) ** self.entropy_power
        return 1 / (spread + self.epsilon) + self.entropy_weight * level
