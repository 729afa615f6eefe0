"""PCA whitening: what can be done with the images' features alone, as a baseline."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cssl_jax.features.encoder import LinearMap
from cssl_jax.features.transform import State, Transform, add_moments
from cssl_jax.fields import Positive


@dataclasses.dataclass(frozen=True)
class PCA(Transform):
    """features = (x - s · mean) U (λ + ridge · mean of λ)^(-s/2), with s the strength.

    U has the principal axes of x and λ their variances, the largest first.
    """

    ridge: Positive = 0.03

    def init(self, widths: Sequence[int]) -> State:
        zeros = np.zeros(sum(widths))
        return {"count": np.array(0), "x.mean": zeros, "x.squares": np.diag(zeros)}

    def update(self, state: State, features: np.ndarray) -> State:
        [x] = features
        return {"count": state["count"] + len(x), **add_moments(state, "x", x)}

    def finalize(self, state: State) -> LinearMap:
        axes, variances, _ = np.linalg.svd(state["x.squares"] / state["count"], hermitian=True)
        floor = self.ridge * variances.mean() or 1  # A single image has no variance.
        kernel = axes * (variances + floor) ** (-self.strength / 2)
        return LinearMap(kernel, -self.strength * state["x.mean"] @ kernel)
