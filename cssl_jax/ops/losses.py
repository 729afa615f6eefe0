"""Losses as plain functions of arrays shaped [view, image, dim], with no collectives inside.

Each is a mean over views and images. A loss that couples images expects the global batch.
"""

import functools
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array

QUEUE_CHUNK = 2048  # Its logits stay in a CPU's cache.
ACCELERATOR_CHUNK = 16384  # There each turn of a loop costs several kernels' launches.
# By default a TPU multiplies in bfloat16, and a GPU in TF32, which a low temperature magnifies.
_einsum = functools.partial(jnp.einsum, precision="highest")
_dot = functools.partial(jnp.dot, precision="highest")


def swap(x: Array) -> Array:
    """Views (a, b) as (b, a)."""
    return x[::-1]


def l2_normalize(x: Array) -> Array:
    """x at unit length. The floor keeps the value and the gradient finite at zero."""
    return x * jax.lax.rsqrt(jnp.maximum(jnp.sum(x * x, axis=-1, keepdims=True), 1e-24))


def cosine(x: Array, y: Array) -> Array:
    chex.assert_equal_shape([x, y])
    return jnp.mean(jnp.sum(l2_normalize(x) * l2_normalize(y), axis=-1))


def mse(x: Array, y: Array) -> Array:
    chex.assert_equal_shape([x, y])
    return jnp.mean((x - y) ** 2)


def queue_nce(
    anchors: Array, positives: Array, queues: Sequence[Array], temperature: float
) -> Array:
    """-log(e^(q·pos/τ) / (e^(q·pos/τ) + Σ e^(q·neg/τ))), each view against its part of `queues`."""
    anchors = anchors / temperature
    positive = jnp.sum(anchors * positives, axis=-1)
    total = positive
    for queue in queues:
        total = jnp.logaddexp(total, _log_sum_exp(anchors, jax.lax.stop_gradient(queue)))
    return jnp.mean(total - positive)


def _log_sum_exp(anchors: Array, queue: Array) -> Array:
    """log Σ e^(q·neg), a chunk of the queue at a time, so that all the logits are never held.

    Its gradient is the softmax's mean of the negatives, which is summed in the same pass.
    """
    size = QUEUE_CHUNK if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK
    chunks, rest = divmod(queue.shape[1], size)
    if chunks < 2:
        return jax.nn.logsumexp(_einsum("vnd,vkd->vnk", anchors, queue), axis=-1)
    q = jax.lax.stop_gradient(anchors)

    def add(sums: tuple[Array, Array, Array], negatives: Array) -> tuple[Array, Array, Array]:
        shift, total, weighted = sums
        logits = _einsum("vnd,vkd->vnk", q, negatives)
        highest = jnp.maximum(shift, logits.max(axis=-1, keepdims=True))
        weights, old = jnp.exp(logits - highest), jnp.exp(shift - highest)
        total = old * total + weights.sum(axis=-1, keepdims=True)
        return highest, total, old * weighted + _einsum("vnk,vkd->vnd", weights, negatives)

    def add_chunk(i: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        return add(sums, jax.lax.dynamic_slice_in_dim(queue, i * size, size, axis=1))

    zeros = jnp.zeros_like(q, jnp.result_type(q, queue))
    sums = jax.lax.fori_loop(
        0, chunks, add_chunk, (zeros[..., :1] - jnp.inf, zeros[..., :1], zeros)
    )
    shift, total, weighted = add(sums, queue[:, -rest:]) if rest else sums
    return (shift + jnp.log(total))[..., 0] + jnp.sum((anchors - q) * weighted / total, axis=-1)


def batch_nce(
    anchors: Array, positives: Array, batches: Sequence[Array], temperature: float
) -> Array:
    """-log(e^(q_i·pos_i/τ) / Σ_batches Σ_{j≠i} e^(q_i·x_j/τ)), over the 2N rows of both views."""
    anchors = _rows(anchors) / temperature
    others = ~jnp.eye(len(anchors), dtype=bool)
    logits = jnp.stack([_dot(anchors, _rows(batch).T) for batch in batches])
    total = jax.nn.logsumexp(logits, axis=(0, 2), where=others)
    return jnp.mean(total - jnp.sum(anchors * _rows(positives), axis=-1))


def masked_nce(
    anchors: Array, positives: Array, negatives: Array, temperature: float, where: Any = True
) -> Array:
    """As `queue_nce`, against the rows of both views of `negatives`, which take gradients too."""
    anchors = _rows(anchors) / temperature
    positive = jnp.sum(anchors * _rows(positives), axis=-1)
    total = jax.nn.logsumexp(_dot(anchors, _rows(negatives).T), axis=1, where=jnp.asarray(where))
    return jnp.mean(jnp.logaddexp(positive, total) - positive)


def same_label_mean(z: Array, labels: Array) -> Array:
    """For each of the 2N rows, the mean of the other rows that have its label."""
    labels = jnp.tile(labels, len(z))
    same = ((labels[:, None] == labels) & ~jnp.eye(len(labels), dtype=bool)).astype(z.dtype)
    return (_dot(same, _rows(z)) / same.sum(axis=1, keepdims=True)).reshape(z.shape)


def matching_nce(x: Array, y: Array, temperature: float) -> Array:
    """Cross-entropy towards the diagonal of u(x) u(y)ᵀ / τ: the mean over rows and over columns."""
    logits = _dot(_rows(l2_normalize(x)), _rows(l2_normalize(y)).T) / temperature
    total = (jax.nn.logsumexp(logits, axis=0) + jax.nn.logsumexp(logits, axis=1)) / 2
    return jnp.mean(total - jnp.diagonal(logits))


def correlation_errors(x: Array, y: Array) -> tuple[Array, Array]:
    """Σ (C_ii - 1)² and Σ_{i≠j} C_ij², for C the cross-correlation of x and y over the images."""
    x, y = _standardised(x), _standardised(y)
    matrix = _einsum("...ni,...nj->...ij", x, y) / x.shape[-2]
    diagonal = jnp.diagonal(matrix, axis1=-2, axis2=-1)
    return jnp.mean(jnp.sum((diagonal - 1) ** 2, axis=-1)), jnp.mean(_off_diagonal_squares(matrix))


def variance_covariance(z: Array) -> tuple[Array, Array]:
    """mean relu(1 - sqrt(var + 1e-4)) and Σ_{i≠j} cov_ij² / D, unbiased, *summed* over views."""
    _, images, dim = z.shape
    z = z - z.mean(axis=1, keepdims=True)
    covariance = _einsum("vni,vnj->vij", z, z) / (images - 1)
    std = jnp.sqrt(jnp.sum(z * z, axis=1) / (images - 1) + 1e-4)
    return jax.nn.relu(1 - std).sum() / dim, _off_diagonal_squares(covariance).sum() / dim


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _standardised(x: Array) -> Array:
    return (x - x.mean(axis=-2, keepdims=True)) / jnp.sqrt(x.var(axis=-2, keepdims=True) + 1e-5)


def _off_diagonal_squares(matrix: Array) -> Array:
    return jnp.sum(matrix**2, axis=(-2, -1), where=~jnp.eye(matrix.shape[-1], dtype=bool))
