"""Whitening by views: a linear map on a frozen encoder's features, in closed form."""

import dataclasses
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.data import Batch
from cssl_jax.fields import NonNegative, Positive, Probability
from cssl_jax.models import WHITENING, Model, Whitening
from cssl_jax.objectives.base import Forward, Objective, TaskEnd
from cssl_jax.ops import losses, parallel


@dataclasses.dataclass(frozen=True)
class Whiten(Objective):
    """Shrinks the directions in which an image and a view of it differ, and keeps the others.

    With x the D features of each of n images, v those of one view, and d = x - v:

        std = the standard deviation of x, plus `std_floor`
        N = the covariance of d / std, over the mean of its diagonal
        ρ = ridge + few_images_ridge · D / n,   s = strength · n / (n + half_strength_images)
        features = ((x - s · mean of x) / std^s) (N + ρ I)^(-s/2)

    Retrieval whitens by matching pairs in this way (Mikolajczyk and Matas, 2007). Here the pairs
    are views. The state is n, and the means and centred sums of squares of x and d over all tasks.
    """

    ridge: Positive = 0.03
    few_images_ridge: NonNegative = 0.1
    half_strength_images: NonNegative = 50.0
    strength: Probability = 1.0
    std_floor: Positive = 1e-3

    views = 1
    takes_gradient = False
    single_pass = True

    def heads(self, encoder: nn.Module) -> dict[str, nn.Module]:
        return {WHITENING: Whitening(encoder.feature_dim)}

    def init(self, key: Array, model: Model) -> Any:
        zeros = jnp.zeros(size := model.feature_dim)
        of_d = {"mean": zeros, "squares": jnp.zeros((size, size))}
        return {"count": jnp.int32(0), "x": {"mean": zeros, "squares": zeros}, "d": of_d}

    def loss(self, model: Model, state: Any, batch: Batch, key: Array) -> Forward:
        with jax.default_matmul_precision("highest"):
            [v], _ = model.replace(in_bfloat16=False).apply("encoder", batch.views, train=False)
        x, v, counted = parallel.gather((batch.features, v, batch.counted), axis=0)
        cosines = jnp.sum(losses.l2_normalize(x) * losses.l2_normalize(v), axis=-1)
        terms = {"view_distance": 1 - cosines.mean(where=counted)}  # It is only logged.
        return Forward(model, terms, {"x": x, "d": x - v, "counted": counted})

    def update(self, state: Any, forward: Forward, model: Model, progress: Array) -> Any:
        count, counted = state["count"], forward.outputs["counted"]
        sums = {name: _added(state[name], count, forward.outputs[name], counted) for name in "xd"}
        return {"count": count + counted.sum(dtype=count.dtype), **sums}

    def end_task(self, task: TaskEnd) -> tuple[Model, Any]:
        if not int(task.state["count"]):
            return task.model, task.state
        solved = self.solve(jax.tree.map(lambda x: np.asarray(x, np.float64), task.state))
        old = task.model.params[WHITENING]
        new = {name: value.astype(old[name].dtype) for name, value in solved.items()}
        return task.model.replace(params={**task.model.params, WHITENING: new}), task.state

    def weakened(self, fraction: float) -> Self:
        return dataclasses.replace(self, strength=fraction * self.strength)

    def solve(self, sums: dict[str, Any]) -> dict[str, np.ndarray]:
        """The map, as features = x · kernel + bias."""
        n, mean = sums["count"], sums["x"]["mean"]
        std = np.sqrt(sums["x"]["squares"] / n) + self.std_floor
        noise = sums["d"]["squares"] / n / np.outer(std, std)
        noise /= np.diag(noise).mean() or 1
        ridge = self.ridge + self.few_images_ridge * len(mean) / n
        s = self.strength * n / (n + self.half_strength_images)
        values, axes = np.linalg.eigh(noise)
        kernel = (axes * (np.maximum(values, 0) + ridge) ** (-s / 2)) @ axes.T / std[:, None] ** s
        return {"kernel": kernel, "bias": -s * mean @ kernel}


def _added(sums: dict[str, Array], count: Array, rows: Array, counted: Array) -> dict[str, Array]:
    """Chan, Golub and LeVeque's merge. Sums that are not centred would lose digits in float32."""
    new, own_mean = counted.sum(), rows.mean(axis=0, where=counted[:, None])
    shift, fraction = own_mean - sums["mean"], new / (count + new)
    rows = jnp.vstack([(rows - own_mean) * counted[:, None], shift * jnp.sqrt(count * fraction)])
    squares = jnp.einsum("ni,nj->ij", rows, rows, precision="highest")
    squares = squares if sums["squares"].ndim == 2 else jnp.sum(rows**2, axis=0)
    return {"mean": sums["mean"] + fraction * shift, "squares": sums["squares"] + squares}
