"""The graph of nearest neighbours, along which labels spread and in which images cluster."""

import numpy as np
import scipy

from cssl_jax.data.shuffling import Purpose, generator
from cssl_jax.features.neighbours import nearest_others

MAX_IMAGES = 10_000  # The work grows with their square, so of more there is a sample.
AXES = 128
_NEIGHBOURS = 10
_ROUNDING = 1e-4


def are_copies(z: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each pair of unit-length rows differs only by rounding."""
    return np.linalg.norm(z - others, axis=1) < _ROUNDING


def distinct(z: np.ndarray) -> np.ndarray:
    """The places of the rows without their copies, in an order that depends only on the rows."""
    order = np.argsort(z @ generator(Purpose.SAMPLE).normal(size=z.shape[1]), kind="stable")
    return np.delete(order, 1 + np.flatnonzero(are_copies(z[order[1:]], z[order[:-1]])))


def principal_axes(z: np.ndarray, count: int) -> np.ndarray:
    """[feature, axis]. The rows are not centred, so that these keep their cosines best."""
    rows = z.astype(np.float64)
    if len(z) < z.shape[1]:
        return np.linalg.svd(rows, full_matrices=False).Vh[:count].T
    return np.linalg.eigh(rows.T @ rows).eigenvectors[:, ::-1][:, :count]


def adjacency(rows: np.ndarray) -> scipy.sparse.csr_array:
    """S = G^(-1/2) A G^(-1/2), where G has the degrees of A (Iscen et al., 2019).

    A joins each row to its 10 nearest with the weight max(cosine, 0)³, plus its transpose.
    """
    cosines, index = nearest_others(rows.astype(np.float32), _NEIGHBOURS)
    weights, starts = cosines.clip(0).astype(float) ** 3, index.shape[1] * np.arange(len(rows) + 1)
    links = scipy.sparse.csr_array((weights.ravel(), index.ravel(), starts), (len(rows),) * 2)
    links += links.T
    scale = scipy.sparse.diags_array(np.maximum(links.sum(axis=1), 1e-12) ** -0.5)
    return scale @ links @ scale
