"""Whether a delivery is unlike the earlier ones, of which only the centres are kept."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from cssl_jax.features.neighbours import l2_normalize

FEWEST_IMAGES = 10
UNLIKE = 90  # Percent. Images like earlier ones give about 50, or less.


class Centre(NamedTuple):
    """The mean of so many features of unit length."""

    mean: np.ndarray
    images: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> Self:
        return cls(l2_normalize(rows).mean(axis=0), np.array(len(rows)))


def nearer_to_own(rows: np.ndarray, earlier: Sequence[Centre]) -> float:
    """The percentage of rows that are nearer to the others' centre than to any earlier one."""
    z, count = l2_normalize(rows), len(rows)
    own = _distances(z, (z.sum(axis=0) - z) / (count - 1), count - 1)
    nearest = np.min([_distances(z, *centre) for centre in earlier], axis=0)
    return round(100 * float(np.mean(own < nearest)), 1)


def _distances(z: np.ndarray, mean: np.ndarray, count: int | np.ndarray) -> np.ndarray:
    """Squared, less the variance of the mean, by which a small delivery would seem far away."""
    variance = (1 - np.sum(mean**2, axis=-1)) / max(int(count) - 1, 1)
    return np.sum((z - mean) ** 2, axis=-1) - variance
