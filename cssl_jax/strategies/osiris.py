"""Osiris (Zhang, Charlin, Zemel and Ren, 2024)."""

import dataclasses
import functools
from typing import Any, Literal, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.fields import Count, Positive
from cssl_jax.models import Model
from cssl_jax.objectives.base import Forward, Objective
from cssl_jax.objectives.simclr import SimCLR
from cssl_jax.ops import losses, parallel
from cssl_jax.ops.losses import l2_normalize, swap
from cssl_jax.strategies.base import Step, StepLoss, TaskStart
from cssl_jax.strategies.replay import WithMemory

SECOND = "second_projector"


@dataclasses.dataclass(frozen=True)
class Osiris(WithMemory):
    """current + (cross + past) / 2, from the second task on.

    `current` is SimCLR's loss on the batch. The other two go through a second projector h, so that
    they do not compete with it. `cross` pushes the batch and the memory apart. `past` is SimCLR's
    loss on the memory in Osiris-R, and distils the previous encoder in Osiris-D.
    """

    reservoir_size: Count = 500
    replay_fraction: Positive = 0.75
    past: Literal["replay", "distill"] = "replay"  # Osiris-R or Osiris-D.

    def refusal(self, objective: Objective, encoder: nn.Module) -> str | None:
        is_simclr = isinstance(objective, SimCLR) and not objective.uses_labels
        return None if is_simclr else "it is defined for simclr alone"

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        model, state = super().begin_task(task)
        if "memory" in state and SECOND not in model.params:
            model = model.copy_part("projector", SECOND)
        if "memory" in state and self.past == "distill":
            state = {**state, "teacher": model.only("encoder")}
        return model, state

    def prepare(self, step: Step) -> Batch:
        """Each device's part of the batch, followed by its part of the memory."""
        if "memory" not in step.state:
            return step.batch
        draw_key, augment_key = jax.random.split(step.key)
        shard = functools.partial(parallel.local_shard, axis=0)
        old = step.augment(jax.tree.map(shard, self.draw(step, draw_key)), augment_key)
        parts = [each.replace(views=None) for each in (step.batch, old)]
        joined = jax.tree.map(lambda *both: jnp.concatenate(both), *parts)
        return joined.replace(views=jnp.concatenate([step.batch.views, old.views], axis=1))

    def loss(self, step: StepLoss) -> Forward:
        if "memory" not in step.state:
            return step.forward
        model, n = step.forward.model, step.own_images
        h, _ = model.apply(SECOND, step.features, train=True)
        g, t = step.forward.outputs["embeddings"][:, :n], None
        if self.past == "distill":
            old, _ = step.state["teacher"].apply("encoder", step.batch.views[:, :n], train=False)
            t, _ = model.apply(SECOND, old, train=True)
        temperature = cast(SimCLR, step.objective).temperature
        current, cross, past = terms(*parallel.gather((g, h[:, :n], h[:, n:], t)), temperature)
        weight = (step.state["memory"].count > 0) / 2
        return step.forward.plus(contrast=current, cross=weight * cross, past=weight * past)


def terms(
    g: Array, z: Array, m: Array, t: Array | None, temperature: float
) -> tuple[Array, Array, Array]:
    """`current`, `cross` and `past`, from embeddings [view, image, dim] of any length.

    Args:
        g: The batch, through the ordinary projector.
        z: The batch, through h.
        m: The memory, through h.
        t: For Osiris-D, the teacher's features of the batch, through h.
        temperature: τ.
    """
    g, z, m = map(l2_normalize, (g, z, m))
    nce = functools.partial(losses.masked_nce, temperature=temperature)
    current = losses.batch_nce(g, swap(g), [g], temperature)
    cross = (nce(z, swap(z), m) + nce(m, swap(m), z)) / 2
    if t is None:
        return current, cross, losses.batch_nce(m, swap(m), [m], temperature)
    t, other_images = l2_normalize(t), jnp.tile(~jnp.eye(z.shape[1], dtype=bool), (2, 2))
    return current, cross, (nce(z, t, t, where=other_images) + nce(t, z, z, where=other_images)) / 2
