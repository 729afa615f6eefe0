"""The k-nearest-neighbour classifier of Wu et al. (2018), in bounded memory."""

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
    """Each test image's top predictions: its nearest by cosine vote with exp(similarity / τ)."""
    classes, labels = np.unique(labels, return_inverse=True)
    predictions = []
    for start in range(0, len(test), _TEST_BLOCK):
        block = test[start : start + _TEST_BLOCK]
        similarity, index = _nearest(stored, block, min(neighbors, len(stored)))
        weights = np.exp((similarity - similarity[:, :1]).astype(np.float64) / temperature)
        votes = np.zeros((len(block), len(classes)))
        np.add.at(votes, (np.arange(len(block))[:, None], labels[index]), weights)
        predictions.append(top_k(np.where(votes > 0, votes, -np.inf), classes))
    return np.concatenate(predictions)


def _nearest(stored: np.ndarray, test: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    best = np.full((len(test), k), -np.inf, np.float32), np.zeros((len(test), k), np.int32)
    for start in range(0, len(stored), _STORED_BLOCK):
        # Waiting for each block keeps copies of the later ones from piling up.
        best = jax.device_get(_merge(*best, test, stored[start : start + _STORED_BLOCK], start))
    return best


@jax.jit
def _merge(best: Array, index: Array, test: Array, block: Array, start: int) -> tuple[Array, Array]:
    k = best.shape[1]
    similarity = jnp.dot(l2_normalize(test), l2_normalize(block).T, precision="highest")
    new, new_index = jax.lax.top_k(similarity, min(k, len(block)))
    best, chosen = jax.lax.top_k(jnp.hstack([best, new]), k)
    return best, jnp.take_along_axis(jnp.hstack([index, start + new_index]), chosen, axis=1)
