"""A transform's state in a file. Its matrices are sums of squares, and are most of its size.

A whole file has each one's upper triangle. A small task changes them by a low rank, so its file
has only a root R of what it added, RᵀR, and needs the files before it, back to a whole one.
"""

from collections.abc import Sequence

import numpy as np
import scipy

from cssl_jax.features.transform import State
from cssl_jax.system import formats
from cssl_jax.system.formats import ROOT, TRIANGLE

_LONGEST_CHAIN = 16  # Files. So reading a state costs the same, however many tasks there were.


def pack(state: State, before: Sequence[State]) -> State:
    """The tensors to store. `before` are the stored ones that give the previous task's state."""
    matrices = {name: array for name, array in state.items() if array.ndim == 2}
    packed = {name + TRIANGLE: x[np.triu_indices(len(x))] for name, x in matrices.items()}
    if 0 < len(before) < _LONGEST_CHAIN:
        earlier = unpack(before)
        roots = {name + ROOT: _root(x, earlier[name]) for name, x in matrices.items()}
        packed = min(packed, roots, key=lambda each: sum(x.size for x in each.values()))
    packed |= {name: np.asarray(array) for name, array in state.items() if name not in matrices}
    return packed | {formats.CHECKSUM: np.array(formats.checksum(packed))}


def is_whole(stored: State) -> bool:
    return not any(name.endswith(ROOT) for name in stored)


def unpack(chain: Sequence[State]) -> State:
    """The state, from a whole file and those after it."""
    state = State()
    for name, array in (item for stored in chain for item in stored.items()):
        if name.endswith(TRIANGLE):
            upper = np.zeros([int(np.sqrt(2 * len(array)))] * 2)
            upper[np.triu_indices(len(upper))] = array
            name, array = name.removesuffix(TRIANGLE), upper + np.triu(upper, 1).T
        elif name.endswith(ROOT):
            name = name.removesuffix(ROOT)
            array = state[name] + array.T @ array
        state[name] = array
    return state


def _root(now: np.ndarray, before: np.ndarray) -> np.ndarray:
    """By Cholesky's method with pivoting, down to the rounding error of the sums themselves."""
    factor, order, rank, _ = scipy.linalg.lapack.dpstrf(now - before, 1e-14 * now.max())
    return np.ascontiguousarray(np.triu(factor[:rank])[:, np.argsort(order)])
