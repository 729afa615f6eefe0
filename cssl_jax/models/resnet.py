"""ResNet (He et al., 2016), with torchvision's structure and layer names."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from cssl_jax.models.layers import BatchNorm, conv
from cssl_jax.ops import cpu


class Block(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        width, stride = self.width, self.stride
        if self.bottleneck:
            layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        else:
            layers = [(width, 3, stride), (width, 3, 1)]
        y = x
        for i, (features, size, layer_stride) in enumerate(layers, start=1):
            y = conv(features, size, f"conv{i}", layer_stride, padding=size // 2)(y)
            y = BatchNorm(name=f"bn{i}")(y, train)
            y = nn.relu(y) if i < len(layers) else y
        if stride != 1 or x.shape[-1] != y.shape[-1]:
            x = conv(y.shape[-1], 1, "downsample.0", stride)(x)
            x = BatchNorm(name="downsample.1")(x, train)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Images [view, image, height, width, 3] to pooled features [view, image, feature_dim]."""

    depths: tuple[int, ...]
    width: int = 64
    bottleneck: bool = False
    small_stem: bool = False
    small_stem_padding: int = 1
    rematerialize: bool = False
    frozen_statistics: bool = False  # Whether batch norm trains with its running ones, unchanged.

    input_shape = (32, 32, 3)  # For initialisation; the weights suit any size.

    @property
    def feature_dim(self) -> int:
        return self.width * 2 ** (len(self.depths) - 1) * (4 if self.bottleneck else 1)

    @property
    def blocks(self) -> dict[str, tuple[int, int]]:
        """The width and stride of each."""
        return {
            f"layer{stage + 1}.{i}": (self.width << stage, 2 if stage > 0 and i == 0 else 1)
            for stage, depth in enumerate(self.depths)
            for i in range(depth)
        }

    @property
    def levels(self) -> dict[str, int]:
        return {name: level for level, name in enumerate(self.blocks, start=1)}

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        block = nn.remat(Block, static_argnums=(2,)) if self.rematerialize and train else Block
        train = train and not self.frozen_statistics
        if self.small_stem:
            x = conv(self.width, 3, "conv1", padding=self.small_stem_padding)(x)
        else:
            x = conv(self.width, 7, "conv1", stride=2, padding=3)(x)
        x = nn.relu(BatchNorm(name="bn1")(x, train))
        if not self.small_stem:
            x = cpu.max_pool(x)
        for name, (width, stride) in self.blocks.items():
            x = block(width, stride, self.bottleneck, name=name)(x, train)
        return x.mean(axis=(-3, -2), dtype=jnp.promote_types(x.dtype, jnp.float32))
