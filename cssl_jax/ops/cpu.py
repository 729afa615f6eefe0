"""Convolutions and pooling that are faster on a CPU than XLA's own."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_PAYS_FROM = 1 << 19  # Numbers in or out. Below that, the gain does not repay the compilation.
_PAYS_FROM_WORK = 1 << 27  # Or multiplications, of which a wide layer has many for its size.
_CHUNK = 1 << 18  # Numbers in the patches that are held at a time: they stay in the cache.
_WINOGRAD_FROM = 64  # Channels. With fewer, its transforms cost more than it saves.
_WIDE = 256  # Channels. With fewer, oneDNN is as fast, except for the kernel's gradient.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # They round less than the usual 0, ±1, ±2.


def conv_general_dilated(x: Array, kernel: Array, strides: Any, padding: Any, **rest: Any) -> Array:
    """As in `jax.lax`, for `nn.Conv` with square kernels, strides and padding."""
    if jax.default_backend() != "cpu":
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **rest)
    (images, side, _, inputs), stride, edge = x.shape, strides[0], padding[0][0]
    if x.dtype == jnp.bfloat16 and side >= len(kernel):
        return by_patches(x, kernel, stride, edge)
    if _suits_products(x, kernel, stride):
        has_many_places = side > 2 and images * side**2 > inputs
        if has_many_places and _suits_winograd(kernel, stride, edge):
            return _on_small_maps(x, kernel)
        return by_products(x, kernel, stride, edge)
    outputs = math.prod(x.shape[:-1]) // stride**2 * kernel.shape[-1]
    numbers, work = max(x.size, outputs), outputs * math.prod(kernel.shape[:3])
    pays = numbers >= _PAYS_FROM or work >= _PAYS_FROM_WORK
    return (convolve if pays else _plain)(x, kernel, stride, edge)


def depthwise(x: Array, kernel: Array, *arguments: Any, **rest: Any) -> Array:
    """As in `jax.lax`, for `nn.Conv` with a group for each channel, stride 1 and `SAME` padding."""
    if jax.default_backend() != "cpu":
        return jax.lax.conv_general_dilated(x, kernel, *arguments, **rest)
    wide = jnp.promote_types(x.dtype, jnp.float32)
    return _by_shifts(x.astype(wide), kernel.astype(wide)).astype(x.dtype)


def _padded(x: Array, kernel: Array) -> Array:
    return jnp.pad(x, [(0, 0), *[(len(kernel) // 2,) * 2] * 2, (0, 0)])


@jax.custom_vjp
def _by_shifts(x: Array, kernel: Array) -> Array:
    """A sum of shifted maps, which fuses into one loop. XLA's grouped one is 15 times slower."""
    taps = _taps(jax.lax.optimization_barrier(_padded(x, kernel)), len(kernel), 1, (0, 0))
    terms = [tap * cell for tap, cell in zip(taps, jax.lax.collapse(kernel, 0, 2), strict=True)]
    return jax.lax.optimization_barrier(sum(terms[1:], terms[0]))


def _by_shifts_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    padded = _padded(x, kernel)

    def of_cell(cell: Array) -> Array:
        i, j = jnp.divmod(cell, len(kernel))
        return jnp.sum(jax.lax.dynamic_slice(padded, (0, i, j, 0), x.shape) * dy, (0, 1, 2))

    dkernel = jax.lax.map(of_cell, jnp.arange(len(kernel) ** 2))
    return _by_shifts(dy, kernel[::-1, ::-1]), dkernel.reshape(kernel.shape)


_by_shifts.defvjp(lambda *given: (_by_shifts(*given), given), _by_shifts_backward)


def _suits_products(x: Array, kernel: Array, stride: int) -> bool:
    """On a map smaller than the kernel, XLA's convolution is up to a hundred times slower."""
    images, side, _, inputs = x.shape
    if side < len(kernel):
        return inputs >= 16
    has_few_places = images * side**2 <= 3 * inputs  # Winograd's would mostly transform the kernel.
    is_small = side <= 4 or (side <= 8 and has_few_places)
    if len(kernel) == 1:
        return inputs >= 64
    return inputs >= _WIDE and (is_small or stride > 1)


def by_products(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """A matrix product for each cell of the kernel, over the places where it meets no padding."""

    def spans(side: int) -> Iterator[tuple[int, slice, tuple[int, int]]]:
        """Along one axis: each cell, the inputs that it meets, and the outputs that it misses."""
        outputs = (side + 2 * padding - len(kernel)) // stride + 1
        for cell in range(len(kernel)):
            places = np.arange(outputs) * stride + cell - padding
            if len(met := np.flatnonzero((places >= 0) & (places < side))):
                inputs = slice(places[met[0]], places[met[-1]] + 1, stride)
                yield cell, inputs, (met[0], outputs - 1 - met[-1])

    terms = []
    for (i, rows, above), (j, columns, beside) in itertools.product(*map(spans, x.shape[1:3])):
        part = x[:, rows, columns]
        y = (part.reshape(-1, x.shape[-1]) @ kernel[i, j]).reshape(*part.shape[:-1], -1)
        terms.append(jnp.pad(y, [(0, 0), above, beside, (0, 0)]))
    return sum(terms[1:], terms[0])


@jax.custom_jvp
def _on_small_maps(x: Array, kernel: Array) -> Array:
    """Winograd's algorithm pays there only where no gradient is taken."""
    return _winograd(x, kernel)


_on_small_maps.defjvp(lambda *given: jax.jvp(lambda x, k: by_products(x, k, 1, 1), *given))


def _by_patches(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """As one matrix product, which can use a processor's bfloat16 units. A convolution cannot."""
    patches = _patches(x, len(kernel), stride, padding)
    y = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return y.reshape(*patches.shape[:-1], -1)


def _by_patches_backward(stride: int, padding: int, saved: Any, dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    dx, dkernel = jax.vjp(lambda x, k: _by_patches(x, k, stride, padding), x, kernel)[1](dy)
    if stride == 1:  # Cutting patches is faster than adding them up.
        dx = _by_patches(dy, kernel[::-1, ::-1].mT, 1, len(kernel) - 1 - padding)
    return dx, dkernel


by_patches = jax.custom_vjp(_by_patches, nondiff_argnums=(2, 3))
by_patches.defvjp(lambda *given: (_by_patches(*given), given[:2]), _by_patches_backward)


def _plain(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    """Nothing is fused with it or with its gradients, which `onednn.py` relies on."""
    apart, edges = jax.lax.optimization_barrier, [(padding, padding)] * 2
    y = jax.lax.conv_general_dilated(
        apart(x), apart(kernel), (stride, stride), edges, dimension_numbers=_LAYOUT
    )
    return apart(y)


def _suits_winograd(kernel: Array, stride: int, padding: int) -> bool:
    is_wide = min(kernel.shape[2:]) >= _WINOGRAD_FROM
    return (len(kernel), stride, padding) == (3, 1, 1) and is_wide and kernel.itemsize >= 4


def _fastest(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    if _suits_winograd(kernel, stride, padding) and x.shape[-1] >= _WIDE:
        return _winograd(x, kernel)
    return _plain(x, kernel, stride, padding)


convolve = jax.custom_vjp(_fastest, nondiff_argnums=(2, 3))


def _forward(x: Array, kernel: Array, stride: int, padding: int) -> tuple[Array, Any]:
    x = jax.lax.optimization_barrier(x)  # Or XLA computes it again for each shape that it takes.
    return _fastest(x, kernel, stride, padding), (x, kernel)


def _backward(stride: int, padding: int, saved: Any, dy: Array) -> tuple[Array, Array]:
    (x, kernel), dy = saved, jax.lax.optimization_barrier(dy)
    if stride == 1:
        dx = _fastest(dy, kernel[::-1, ::-1].mT, 1, len(kernel) - 1 - padding)
    else:
        [dx] = jax.linear_transpose(lambda x: _plain(x, kernel, stride, padding), x)(dy)
    if _suits_winograd(kernel, stride, padding):
        _, transposed = jax.vjp(functools.partial(_winograd, x), kernel)
        return dx, transposed(dy)[0]
    return dx, _kernel_gradient(x, dy, len(kernel), stride, padding)


convolve.defvjp(_forward, _backward)


def _winograd(x: Array, kernel: Array) -> Array:
    """Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A for each tile d (Lavin and Gray, 2016, Eq. 8).

    A tile of m × m outputs takes (m + 2)² products in place of 9 m².
    """
    images, side, _, inputs = x.shape
    m = min((2, 3, 4), key=lambda m: -(-side // m) * (m + 2))
    grid, size = -(-side // m), m + 2
    count = math.gcd(images, 1 << (128 // grid**2).bit_length())
    a, g, b = _powers(size, m).T, _powers(size, 3), np.linalg.inv(_powers(size, size)).T
    a, g, b = (np.kron(each, each).astype(x.dtype) for each in (a, g, b))
    weights = (g @ kernel.reshape(9, -1)).reshape(size**2, inputs, -1)

    @jax.checkpoint  # The kernel's gradient makes the tiles again, and so in the cache.
    def some(x: Array) -> Array:
        taps = _taps(x, size, m, (1, grid * m - side + 1))
        tiles = (b @ jnp.stack(taps).reshape(size**2, -1)).reshape(size**2, -1, inputs)
        y = (a @ (tiles @ weights).reshape(size**2, -1)).reshape(m, m, count, grid, grid, -1)
        return y.transpose(2, 3, 0, 4, 1, 5).reshape(count, grid * m, grid * m, -1)[:, :side, :side]

    return jax.lax.map(some, x.reshape(-1, count, *x.shape[1:])).reshape(images, side, side, -1)


def _powers(points: int, terms: int) -> np.ndarray:
    """Evaluates a polynomial at so many points, the last of them at infinity."""
    return np.vstack([np.vander(_POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1]])


def _taps(x: Array, size: int, stride: int, edges: tuple[int, int]) -> list[Array]:
    """What each of a moving window's size × size cells meets."""
    x = jnp.pad(x, [(0, 0), edges, edges, (0, 0)])
    span = x.shape[1] - size + 1
    return [x[:, i : i + span : stride, j : j + span : stride] for i, j in np.ndindex(size, size)]


def _patches(x: Array, size: int, stride: int, padding: int) -> Array:
    """[image, row, column, size × size × channel]: what the kernel meets at each place."""
    return jnp.concatenate(_taps(x, size, stride, (padding, padding)), axis=-1)


def _kernel_gradient(x: Array, dy: Array, size: int, stride: int, padding: int) -> Array:
    """The patches times dy, a few images at a time. XLA would transpose both whole."""
    images, side, _, outputs = dy.shape
    inputs = x.shape[-1]
    rows = max(_CHUNK // (size * size * inputs), 8 * outputs)  # Enough to outweigh the sum.
    count = math.gcd(images, 1 << max(0, rows // side**2).bit_length())

    # XLA gives a product with so small a result one core, so several are summed side by side.
    sums = jnp.zeros((math.gcd(count, 4), outputs, size * size * inputs), x.dtype)

    def add(sums: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        patches = _patches(chunk[0], size, stride, padding).reshape(len(sums), -1, sums.shape[-1])
        return sums + chunk[1].reshape(len(sums), -1, outputs).mT @ patches, None

    chunks = x.reshape(-1, count, *x.shape[1:]), dy.reshape(-1, count, *dy.shape[1:])
    return jax.lax.scan(add, sums, chunks)[0].sum(0).T.reshape(size, size, inputs, outputs)


def max_pool(x: Array) -> Array:
    """ResNet's, 3 × 3 with stride 2. XLA's own gradient is nine times slower on a CPU."""
    if jax.default_backend() != "cpu":
        return jax.vmap(lambda view: nn.max_pool(view, (3, 3), (2, 2), ((1, 1), (1, 1))))(x)
    for axis in x.ndim - 2, x.ndim - 3:
        lowest, edges = jnp.array(-jnp.inf, x.dtype), [(0, 0, 0)] * x.ndim
        edges[axis] = (0, x.shape[axis] % 2, 0)
        # In pairs, since the gradient of a slice with a stride is slow.
        pairs = jax.lax.pad(x, lowest, edges).reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        even, odd = jnp.unstack(pairs, axis=axis + 1)
        edges[axis] = (1, -1, 0)
        x = jax.lax.pad(odd, lowest, edges)
        for other in even, odd:  # Not `maximum`: of equal values, the first takes the gradient.
            x = jnp.where(x >= other, x, other)
    return x
