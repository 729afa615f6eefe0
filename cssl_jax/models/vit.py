"""The vision transformer (Dosovitskiy et al., 2021), with timm's structure and layer names."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.models.attention import BlockShape
from cssl_jax.models.layers import layer_norm, normal
from cssl_jax.models.transformer import PatchEmbedding, Replaced, Transformer
from cssl_jax.models.windows import Layout

EPSILON = 1e-6


class ViT(Transformer):
    depth: int
    width: int
    heads: int
    mean_pooling: bool = False  # The features are the patches' mean, not the class token.
    fixed_positions: bool = False  # They start as sines and cosines, and are not trained.
    layer_scale: bool = False
    registers: int = 0  # Further tokens, which no output reads (Darcet et al., 2024).
    epsilon: float = EPSILON
    rematerialize: bool = False
    fused_attention: bool = False
    query_stride: int = 1

    @property
    def layout(self) -> Layout:
        grid = self.image_size // self.patch_size
        return Layout(grid, self.patch_size, leading=1 + self.registers)

    @property
    def blocks(self) -> dict[str, BlockShape]:
        shape = BlockShape(
            self.width, self.heads, self.layout, self.fused_attention, self.query_stride
        )
        return {f"blocks.{i}": shape for i in range(self.depth)}

    @nn.compact
    def __call__(
        self,
        x: Array,
        train: bool,
        *,
        replaced: Replaced | None = None,
        visible: Array | None = None,  # MAE's masking: the patches to keep, [view, image, patch].
        kept: Array | None = None,
        pooled: bool = True,
    ) -> Array:
        x = PatchEmbedding(self.patch_size, self.width, name="patch_embed.proj")(x)
        positions, leading = self._positions(), self.layout.leading
        x = (replaced(x) if replaced else x) + positions[:, leading:]
        if visible is not None:
            x = jnp.take_along_axis(x, visible[..., None], axis=-2)
        first = self.param("cls_token", normal(1e-6), (1, 1, self.width))
        if self.registers:
            registers = self.param("reg_token", normal(1e-6), (1, self.registers, self.width))
            first = jnp.concatenate([first, registers], axis=1)
        first = jnp.broadcast_to(first + positions[:, :leading], (*x.shape[:2], *first.shape[1:]))
        x = jnp.concatenate([first, x], axis=-2)
        for i, (name, shape) in enumerate(self.blocks.items()):
            ends = pooled and not self.mean_pooling and i == self.depth - 1
            block = self.block_class(train)(shape, self.epsilon, self.layer_scale, ends, name=name)
            x = block(x, None if kept is None else kept[i])
        x = layer_norm("norm", self.epsilon)(x)
        if not pooled:
            return x
        return x[..., leading:, :].mean(axis=-2) if self.mean_pooling else x[..., 0, :]

    def _positions(self) -> Array:
        if not self.fixed_positions:
            return self.param("pos_embed", normal(0.02), (1, self.layout.keys, self.width))
        waves = sine_cosine_positions(self.layout.grid, self.width)
        waves = np.pad(waves, ((0, 0), (self.registers, 0), (0, 0)))
        return jax.lax.stop_gradient(self.param("pos_embed", lambda key: jnp.asarray(waves)))


def sine_cosine_positions(grid: int, width: int) -> np.ndarray:
    """[1, token, width] as in MAE: zeros for the class token, then waves of the column and row."""
    rows, columns = np.indices((grid, grid)).reshape(2, -1, 1)
    rates = 1e4 ** -(np.arange(width // 4) / (width // 4))
    waves = np.hstack([wave(at * rates) for at in (columns, rows) for wave in (np.sin, np.cos)])
    return np.pad(waves, ((1, 0), (0, width % 4)))[None]
