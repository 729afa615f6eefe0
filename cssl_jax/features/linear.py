"""The default linear probe: logistic regression on standardised features, solved by L-BFGS.

It minimises Σ cross-entropy + λ/2 ‖W‖², so λ is scikit-learn's 1 / C. λ is chosen on a fifth of
the *training* images, and the classifier is then fitted to all of them.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy
from jax import Array

from cssl_jax.data.shuffling import Purpose, generator, held_out
from cssl_jax.features.neighbours import top_k

STRENGTHS = tuple(10 ** np.arange(4, -3.1, -0.5))
_BLOCK = 8192  # Images whose logits are held at a time.


def classify(
    train: np.ndarray,
    labels: np.ndarray,
    test: np.ndarray,
    is_whitened: bool = False,
    units: np.ndarray | None = None,
) -> np.ndarray:
    """Each test image's top predictions."""
    units = np.arange(len(labels)) if units is None else units
    blocks, classes = logits(train, labels, units, test, is_whitened), np.unique(labels)
    return np.concatenate([top_k(each, classes) for each in blocks])


def logits(
    train: np.ndarray, labels: np.ndarray, units: np.ndarray, test: np.ndarray, is_whitened: bool
) -> Iterator[np.ndarray]:
    """Blocks of [test image, class].

    Whitened features share one scale. Their map gives a channel that was silent a trace of the
    others, and a scale of its own would let it swamp the logits of any image in which it fires.
    """
    classes, labels = np.unique(labels, return_inverse=True)
    basis = _Basis.of(train, is_whitened)
    problem = _Problem(basis, train, labels, len(classes))
    held = held_out(labels, units, 0.2, generator(Purpose.PROBE))
    strength, weights = _choose_strength(problem, held) if held.any() else (1.0, problem.zeros())
    weights = problem.fit(np.ones(len(labels), bool), strength, weights)
    return (basis(x) @ weights for x in _blocks(test))


def _choose_strength(problem: "_Problem", held: np.ndarray) -> tuple[float, np.ndarray]:
    """From strong to weak, each fit starting at the last, until the held-out loss turns up."""
    weights = problem.zeros()
    best_loss, best, held_weights = np.inf, (1.0, weights), problem.image_weights(held)
    for strength in STRENGTHS:
        weights = problem.fit(~held, strength, weights)
        loss, _ = problem.loss(weights, held_weights)
        if loss > 1.02 * best_loss:
            break
        if loss < best_loss:
            best_loss, best = loss, (strength, weights)
    return best


@dataclasses.dataclass(frozen=True)
class _Basis:
    """Standardises features, turns them onto their principal axes, and appends a 1 for the bias.

    Turning changes neither the logits nor the penalty, but lets `fit` rescale each axis.
    """

    mean: np.ndarray
    matrix: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, one_scale: bool = False) -> "_Basis":
        mean = features.mean(axis=0, dtype=np.float64)
        covariance = sum((x - mean).T @ (x - mean) for x in _blocks(features)) / len(features)
        std = np.sqrt(np.diag(covariance).mean() if one_scale else np.diag(covariance))
        # A feature that varies only by rounding carries nothing.
        scale = np.divide(1, std, np.zeros_like(mean), where=std > 1e-6 * abs(mean))
        variances, axes = np.linalg.eigh(covariance * scale * scale[:, None])
        return cls(mean, scale[:, None] * axes, np.append(np.maximum(variances, 0), 1))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        turned = ((features - self.mean) @ self.matrix).astype(np.float32)
        return np.pad(turned, ((0, 0), (0, 1)), constant_values=1)


class _Problem:
    def __init__(self, basis: _Basis, features: np.ndarray, labels: np.ndarray, classes: int):
        self._variances, self._classes = basis.variances[:, None], classes
        self._features = [jnp.asarray(basis(x)) for x in _blocks(features)]
        self._labels = [jnp.asarray(y) for y in _blocks(labels)]

    def zeros(self) -> np.ndarray:
        return np.zeros((len(self._variances), self._classes))

    def image_weights(self, used: np.ndarray) -> list[Array]:
        """Each image's weight in a mean over those `used`. Masking keeps one compiled shape."""
        return [jnp.asarray(x) for x in _blocks((used / used.sum()).astype(np.float32))]

    def loss(self, weights: np.ndarray, per_image: list[Array]) -> tuple[float, np.ndarray]:
        """The mean cross-entropy and its gradient."""
        total, gradient = 0.0, np.zeros_like(weights)
        for block in zip(self._features, self._labels, per_image, strict=True):
            value, slope = jax.device_get(_cross_entropy(weights.astype(np.float32), *block))
            total, gradient = total + float(value), gradient + slope
        return total, gradient

    def fit(self, used: np.ndarray, strength: float, start: np.ndarray) -> np.ndarray:
        per_image = self.image_weights(used)
        decay = np.full_like(self._variances, strength / used.sum())
        decay[-1] = 0  # The bias is free.
        # Roughly the curvature along each axis. Dividing it out saves most of the iterations.
        scale = (self._variances / (2 * self._classes) + decay) ** -0.5

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = scale * flat.reshape(start.shape)
            loss, gradient = self.loss(weights, per_image)
            penalty = np.sum(decay * weights**2) / 2
            return loss + penalty, (scale * (gradient + decay * weights)).ravel()

        options = {"maxiter": 300, "ftol": 1e-6}
        solution = scipy.optimize.minimize(
            objective, (start / scale).ravel(), jac=True, method="L-BFGS-B", options=options
        )
        return scale * solution.x.reshape(start.shape)


@jax.jit
@jax.value_and_grad
def _cross_entropy(weights: Array, features: Array, labels: Array, per_image: Array) -> Array:
    logits = jnp.dot(features, weights, precision="highest")
    return jnp.sum(per_image * optax.softmax_cross_entropy_with_integer_labels(logits, labels))


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    return (array[start : start + _BLOCK] for start in range(0, len(array), _BLOCK))
