"""What the transformers share: their block, with GLAD's adapters and timm's layer names.

Two Flax collections are optional. Where `adapters` is given it is applied, and where `attention`
is mutable each layer writes its heads' entropy and distance there.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.models.base import Backbone, require_multiple
from cssl_jax.models.layers import (
    FeedForward,
    OnnxGraph,
    layer_norm,
    normal,
    transformer_linear,
    uniform,
)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A square grid of patches, row by row. Without a window, other tokens precede them."""

    grid: int
    spacing: int  # Pixels from one patch to the next.
    window: int = 0
    shift: int = 0
    leading: int = 1  # The class token, and any registers.

    @property
    def keys(self) -> int:
        """The number of tokens that each one attends to."""
        return self.window**2 or self.leading + self.grid**2

    def split(self, x: Array) -> Array:
        """[..., token, width] as [..., window, token, width]."""
        if not self.window:
            return x[..., None, :, :]
        lead, count = x.shape[:-2], self.grid // self.window
        x = jnp.roll(x.reshape(*lead, self.grid, self.grid, -1), -self.shift, (-3, -2))
        x = x.reshape(*lead, count, self.window, count, self.window, -1).swapaxes(-4, -3)
        return x.reshape(*lead, count**2, self.window**2, -1)

    def join(self, x: Array) -> Array:
        """The inverse of `split`."""
        if not self.window:
            return x[..., 0, :, :]
        lead, count = x.shape[:-3], self.grid // self.window
        x = x.reshape(*lead, count, count, self.window, self.window, -1).swapaxes(-4, -3)
        x = jnp.roll(x.reshape(*lead, self.grid, self.grid, -1), self.shift, (-3, -2))
        return x.reshape(*lead, self.grid**2, -1)

    def rotation(self, size: int) -> np.ndarray | None:
        """Any rotary positions for heads of `size`: factors [token, size] of x and of x rolled."""
        return None

    def distances(self) -> np.ndarray:
        """[query, key], in pixels. The pairs that a shift has wrapped round are `forbidden`."""
        return self.spacing * np.hypot(*self._offsets())

    def relative_positions(self) -> np.ndarray:
        """[query, key]: rows of Swin's table of biases."""
        rows, columns = self._offsets() + self.window - 1
        return rows * (2 * self.window - 1) + columns

    def forbidden(self) -> np.ndarray:
        """[window, query, key]: pairs that share a window only because the shift wraps round."""
        wrapped = (np.arange(self.grid) >= self.grid - self.shift).reshape(-1, self.window)
        region = (2 * wrapped[:, None, :, None] + wrapped[:, None]).reshape(-1, self.window**2)
        return region[:, :, None] != region[:, None]

    def _offsets(self) -> np.ndarray:
        side = self.window or self.grid
        places = np.indices((side, side)).reshape(2, -1)
        return places[:, :, None] - places[:, None]


class BlockShape(NamedTuple):
    width: int
    heads: int
    layout: Layout
    fused: bool = False
    query_stride: int = 1  # GLAD's entropy is that of every so many queries, up to the last.


class Attention(nn.Module):
    """A = softmax(Q Kᵀ diag(v₁) / √d + bias), then (A V) diag(v₂) (GLAD's §4.3, Figure 3)."""

    heads: int
    layout: Layout
    fused: bool = False
    query_stride: int = 1

    @nn.compact
    def __call__(self, x: Array, class_token_only: bool = False) -> Array:
        width = x.shape[-1]
        x = self.layout.split(x)  # [view, image, window, token, width]
        qkv = transformer_linear(3 * width, "qkv")(x).reshape(*x.shape[:-1], 3, self.heads, -1)
        adapters = self.variables.get("adapters")
        suits_cudnn = qkv.dtype == jnp.bfloat16 and qkv.shape[-1] in range(8, 129, 8)
        if self.fused and suits_cudnn and not (adapters or self._records):
            q, k, v = jnp.unstack(qkv.reshape(-1, *qkv.shape[-4:]), axis=-3)
            q, k = (self._rotated(each.swapaxes(1, 2)).swapaxes(1, 2) for each in (q, k))
            y = _fused(q, k, v)
        else:  # [..., head, token, d]: on a CPU one transposition beats an einsum's several.
            q, k, v = jnp.moveaxis(qkv, (-3, -4), (0, -2))
            q, k = self._rotated(q), self._rotated(k)
            q = q[..., :1, :] if class_token_only and not self._records else q
            y = (self._weights(q, k).astype(v.dtype) @ v).swapaxes(-2, -3)
        y = y.reshape(*x.shape[:-2], -1, width)[..., : 1 if class_token_only else None, :]
        if adapters:
            y = (y * adapters["values"]).astype(y.dtype)
        return self.layout.join(transformer_linear(width, "proj")(y))

    @property
    def _records(self) -> bool:
        return self.is_mutable_collection("attention") and not self.is_initializing()

    def _rotated(self, x: Array) -> Array:
        if (factors := self.layout.rotation(x.shape[-1])) is None:
            return x
        return (x * factors[0] + jnp.roll(x, x.shape[-1] // 2, -1) * factors[1]).astype(x.dtype)

    def _weights(self, q: Array, k: Array) -> Array:
        products = (q * q.shape[-1] ** -0.5) @ k.mT
        products = products.astype(jnp.promote_types(products.dtype, jnp.float32))
        bias, adapters = self._bias(products.dtype), self.variables.get("adapters")
        logits = (products * adapters["keys"][:, None, :] if adapters else products) + bias
        if self._records:  # The compiler drops those that are not used.
            self.put_variable("attention", "entropy", entropy(logits))
            self.put_variable("attention", "distance", distance(logits, self.layout.distances()))
            # The figure's dashed path: the same Q and K, without the adapter.
            first = (products.shape[-2] - 1) % self.query_stride
            sample = (products + bias)[..., first :: self.query_stride, :]
            self.put_variable("attention", "unadapted_entropy", entropy(sample))
        return jax.nn.softmax(logits)

    def _bias(self, dtype: np.dtype) -> Array | float:
        """Swin's relative position bias, and its mask between regions that a shift has joined."""
        if not (window := self.layout.window):
            return 0.0
        shape = ((2 * window - 1) ** 2, self.heads)
        table = self.param("relative_position_bias_table", normal(0.02), shape)
        if self.is_initializing():  # Each operation below would be compiled on its own.
            return 0.0
        bias = jnp.moveaxis(table[self.layout.relative_positions()], -1, 0)
        return (bias - 100 * self.layout.forbidden()[:, None]).astype(dtype)


def _fused(q: Array, k: Array, v: Array) -> Array:
    """cuDNN's flash attention on [image, token, head, d]. JAX trains it only on even lengths."""
    images, tokens = q.shape[:2]
    q, k, v = (jnp.pad(each, [(0, 0), (0, tokens % 2), (0, 0), (0, 0)]) for each in (q, k, v))
    lengths = jnp.full(images, tokens, jnp.int32)
    y = jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, implementation="cudnn")
    return y[:, :tokens]


def entropy(logits: Array) -> Array:
    """-Σ a log a, as a mean over the queries: [..., window, head, query, key] to [..., head]."""
    log_weights = jax.nn.log_softmax(logits)
    return -jnp.sum(jnp.exp(log_weights) * log_weights, axis=-1).mean(axis=(-3, -1))


def distance(logits: Array, distances: np.ndarray) -> Array:
    """The attention-weighted mean distance between patches (GLAD's Eq. 8), per head.

    A class token and registers come first. They are left out, and the weights on the patches are
    renormalised.
    """
    patches = len(distances)
    weights = jax.nn.softmax(logits[..., -patches:, -patches:])
    return jnp.sum(weights * distances, axis=-1).mean(axis=(-3, -1))


class Block(nn.Module):
    """Tokens [view, image, token, width]. `kept` [2, image] scales the two residual branches."""

    shape: BlockShape
    epsilon: float
    mlp: FeedForward = FeedForward()
    layer_scales: tuple[str, ...] = ()  # The names of a factor for each branch and channel, if any.
    class_token_only: bool = False  # Whether no other token's output is wanted.

    @nn.compact
    def __call__(self, x: Array, kept: Array | None = None) -> Array:
        attention = Attention(*self.shape[1:], name="attn")
        first, second = (1, 1) if kept is None else kept[:, :, None, None].astype(x.dtype)
        y = attention(layer_norm("norm1", self.epsilon)(x), self.class_token_only)
        x = x[..., : y.shape[-2], :] + first * self._scaled(y, 0)
        return x + second * self._scaled(self.mlp(layer_norm("norm2", self.epsilon)(x)), 1)

    def _scaled(self, y: Array, branch: int) -> Array:
        if not self.layer_scales:
            return y
        return y * self.param(self.layer_scales[branch], nn.initializers.ones, y.shape[-1], float)


class PatchEmbedding(nn.Module):
    """A strided convolution, computed as one matrix product: [..., patch, width]."""

    size: int
    width: int
    has_bias: bool = True

    @nn.compact
    def __call__(self, images: Array) -> Array:
        init = uniform(images.shape[-1] * self.size**2)
        kernel = self.param("kernel", init, (self.size, self.size, images.shape[-1], self.width))
        bias = self.param("bias", init, (self.width,)) if self.has_bias else 0
        return patchify(images, self.size) @ kernel.reshape(-1, self.width) + bias


def patchify(images: Array, size: int) -> Array:
    """[..., side, side, channel] as [..., patch, size × size × channel], both row by row."""
    lead, grid = images.shape[:-3], images.shape[-2] // size
    whole = images[..., : grid * size, : grid * size, :]
    patches = whole.reshape(*lead, grid, size, grid, size, -1).swapaxes(-4, -3)
    return patches.reshape(*lead, grid**2, -1)


class Replaced(NamedTuple):
    """SimMIM's masking: the patch embeddings at `where` [view, image, patch] become `token`."""

    where: Array
    token: Array

    def __call__(self, patches: Array) -> Array:
        return jnp.where(self.where[..., None], self.token, patches)


class Transformer(Backbone):
    """A backbone whose `blocks` are `BlockShape`s, and give tokens [view, image, token, width].

    A call also takes `replaced`, and `kept` from `drop_paths`.
    """

    image_size: int
    patch_size: int
    width: int
    heads: int
    _: dataclasses.KW_ONLY
    query_stride: int = 1

    has_attention = has_patch_bias = True

    def __post_init__(self) -> None:
        require_multiple("encoder.width", self.width, self.heads, "encoder.heads")
        super().__post_init__()

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.image_size, self.image_size, 3

    @property
    def widths(self) -> list[int]:
        return [block.width for block in self.blocks.values()]

    @property
    def stride(self) -> int:
        """Pixels from one of the last block's tokens to the next."""
        return [*self.blocks.values()][-1].layout.spacing

    @property
    def levels(self) -> dict[str, int]:
        return super().levels | dict.fromkeys(("norm", "attn_pool", "head"), len(self.blocks) + 1)

    @property
    def default_last_blocks(self) -> int:  # type: ignore[override]
        return math.ceil(len(self.blocks) / 3)

    @nn.nowrap
    def embed_patches(self, x: Array) -> Array:
        sizes = self.patch_size, self.width, self.has_patch_bias
        return PatchEmbedding(*sizes, name="patch_embed.proj")(x)

    @nn.nowrap
    def drop_paths(self, keys: Array, rate: float) -> Array:
        """[block, 2, image]: stochastic depth, its rate rising from 0 to `rate` with the depth."""
        keep = 1 - jnp.linspace(0, rate, len(self.blocks))[:, None, None]
        draws = jax.vmap(lambda key: jax.random.uniform(key, (len(keep), 2)), out_axes=2)(keys)
        return (draws < keep) / keep

    @property
    def timm_sizes(self) -> dict[str, Any]:
        return {"img_size": self.image_size, "patch_size": self.patch_size, "embed_dim": self.width}

    def onnx_patches(self, g: OnnxGraph, x: str) -> str:
        x = g.conv(x, "patch_embed.proj", self.patch_size, padding=0)
        return g("Transpose", g("Reshape", x, [0, self.width, -1]), perm=[0, 2, 1])


def onnx_block(g: OnnxGraph, x: str, name: str, block: Block) -> str:
    def scaled(y: str, branch: int) -> str:
        names = block.layer_scales
        return g("Mul", y, g.tensors[f"{name}.{names[branch]}"]) if names else y

    y = g.layer_norm(x, f"{name}.norm1", block.epsilon)
    x = g("Add", x, scaled(_onnx_attention(g, y, f"{name}.attn", block.shape), 0))
    y = block.mlp.onnx(g, g.layer_norm(x, f"{name}.norm2", block.epsilon), name)
    return g("Add", x, scaled(y, 1))


def _onnx_attention(g: OnnxGraph, x: str, name: str, shape: BlockShape) -> str:
    width, heads, layout, *_ = shape
    if layout.window:  # Shifting and splitting only put the tokens in another order.
        order = np.ravel(layout.split(jnp.arange(layout.grid**2)[:, None]))
        x = g("Gather", x, order, axis=1)
    size = width // heads
    x = g("Reshape", g.linear(x, f"{name}.qkv"), [0, -1, layout.keys, 3, heads, size])
    q, k, v = (g("Transpose", g("Gather", x, i, axis=3), perm=[0, 1, 3, 2, 4]) for i in range(3))

    def rotated(x: str) -> str:
        if (factors := layout.rotation(size)) is None:
            return x
        rolled = g("Gather", x, np.roll(np.arange(size), size // 2), axis=-1)
        return g("Add", g("Mul", x, factors[0]), g("Mul", rolled, factors[1]))

    q, k = g("Mul", rotated(q), size**-0.5), g("Transpose", rotated(k), perm=[0, 1, 2, 4, 3])
    logits = g("MatMul", q, k)  # [n, window, head, query, key]
    if layout.window:
        table = g.tensors[f"{name}.relative_position_bias_table"]
        logits = g("Add", logits, np.moveaxis(table[layout.relative_positions()], -1, 0))
    if layout.shift:
        logits = g("Add", logits, -100.0 * layout.forbidden()[:, None])
    y = g("Transpose", g("MatMul", g("Softmax", logits), v), perm=[0, 1, 3, 2, 4])
    y = g.linear(g("Reshape", y, [0, -1, width]), f"{name}.proj")
    return g("Gather", y, np.argsort(order), axis=1) if layout.window else y
