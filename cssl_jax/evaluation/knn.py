"""The k-nearest-neighbour classifier of Wu et al. (2018), in bounded memory."""

from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.evaluation.metrics import top_k
from cssl_jax.ops.losses import l2_normalize

# Similarities are held for this many test × stored images at a time: 32 MB.
_TEST_BLOCK, _STORED_BLOCK = 1024, 8192


def classify(
    stored: np.ndarray, labels: np.ndarray, test: np.ndarray, neighbors: int, temperature: float
) -> np.ndarray:
    """Each test image's top predictions."""
    blocks, classes = votes(stored, labels, test, neighbors, temperature), np.unique(labels)
    return np.concatenate([top_k(np.where(each > 0, each, -np.inf), classes) for each in blocks])


def votes(
    stored: np.ndarray, labels: np.ndarray, test: np.ndarray, neighbors: int, temperature: float
) -> Iterator[np.ndarray]:
    """Blocks of [test image, class]: its nearest by cosine vote with exp(similarity / τ)."""
    classes, labels = np.unique(labels, return_inverse=True)
    blocks = [stored[at : at + _STORED_BLOCK] for at in range(0, len(stored), _STORED_BLOCK)]
    for start in range(0, len(test), _TEST_BLOCK):
        block = test[start : start + _TEST_BLOCK]
        similarity, index = nearest(blocks, block, min(neighbors, len(stored)))
        weights = np.exp((similarity - similarity[:, :1]).astype(np.float64) / temperature)
        sums = np.zeros((len(block), len(classes)))
        np.add.at(sums, (np.arange(len(block))[:, None], labels[index]), weights)
        yield sums


def nearest(
    blocks: Iterable[np.ndarray], test: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and places of each test row's k nearest, from one pass over the stored ones."""
    best, index = np.full((len(test), k), -np.inf, np.float32), np.zeros((len(test), k), np.int32)
    start = 0
    for block in blocks:
        for some in (slice(at, at + _TEST_BLOCK) for at in range(0, len(test), _TEST_BLOCK)):
            # Waiting for each keeps copies of the later blocks from piling up.
            best[some], index[some] = _merge(best[some], index[some], test[some], block, start)
        start += len(block)
    return best, index


@jax.jit
def _merge(best: Array, index: Array, test: Array, block: Array, start: int) -> tuple[Array, Array]:
    k = best.shape[1]
    similarity = jnp.dot(l2_normalize(test), l2_normalize(block).T, precision="highest")
    new, new_index = jax.lax.top_k(similarity, min(k, len(block)))
    best, chosen = jax.lax.top_k(jnp.hstack([best, new]), k)
    return best, jnp.take_along_axis(jnp.hstack([index, start + new_index]), chosen, axis=1)
