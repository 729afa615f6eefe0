"""Gradient accumulation inside the loss: a network takes a batch's images a few at a time.

Only its outputs are kept. The backward pass runs each micro-batch again, and sums the weights'
gradients, so a loss that couples images still sees them all (Gao et al., 2021).
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def run(network: Callable[[Array], tuple[Any, Any]], images: int, count: int) -> tuple[Any, Any]:
    """Calls `network(indices)` on `count` micro-batches, of at least two images for batch norm.

    It returns outputs [view, image, ...], which are joined, and statistics, which are averaged.
    """
    count = max(1, min(count, images // 2))
    # With a stride, so that each has its share of any images that a strategy has appended.
    parts = [np.arange(first, images, count) for first in range(count)]
    alike = [np.stack(list(group)) for _, group in itertools.groupby(parts, len)]
    outputs, statistics = zip(
        *(jax.lax.map(jax.checkpoint(network), group) for group in alike), strict=True
    )
    places = np.argsort(np.concatenate(parts))

    def joined(*groups: Array) -> Array:
        rows = [jax.lax.collapse(group.swapaxes(0, 1), 1, 3) for group in groups]
        return jnp.concatenate(rows, axis=1)[:, places]

    def mean(*groups: Array) -> Array:
        return (each := jnp.concatenate(groups))[0] + (each - each[0]).mean(0)  # Exact if alike.

    return jax.tree.map(joined, *outputs), jax.tree.map(mean, *statistics)
