"""The transformer block that ViT and Swin share, with GLAD's adapters and timm's layer names.

Two Flax collections are optional. Where `adapters` is given it is applied, and where `attention`
is mutable each layer writes its heads' entropy and distance there.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.models.layers import layer_norm, normal, transformer_linear
from cssl_jax.models.windows import Layout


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
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        x = self.layout.split(x)  # [view, image, window, token, width]
        qkv = transformer_linear(3 * width, "qkv")(x).reshape(*x.shape[:-1], 3, self.heads, -1)
        adapters = self.variables.get("adapters")
        suits_cudnn = qkv.dtype == jnp.bfloat16 and qkv.shape[-1] in range(8, 129, 8)
        if self.fused and suits_cudnn and not (adapters or self._records):
            y = _fused(*jnp.unstack(qkv.reshape(-1, *qkv.shape[-4:]), axis=-3))
        else:  # [..., head, token, d]: on a CPU one transposition beats an einsum's several.
            q, k, v = jnp.moveaxis(qkv, (-3, -4), (0, -2))
            y = (self._weights(q, k).astype(v.dtype) @ v).swapaxes(-2, -3)
        y = y.reshape(x.shape)
        if adapters:
            y = (y * adapters["values"]).astype(y.dtype)
        return self.layout.join(transformer_linear(width, "proj")(y))

    @property
    def _records(self) -> bool:
        return self.is_mutable_collection("attention") and not self.is_initializing()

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
    layer_scale: bool = False  # A learned factor for each channel of a branch, as in DINOv2.
    class_token_only: bool = False  # Whether no other token's output is wanted.

    @nn.compact
    def __call__(self, x: Array, kept: Array | None = None) -> Array:
        width, attention = self.shape.width, Attention(*self.shape[1:], name="attn")
        first, second = (1, 1) if kept is None else kept[:, :, None, None].astype(x.dtype)
        y = layer_norm("norm1", self.epsilon)(x)
        x += first * self._scaled(attention(y), "ls1")
        x = x[..., :1, :] if self.class_token_only else x
        y = transformer_linear(4 * width, "mlp.fc1")(layer_norm("norm2", self.epsilon)(x))
        y = transformer_linear(width, "mlp.fc2")(_gelu(y))
        return x + second * self._scaled(y, "ls2")

    def _scaled(self, y: Array, name: str) -> Array:
        if not self.layer_scale:
            return y
        return y * self.param(f"{name}.gamma", nn.initializers.ones, y.shape[-1], float)


def _gelu(x: Array) -> Array:
    """By erf, as in PyTorch. JAX's takes erfc, which is slower on a CPU."""
    exact = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return (exact / 2 * (1 + jax.lax.erf(exact * 0.5**0.5))).astype(x.dtype)
