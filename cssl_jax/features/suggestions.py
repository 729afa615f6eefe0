"""Which images are most worth labelling."""

import numpy as np
import scipy

from cssl_jax.features import graph
from cssl_jax.features.neighbours import l2_normalize

_SMOOTHINGS = 2


def choose(images: np.ndarray, examples: np.ndarray, count: int) -> np.ndarray:
    """The places of up to `count` images, none of which is a copy of another or of an example.

    The features are smoothed twice over their graph, and cut by Ward's (1963) method into as many
    clusters as there will be labels. Each of the largest clusters without an example gives the
    image nearest to its mean. Ward lowers the sum of squares that k-means does, with no seed.
    """
    z = l2_normalize(np.vstack([examples, images]))
    places = graph.distinct(z)
    z, is_example = z[places], places < len(examples)
    if len(examples):  # Of an example and its copy, either may have been kept.
        known = l2_normalize(examples)
        is_example = graph.are_copies(z, known[(z @ known.T).argmax(axis=1)])
    if np.count_nonzero(~is_example) <= count:
        return places[~is_example] - len(examples)

    z = l2_normalize(z @ graph.principal_axes(z, graph.AXES))
    links = graph.adjacency(z)
    for _ in range(_SMOOTHINGS):
        z = l2_normalize(links @ z)
    tree = scipy.cluster.hierarchy.ward(z)
    clusters = scipy.cluster.hierarchy.DisjointSet(range(2 * len(z)))
    for i, pair in enumerate(tree[: len(z) - is_example.sum() - count, :2].astype(int).tolist()):
        for each in pair:  # A cut at a height would give too few clusters where heights tie.
            clusters.merge(len(z) + i, each)
    roots = np.array([clusters[i] for i in range(len(z))])
    members = [np.flatnonzero(roots == root) for root in np.setdiff1d(roots, roots[is_example])]
    largest = sorted(members, key=len, reverse=True)[:count]
    return places[[own[(z[own] @ z[own].mean(axis=0)).argmax()] for own in largest]] - len(examples)
