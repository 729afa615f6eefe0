"""Whether one encoder is worse than another on the same images: what the guard decides by."""

import dataclasses
import math
from typing import Annotated, Literal

import numpy as np

from cssl_jax.evaluation.features import unit
from cssl_jax.fields import NonNegative, Range
from cssl_jax.system import paths

VISIBLE_FALL = 3  # Points. A set should be large enough to show such a fall.
NEIGHBOURS, _VOTERS, _TEMPERATURE = 10, 20, 0.07
_Z = 1.2816  # One-sided, 90%.
# Chance explains one lost image, and not two. Two must be no more than the visible fall.
FEWEST_IMAGES = math.ceil(200 / VISIBLE_FALL)
_BLOCK = 1024


@dataclasses.dataclass(frozen=True)
class GuardSettings:
    mode: Literal["auto", "on", "off"] = "auto"  # `auto` is on where there is a `path`.
    path: tuple[str, ...] = ()
    tolerance: NonNegative = 1.0  # In points.
    images: Annotated[int, Range(lambda v: 400 <= v <= 20_000, "between 400 and 20,000")] = 2000

    def __post_init__(self) -> None:
        # A run goes on from any working directory.
        object.__setattr__(self, "path", tuple(str(paths.absolute(each)) for each in self.path))

    @property
    def is_on(self) -> bool:
        return self.mode == "on" or (self.mode == "auto" and bool(self.path))


def hits(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whether k-NN gives each image its own label, by a vote of the others."""
    classes, labels = np.unique(labels, return_inverse=True)
    similarity, index = _nearest_others(rows, _VOTERS)
    votes = np.zeros((len(rows), len(classes)))
    weights = np.exp((similarity - 1) / _TEMPERATURE)
    np.add.at(votes, (np.arange(len(rows))[:, None], labels[index]), weights)
    return votes.argmax(axis=1) == labels


def is_harmed(before: np.ndarray, after: np.ndarray, tolerance: float) -> bool:
    """Whether the hits fall by more than `tolerance` points, and than chance (McNemar's test)."""
    fall = int(before.sum() - after.sum())
    is_real = 100 * fall > tolerance * len(before) and fall > _by_chance(before, after)
    return is_real and len(before) >= FEWEST_IMAGES


def is_too_small(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether a fall of `VISIBLE_FALL` could have passed for chance."""
    return len(before) < FEWEST_IMAGES or 100 * _by_chance(before, after) > VISIBLE_FALL * len(
        after
    )


def drift(before: np.ndarray, after: np.ndarray) -> float:
    """The percentage of each image's nearest neighbours that are others now."""
    old, new = (_nearest_others(rows, NEIGHBOURS)[1] for rows in (before, after))
    return round(100 * float((old[:, :, None] != new[:, None]).all(axis=2).mean()), 1)


def _by_chance(before: np.ndarray, after: np.ndarray) -> float:
    return _Z * math.sqrt(np.count_nonzero(before != after))


def _nearest_others(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Cosines and indices [image, neighbour], in no order."""
    rows, count, found = unit(rows.astype(np.float64)), min(count, len(rows) - 1), []
    for start in range(0, len(rows), _BLOCK):
        similarity = rows[start : start + _BLOCK] @ rows.T
        np.fill_diagonal(similarity[:, start:], -np.inf)
        index = np.argpartition(-similarity, count - 1, axis=1)[:, :count].copy()
        found.append((np.take_along_axis(similarity, index, axis=1), index))
    return np.concatenate([each[0] for each in found]), np.concatenate([each[1] for each in found])
