"""The Swin transformer (Liu et al., 2021), with timm's structure and layer names."""

import flax.linen as nn
from jax import Array

from cssl_jax.models.attention import BlockShape
from cssl_jax.models.layers import layer_norm, transformer_linear
from cssl_jax.models.transformer import PatchEmbedding, Replaced, Transformer
from cssl_jax.models.windows import Layout

EPSILON = 1e-5


class Swin(Transformer):
    """Each stage halves the grid, and doubles the width and the heads."""

    depths: tuple[int, ...]
    width: int
    heads: int
    window: int
    rematerialize: bool = False
    query_stride: int = 1

    @property
    def blocks(self) -> dict[str, BlockShape]:
        blocks = {}
        for stage, depth in enumerate(self.depths):
            spacing = self.patch_size << stage
            grid = self.image_size // spacing
            window = min(self.window, grid)
            for i in range(depth):
                layout = Layout(grid, spacing, window, window // 2 * (i % 2) * (grid > window))
                blocks[f"layers.{stage}.blocks.{i}"] = BlockShape(
                    self.width << stage, self.heads << stage, layout, query_stride=self.query_stride
                )
        return blocks

    @property
    def levels(self) -> dict[str, int]:
        """A stage's patch merging counts as part of its first block."""
        levels, stages = super().levels, range(1, len(self.depths))
        return levels | {f"layers.{s}.downsample": levels[f"layers.{s}.blocks.0"] for s in stages}

    @nn.compact
    def __call__(
        self,
        x: Array,
        train: bool,
        *,
        replaced: Replaced | None = None,
        kept: Array | None = None,
        pooled: bool = True,
    ) -> Array:
        x = PatchEmbedding(self.patch_size, self.width, name="patch_embed.proj")(x)
        x = layer_norm("patch_embed.norm", EPSILON)(x)
        x = replaced(x) if replaced else x
        for i, (name, shape) in enumerate(self.blocks.items()):
            if x.shape[-1] != shape.width:
                x = Merging(shape.layout.grid, name=name.replace("blocks.0", "downsample"))(x)
            block = self.block_class(train)(shape, EPSILON, name=name)
            x = block(x, None if kept is None else kept[i])
        x = layer_norm("norm", EPSILON)(x)
        return x.mean(axis=-2) if pooled else x


class Merging(nn.Module):
    """Joins each 2 × 2 tokens, column by column, into one of twice the width."""

    grid: int  # Of the result.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        views, images, _, width = x.shape
        x = x.reshape(views, images, self.grid, 2, self.grid, 2, width)
        x = x.transpose(0, 1, 2, 4, 5, 3, 6)
        x = layer_norm("norm", EPSILON)(x.reshape(views, images, -1, 4 * width))
        return transformer_linear(2 * width, "reduction", bias=False)(x)
