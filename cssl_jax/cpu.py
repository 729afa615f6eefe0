"""What only a CPU needs: faster gradients of a convolution, and memory that is kept for reuse."""

import contextlib
import ctypes
import functools
import importlib.util
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_LAYOUT = ("NHWC", "HWIO", "NHWC")
_PAYS_FROM = 1 << 18  # Numbers in the input. Below that, XLA's own are as fast.
_CHUNK = 1 << 18  # Numbers in the patches that are held at a time: they stay in the cache.


def keep_freed_memory() -> None:
    """Otherwise glibc returns a step's buffers to the system, and the next step faults them in.

    To be called before JAX starts its threads. It leaves a machine with an accelerator alone.
    """
    has_plugin = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    if has_plugin and jax.config.jax_platforms != "cpu":
        return
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, -1)  # M_TRIM_THRESHOLD
        mallopt(-8, 1)  # M_ARENA_MAX: only the main arena can hold a large block.


def conv_general_dilated(x: Array, kernel: Array, strides: Any, padding: Any, **rest: Any) -> Array:
    """As in `jax.lax`, for `nn.Conv` with square kernels, strides and padding."""
    if jax.default_backend() != "cpu" or x.size < _PAYS_FROM:
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **rest)
    return convolve(x, kernel, strides[0], padding[0][0])


def _plain(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), [(padding, padding)] * 2, dimension_numbers=_LAYOUT
    )


convolve = jax.custom_vjp(_plain, nondiff_argnums=(2, 3))


def _forward(x: Array, kernel: Array, stride: int, padding: int) -> tuple[Array, Any]:
    return _plain(x, kernel, stride, padding), (x, kernel)


def _backward(stride: int, padding: int, saved: Any, dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    if stride > 1 and len(kernel) > 1:
        dx = _strided_input_gradient(dy, kernel, stride, padding, x.shape[1])
    else:
        linear = functools.partial(_plain, kernel=kernel, stride=stride, padding=padding)
        [dx] = jax.linear_transpose(linear, x)(dy)
    return dx, _kernel_gradient(x, dy, len(kernel), stride, padding)


convolve.defvjp(_forward, _backward)


def _kernel_gradient(x: Array, dy: Array, size: int, stride: int, padding: int) -> Array:
    """The patches times dy, a few images at a time. XLA would transpose both whole."""
    images, side, _, outputs = dy.shape
    inputs, span = x.shape[-1], stride * (side - 1) + 1
    rows = max(_CHUNK // (size * size * inputs), 8 * outputs)  # Enough to outweigh the sum.
    count = math.gcd(images, 1 << max(0, rows // side**2).bit_length())

    def add(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        padded = jnp.pad(chunk[0], [(0, 0), (padding, padding), (padding, padding), (0, 0)])
        taps = [
            padded[:, i : i + span : stride, j : j + span : stride]
            for i in range(size)
            for j in range(size)
        ]
        patches = jnp.concatenate(taps, axis=-1).reshape(-1, size * size * inputs)
        return total + chunk[1].reshape(-1, outputs).T @ patches, None

    chunks = x.reshape(-1, count, *x.shape[1:]), dy.reshape(-1, count, *dy.shape[1:])
    total, _ = jax.lax.scan(add, jnp.zeros((outputs, size * size * inputs), x.dtype), chunks)
    return total.T.reshape(size, size, inputs, outputs)


def _strided_input_gradient(
    dy: Array, kernel: Array, stride: int, padding: int, side: int
) -> Array:
    """One dense convolution gives all stride² phases. XLA would convolve mostly zeros."""
    size, _, inputs, outputs = kernel.shape
    reach = -(-size // stride)
    kernel = jnp.pad(kernel, [(0, reach * stride - size)] * 2 + [(0, 0)] * 2)
    kernel = kernel.reshape(reach, stride, reach, stride, inputs, outputs)[::-1, :, ::-1]
    kernel = kernel.transpose(0, 2, 5, 1, 3, 4).reshape(reach, reach, outputs, -1)
    phases = _plain(dy, kernel, 1, reach - 1)
    images, grid = phases.shape[:2]
    dx = phases.reshape(images, grid, grid, stride, stride, inputs).swapaxes(2, 3)
    dx = dx.reshape(images, grid * stride, grid * stride, inputs)
    edges = (-padding, side + padding - grid * stride, 0)
    return jax.lax.pad(dx, jnp.zeros((), dx.dtype), [(0, 0, 0), edges, edges, (0, 0, 0)])


def features() -> str:
    """The processor's instruction sets. Compiled code may need any of them."""
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return ""
