"""What follows from the cosines between features: search, k-NN, five-shot, and their spread."""

from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from cssl_jax.data.shuffling import Purpose, generator
from cssl_jax.ops import losses

# Similarities are held for this many queries × stored images at a time: 32 MB.
_QUERY_BLOCK, _STORED_BLOCK = 1024, 8192
_FAR = -100  # In place of a cosine, so that a vote weighs nothing.
SHOTS, DRAWS = 5, 100


def nearest(
    blocks: Iterable[np.ndarray], queries: np.ndarray, k: int
) -> tuple[np.ndarray, np.ndarray]:
    """The cosines and places of each query's k nearest, from one pass over the stored rows."""
    shape, start = (len(queries), k), 0
    best, index = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int32)
    for block in blocks:
        for some in (slice(at, at + _QUERY_BLOCK) for at in range(0, len(queries), _QUERY_BLOCK)):
            # Waiting for each keeps copies of the later blocks from piling up.
            best[some], index[some] = _merge(best[some], index[some], queries[some], block, start)
        start += len(block)
    return best, index


@jax.jit
def _merge(best: Array, index: Array, rows: Array, block: Array, start: int) -> tuple[Array, Array]:
    k = best.shape[1]
    cosines = jnp.dot(losses.l2_normalize(rows), losses.l2_normalize(block).T, precision="highest")
    new, new_index = jax.lax.top_k(cosines, min(k, len(block)))
    best, chosen = jax.lax.top_k(jnp.hstack([best, new]), k)
    return best, jnp.take_along_axis(jnp.hstack([index, start + new_index]), chosen, axis=1)


def nearest_others(
    rows: np.ndarray, k: int, units: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """As `nearest`, for each of the rows among those of other units."""
    rows, units = l2_normalize(rows), np.arange(len(rows)) if units is None else units
    blocks = []
    for some in (slice(at, at + _QUERY_BLOCK) for at in range(0, len(rows), _QUERY_BLOCK)):
        cosines = np.where(units[some, None] == units, _FAR, rows[some] @ rows.T)
        blocks.append(jax.lax.top_k(cosines, min(k, len(rows) - 1)))
    cosines, index = map(np.concatenate, zip(*blocks, strict=True))
    return cosines, index


def vote(cosines: np.ndarray, labels: np.ndarray, classes: int, temperature: float) -> np.ndarray:
    """[image, class]: each neighbour votes for its label with exp(cosine / τ) (Wu et al., 2018)."""
    weights = np.exp((cosines - cosines[:, :1]).astype(np.float64) / temperature)
    sums = np.zeros((len(cosines), classes))
    np.add.at(sums, (np.arange(len(cosines))[:, None], labels), weights)
    return sums


def knn_votes(
    stored: np.ndarray, labels: np.ndarray, test: np.ndarray, k: int, temperature: float
) -> Iterator[np.ndarray]:
    """Blocks of [test image, class]."""
    classes, labels = np.unique(labels, return_inverse=True)
    for start in range(0, len(test), _QUERY_BLOCK):
        block = test[start : start + _QUERY_BLOCK]
        cosines, index = nearest(_in_blocks(stored), block, min(k, len(stored)))
        yield vote(cosines, labels[index], len(classes), temperature)


def knn(
    stored: np.ndarray, labels: np.ndarray, test: np.ndarray, k: int, temperature: float
) -> np.ndarray:
    """Each test image's top predictions."""
    blocks, classes = knn_votes(stored, labels, test, k, temperature), np.unique(labels)
    return np.concatenate([top_k(np.where(each > 0, each, -np.inf), classes) for each in blocks])


def five_shot(stored: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Top predictions [draw, image, rank], by the nearest mean of five examples of each class.

    Every encoder gets the same draws. A class with fewer than five examples gives all it has.
    """
    classes, rng = np.unique(labels), generator(Purpose.SHOTS)
    members, predictions = [np.flatnonzero(labels == label) for label in classes], []
    for _ in range(DRAWS):
        means = [l2_normalize(stored[rng.permutation(own)[:SHOTS]]).mean(axis=0) for own in members]
        predictions.append(top_k(test @ l2_normalize(np.stack(means)).T, classes))
    return np.stack(predictions)


def top_k(scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The labels of the five highest scores in each row. A score of -inf is no prediction, -1."""
    order = np.argsort(-scores, axis=1, kind="stable")[:, :5]
    labels = np.where(np.take_along_axis(scores, order, 1) > -np.inf, classes[order], -1)
    return np.pad(labels, ((0, 0), (0, 5 - labels.shape[1])), constant_values=-1)


def l2_normalize(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def spread(rows: np.ndarray) -> float:
    """The root of the normalised rows' total variance: 1 where they point every way, 0 if one."""
    return round(float(np.sqrt(l2_normalize(rows.astype(np.float64)).var(axis=0).sum())), 4)


def effective_rank(rows: np.ndarray) -> float:
    """exp of the entropy of the centred features' singular values (Roy and Vetterli, 2007)."""
    values = np.linalg.svd(rows - rows.mean(axis=0, dtype=np.float64), compute_uv=False)
    if not values.any():
        return 0.0
    return round(float(np.exp(scipy.special.entr(values / values.sum()).sum())), 2)


def _in_blocks(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_STORED_BLOCK, len(rows), _STORED_BLOCK))
