"""What ViT and Swin have in common, apart from their blocks."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from cssl_jax.models.attention import Block, BlockShape
from cssl_jax.models.layers import uniform


class Replaced(NamedTuple):
    """SimMIM's masking: the patch embeddings at `where` [view, image, patch] become `token`."""

    where: Array
    token: Array

    def __call__(self, patches: Array) -> Array:
        return jnp.where(self.where[..., None], self.token, patches)


class Transformer(nn.Module):
    """Images [view, image, image_size, image_size, 3] to features [view, image, feature_dim].

    A call takes `replaced`, `kept` (from `drop_paths`), and `pooled=False` for every token.
    """

    image_size: int
    patch_size: int

    @nn.nowrap
    def block_class(self, train: bool) -> type[Block]:
        return nn.remat(Block) if self.rematerialize and train else Block

    @property
    def blocks(self) -> dict[str, BlockShape]:
        raise NotImplementedError

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.image_size, self.image_size, 3

    @property
    def feature_dim(self) -> int:
        return [*self.blocks.values()][-1].width

    @property
    def stride(self) -> int:
        """Pixels from one of the last block's tokens to the next."""
        return [*self.blocks.values()][-1].layout.spacing

    @property
    def levels(self) -> dict[str, int]:
        """The depth of each layer: the embeddings at 0, the blocks from 1, the last norm above."""
        blocks = {name: level for level, name in enumerate(self.blocks, start=1)}
        return {**blocks, "norm": len(blocks) + 1}

    @nn.nowrap
    def drop_paths(self, keys: Array, rate: float) -> Array:
        """[block, 2, image]: stochastic depth, its rate rising from 0 to `rate` with the depth."""
        keep = 1 - jnp.linspace(0, rate, len(self.blocks))[:, None, None]
        draws = jax.vmap(lambda key: jax.random.uniform(key, (len(keep), 2)), out_axes=2)(keys)
        return (draws < keep) / keep


class PatchEmbedding(nn.Module):
    """A strided convolution, computed as one matrix product: [..., patch, width]."""

    size: int
    width: int

    @nn.compact
    def __call__(self, images: Array) -> Array:
        init = uniform(3 * self.size**2)
        kernel = self.param("kernel", init, (self.size, self.size, 3, self.width))
        bias = self.param("bias", init, (self.width,))
        return patchify(images, self.size) @ kernel.reshape(-1, self.width) + bias


def patchify(images: Array, size: int) -> Array:
    """[..., side, side, channel] as [..., patch, size × size × channel], both row by row."""
    lead, grid = images.shape[:-3], images.shape[-2] // size
    patches = images.reshape(*lead, grid, size, grid, size, -1).swapaxes(-4, -3)
    return patches.reshape(*lead, grid**2, -1)
