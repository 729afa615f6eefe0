"""Whitening by pairs, which is ours. docs/methods.md gives the reason for each step."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from cssl_jax.features.encoder import LinearMap
from cssl_jax.features.neighbours import nearest_others
from cssl_jax.features.transform import State, Transform, add_moments
from cssl_jax.fields import CONSTANT, Positive

_NEIGHBOURS, _HALF_TRUSTED_PART = 3, 700
_EARLIER_WEIGHT, _HALF_WEIGHT_IMAGES = 0.7, 700
_WEAK, _STRONG, _HALF_SEEN_IMAGES = 1.0, 4.0, 300
_LEAST_VARIANCE = 0.35  # Of a channel, as a part of its block's mean.
_FLOOR = 0.01  # Of any factor that shrinks a direction, so that the map can be inverted.


@dataclasses.dataclass(frozen=True)
class ViewWhitening(Transform):
    """Shrinks the directions in which an image and a view of it differ, and keeps the others.

    With x the D features of each of n images, v those of one view, and d = x - v:

        std = the standard deviation of x, plus `std_floor`
        N = the covariance of d / std, over the mean of its diagonal
        ρ = ridge + few_images_ridge · D / n,   s = strength · n / (n + half_strength_images)
        features = ((x - s · mean of x) / std^s) (N + ρ I)^(-s/2)

    Retrieval whitens by matching pairs in this way (Mikolajczyk and Matas, 2007). Here the pairs
    are views. The state is n, and the means and centred sums of squares of x and d.
    """

    ridge: Positive = 0.03  # The whitening's regularisation.
    few_images_ridge: Annotated[float, CONSTANT] = 0.1
    half_strength_images: Annotated[float, CONSTANT] = 50.0
    std_floor: Annotated[float, CONSTANT] = 1e-3

    is_augmented = True

    def init(self, widths: Sequence[int]) -> State:
        zeros = np.zeros(sum(widths))
        of_d = {"d.mean": zeros, "d.squares": np.diag(zeros)}
        return {"count": np.array(0), "x.mean": zeros, "x.squares": zeros, **of_d}

    def update(self, state: State, features: np.ndarray) -> State:
        x, v = features
        moments = add_moments(state, "x", x) | add_moments(state, "d", x - v)
        return state | moments | {"count": state["count"] + len(x)}

    def finalize(self, state: State) -> LinearMap:
        s, std = self._power(state), np.sqrt(state["x.squares"] / state["count"]) + self.std_floor
        axes, factors = self._whitening(state, _relative(state["d.squares"], std))
        kernel = (axes * factors) @ axes.T / std[:, None] ** s
        return LinearMap(kernel, -s * state["x.mean"] @ kernel)

    def _power(self, state: State) -> float:
        return float(self.strength * state["count"] / (state["count"] + self.half_strength_images))

    def _whitening(self, state: State, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvectors and eigenvalues of (N + ρ I)^(-s/2)."""
        ridge = self.ridge + self.few_images_ridge * len(noise) / state["count"]
        values, axes = np.linalg.eigh(noise)
        return axes, (np.maximum(values, 0) + ridge) ** (-self._power(state) / 2)


@dataclasses.dataclass(frozen=True)
class Whitening(ViewWhitening):
    """As `ViewWhitening`, on several blocks, with neighbours as further pairs, and in order.

    In a part of m images, e is the difference from each to its 3 nearest under the part's own map
    from views. Those pairs have the weight t = m² / (m² + 700²). With t̄ its mean over all images:

        std² is at least 0.35 of its mean over the block
        N = (1 - t̄/2) · that of d + t̄/2 · that of e
        W is 1 for the last block, and strength · 0.7 n / (n + 700) for the earlier ones
        y = ((x - s · mean of x) / std^s) W (W N W + ρ I)^(-s/2)

    The features are y on its principal axes. One of variance λ is scaled by the root of
    f + (1 - f) · λ / (λ + 1) / (1 + λ / 4), where f = 1 - strength · (1 - (300 / (n + 300))²).
    """

    joins_blocks = True

    def on_last_block(self) -> Transform:
        return ViewWhitening(**vars(self))

    def init(self, widths: Sequence[int]) -> State:
        zeros = np.diag(np.zeros(sum(widths)))
        of_e = {"e.weight": np.array(0.0), "e.squares": zeros}
        return super().init(widths) | {"widths": np.array(widths), "x.squares": zeros, **of_e}

    def update(self, state: State, features: np.ndarray) -> State:
        x, state = features[0], super().update(state, features)
        # Among few images the nearest are often of another class, and would whiten that away.
        trust = len(x) ** 2 / (len(x) ** 2 + _HALF_TRUSTED_PART**2)
        if trust < _FLOOR:
            return state
        alone = super().update(self.init(state["widths"].tolist()), features)
        whitened = Whitening(**vars(self) | {"strength": 1.0})._unordered(alone)(x)
        nearest = nearest_others(whitened, _NEIGHBOURS)[1]
        squares = state["e.squares"] + sum(trust * _squares(x - x[each]) for each in nearest.T)
        return state | {"e.weight": state["e.weight"] + trust * len(x), "e.squares": squares}

    def finalize(self, state: State) -> LinearMap:
        n, (kernel, bias) = state["count"], self._unordered(state)
        # One imagined image orders the axes along which too few have varied.
        covariance = (state["x.squares"] + np.diag(self._std(state) ** 2)) / (n + 1)
        variances, axes = np.linalg.eigh(kernel.T @ covariance @ kernel)
        variances, axes = np.maximum(variances[::-1], 0), axes[:, ::-1]
        kept = 1 - self.strength * (1 - (_HALF_SEEN_IMAGES / (n + _HALF_SEEN_IMAGES)) ** 2)
        gains = variances / (variances + _WEAK) / (1 + variances / _STRONG)
        axes = axes * np.sqrt(kept + (1 - kept) * gains).clip(_FLOOR)
        kernel, bias = kernel @ axes, bias @ axes
        # An eigenvector's sign is arbitrary, and rounding could flip it.
        signs = np.sign(kernel[abs(kernel).argmax(axis=0), np.arange(len(bias))])
        return LinearMap(kernel * signs, bias * signs)

    def _std(self, state: State) -> np.ndarray:
        """A channel that is nearly silent here would swamp the features of other images."""
        variances = np.diag(state["x.squares"]) / state["count"]
        floor = _LEAST_VARIANCE * _block_means(variances, state["widths"])
        return np.sqrt(np.maximum(variances, floor)) + self.std_floor

    def _unordered(self, state: State) -> LinearMap:
        """To y, but for a rotation."""
        n, widths, s, std = state["count"], state["widths"], self._power(state), self._std(state)
        share = state["e.weight"] / n / 2
        of_d, of_e = (_relative(state[name], std) for name in ("d.squares", "e.squares"))
        earlier = max(self.strength * _EARLIER_WEIGHT * n / (n + _HALF_WEIGHT_IMAGES), _FLOOR)
        weights = np.where(np.arange(len(std)) < widths[:-1].sum(), earlier, 1)
        noise = ((1 - share) * of_d + share * of_e) * np.outer(weights, weights)
        axes, factors = self._whitening(state, noise)
        # Blocks have scales of their own, which std^s removes only in part.
        scales = _block_means(std, widths)
        kernel = (weights * (scales[-1] / scales) ** (1 - s) / std**s)[:, None] * axes * factors
        return LinearMap(kernel, -s * state["x.mean"] @ kernel)


def _block_means(values: np.ndarray, widths: np.ndarray) -> np.ndarray:
    return np.repeat([part.mean() for part in np.split(values, widths[:-1].cumsum())], widths)


def _squares(rows: np.ndarray) -> np.ndarray:
    return rows.T @ rows


def _relative(squares: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Those of the standardised rows, over the mean of their diagonal."""
    squares = squares / np.outer(std, std)
    return squares / (np.diag(squares).mean() or 1)
