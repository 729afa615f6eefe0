"""EWC and SI: hold each of the encoder's weights in place as firmly as it mattered before."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax import Array

from cssl_jax.fields import NonNegative, Positive
from cssl_jax.models import Model
from cssl_jax.objectives.base import Forward, TaskEnd
from cssl_jax.strategies.base import StepLoss, StepUpdate, Strategy, TaskStart


@dataclasses.dataclass(frozen=True)
class Anchored(Strategy):
    """Adds weight · Σ importance (θ - θ*)², θ* being the encoder as the task found it."""

    weight: NonNegative = 100.0  # The added term's weight.

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        encoder = task.model.params["encoder"]
        importance = task.state["importance"] if task.state else optax.tree.zeros_like(encoder)
        return task.model, {"anchor": encoder, "importance": importance}

    def penalty(self, encoder: Any, state: Any) -> Array:
        moved = optax.tree.sub(encoder, state["anchor"])
        each = jax.tree.map(lambda importance, d: importance * d**2, state["importance"], moved)
        return self.weight * jnp.asarray(optax.tree.sum(each))

    def loss(self, step: StepLoss) -> Forward:
        encoder = step.forward.model.params["encoder"]
        return step.forward.plus(penalty=self.penalty(encoder, step.state))


@dataclasses.dataclass(frozen=True)
class EWC(Anchored):
    """Elastic weight consolidation (Kirkpatrick et al., 2017, Eq. 3).

    The importance is the mean squared batch gradient of the objective at a task's end, summed
    over the tasks.
    """

    def end_task(self, task: TaskEnd) -> Any:
        squares, count = optax.tree.zeros_like(task.state["importance"]), 0
        for gradient in task.gradients():
            squares, count = _add_squares(squares, gradient["encoder"]), count + 1
        importance = optax.tree.add_scale(task.state["importance"], 1 / count, squares)
        return {**task.state, "importance": importance}


@jax.jit
def _add_squares(total: Any, gradient: Any) -> Any:
    return jax.tree.map(lambda t, g: t + g * g, total, gradient)


@dataclasses.dataclass(frozen=True)
class SI(Anchored):
    """Synaptic intelligence (Zenke et al., 2017, Eq. 3 to 5).

    Each step adds -g·Δθ to a path sum ω, with the objective's own gradient and the real update.
    At a task's end the importance grows by max(ω, 0) / ((θ - θ*)² + ξ). The rule `clipped` is
    that of LUMP's code: it adds lr·g², with the whole gradient clipped to ±1.
    """

    weight: NonNegative = 1.0
    damping: Positive = 1.0  # The damping ξ.
    rule: Literal["path", "clipped"] = "path"  # `clipped` follows LUMP's code.

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        model, state = super().begin_task(task)
        return model, {**state, "path": optax.tree.zeros_like(state["anchor"])}

    def update(self, step: StepUpdate) -> Any:
        whole = step.gradient["encoder"]
        if self.rule == "clipped":
            gain = jax.tree.map(lambda g: step.learning_rate * jnp.clip(g, -1, 1) ** 2, whole)
        else:
            # Taking the penalty's part out is far cheaper than a second backward pass.
            pull = jax.grad(self.penalty)(step.forward.model.params["encoder"], step.state)
            gain = jax.tree.map(lambda g, p, d: (p - g) * d, whole, pull, step.updates["encoder"])
        return {**step.state, "path": optax.tree.add(step.state["path"], gain)}

    def end_task(self, task: TaskEnd) -> Any:
        state = task.state
        moved = optax.tree.sub(task.model.params["encoder"], state["anchor"])
        gain = jax.tree.map(
            lambda path, d: jnp.maximum(path, 0) / (d * d + self.damping), state["path"], moved
        )
        return {**state, "importance": optax.tree.add(state["importance"], gain)}
