"""The small networks on top of an encoder: projectors and predictors."""

import flax.linen as nn
from jax import Array

from cssl_jax.models.layers import BatchNorm, linear


class MLP(nn.Module):
    """Linear layers of the given sizes, the input's first, with [batch norm and] ReLU between.

    The layers are numbered as in a `torch.nn.Sequential`.
    """

    sizes: tuple[int, ...]
    batch_norm: bool = True
    hidden_bias: bool = True
    output_norm: bool = False  # A last batch norm, without scale or offset.

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.sizes[:1]

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        index = 0
        for size in self.sizes[1:-1]:
            x = linear(x.shape[-1], size, str(index), self.hidden_bias)(x)
            if self.batch_norm:
                x = BatchNorm(name=str(index + 1))(x, train)
            x = nn.relu(x)
            index += 2 + self.batch_norm
        x = linear(x.shape[-1], self.sizes[-1], str(index))(x)
        return BatchNorm(affine=False, name=str(index + 1))(x, train) if self.output_norm else x
