"""Basic layers and the MLP of the heads, in Flax and as ONNX operators.

They have PyTorch's initial weights and statistics, since LARS depends on the weights' norms.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.ops import cpu, parallel

Tensors = dict[str, np.ndarray]  # A state dict: weights under PyTorch's names and in its layouts.
Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "silu"]  # By timm's names.


def conv(features: int, size: int, name: str, stride: int = 1, padding: int = 0) -> nn.Module:
    init = normal(math.sqrt(2 / (size * size * features)))
    return nn.Conv(
        features,
        (size, size),
        stride,
        padding,
        use_bias=False,
        kernel_init=init,
        conv_general_dilated=cpu.conv_general_dilated,
        name=name,
    )


def linear(inputs: int, outputs: int, name: str, bias: bool = True) -> nn.Module:
    init = uniform(inputs)
    return nn.Dense(outputs, bias, kernel_init=init, bias_init=init, name=name)


def transformer_linear(outputs: int, name: str, bias: bool = True) -> nn.Module:
    return nn.Dense(
        outputs, bias, kernel_init=normal(0.02), bias_init=normal(0), dot_general=_dot, name=name
    )


def _dot(x: Array, kernel: Array, *_: Any, **rest: Any) -> Array:
    """With the tokens as one axis, the kernel's gradient needs no transposed copy."""
    rows = x.reshape(-1, len(kernel))
    if jax.default_backend() == "cpu":  # Fused with a layer norm, the product is slower.
        rows = jax.lax.optimization_barrier(rows)
    return jnp.dot(rows, kernel, **rest).reshape(*x.shape[:-1], -1)


def layer_norm(name: str, epsilon: float) -> Callable[[Array], Array]:
    norm = nn.LayerNorm(epsilon, param_dtype=float, use_fast_variance=False, name=name)
    return lambda x: norm(x).astype(x.dtype)


class FeedForward(NamedTuple):
    """A block's `mlp`: fc2(act(fc1 x)), or if `gated` fc2(act(a) · b) with fc1 x = [a, b]."""

    hidden: int = 0  # 0 for four times the width.
    activation: Activation = "gelu"
    gated: bool = False

    def first_width(self, width: int) -> int:
        return (self.hidden or 4 * width) * (1 + self.gated)

    def __call__(self, x: Array) -> Array:
        y = transformer_linear(self.first_width(x.shape[-1]), "mlp.fc1")(x)
        a, b = jnp.split(y, 2, axis=-1) if self.gated else (y, 1)
        exact = a.astype(jnp.promote_types(a.dtype, jnp.float32))
        active = _ACTIVATIONS[self.activation](exact).astype(a.dtype)
        return transformer_linear(x.shape[-1], "mlp.fc2")(active * b)

    def onnx(self, g: "OnnxGraph", x: str, block: str) -> str:
        y = g.linear(x, f"{block}.mlp.fc1")
        if not self.gated:
            return g.linear(g.activation(y, self.activation), f"{block}.mlp.fc2")
        hidden = g.weights(f"{block}.mlp.fc2")[0].shape[1]
        a, b = (g("Slice", y, [start], [start + hidden], [-1]) for start in (0, hidden))
        return g.linear(g("Mul", g.activation(a, self.activation), b), f"{block}.mlp.fc2")


_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "gelu": lambda x: x / 2 * (1 + jax.lax.erf(x * 0.5**0.5)),  # JAX's takes erfc, which is slower.
    "gelu_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "silu": nn.silu,
}


def normal(std: float) -> Callable:
    return _drawn(lambda rng, shape: rng.normal(0, std, shape))


def uniform(inputs: int) -> Callable:
    return _drawn(lambda rng, shape: rng.uniform(-1, 1, shape) / math.sqrt(inputs))


def _drawn(draw: Callable[[np.random.RandomState, tuple[int, ...]], np.ndarray]) -> Callable:
    """An initialiser that uses NumPy: compiling JAX's generator for each shape takes seconds."""

    def init(key: Array, shape: tuple[int, ...], dtype: Any = None) -> Array:
        if isinstance(key, jax.core.Tracer):  # Flax is only asking for the shape.
            return jnp.zeros(shape)
        return jax.device_put(draw(np.random.RandomState(jax.random.key_data(key)), shape))

    return init


class BatchNorm(nn.Module):
    """Batch norm of each view on its own, over the global batch.

    It equals one PyTorch pass per view, a before b, while the convolutions around it take all
    views in one call. As in PyTorch, and unlike in Flax, the running variance is unbiased.
    """

    affine: bool = True
    decay: float = 0.9
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        channels, dtype = x.shape[-1], x.dtype
        x = x.astype(jnp.promote_types(dtype, jnp.float32))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, channels)
        running_var = self.variable("batch_stats", "var", jnp.ones, channels)
        # For maps, never forming x - mean saves passes over memory. A head's inputs can be nearly
        # alike, and would lose digits.
        is_map = x.ndim > 3
        if train:
            mean, var = _uncentred_moments(x) if is_map else _moments(x)
            count = parallel.global_size(math.prod(x.shape[1:-1]))
            for running, per_view in (running_mean, mean), (running_var, var * count / (count - 1)):
                for value in per_view.reshape(-1, channels):
                    running.value = self.decay * running.value + (1 - self.decay) * value
        else:
            mean, var = running_mean.value, running_var.value
        gain, bias = jax.lax.rsqrt(var + self.epsilon), jnp.zeros((), x.dtype)
        if self.affine:
            gain *= self.param("scale", nn.initializers.ones, channels, float)
            bias = self.param("bias", nn.initializers.zeros, channels, float)
        y = x * gain + (bias - mean * gain) if is_map else (x - mean) * gain + bias
        return y.astype(dtype)


def _mean(x: Array) -> Array:
    return parallel.mean(x.mean(tuple(range(1, x.ndim - 1)), keepdims=True))


def _moments(x: Array) -> tuple[Array, Array]:
    """Of each view and channel."""
    mean = _mean(x)
    return mean, _mean((x - mean) ** 2)


_uncentred_moments = jax.custom_jvp(_moments)


@_uncentred_moments.defjvp
def _moments_jvp(given: tuple[Array], tangents: tuple[Array]) -> tuple[Any, Any]:
    [x], [dx] = given, tangents
    (mean, var), dmean = _uncentred_moments(x), _mean(dx)
    return (mean, var), (dmean, 2 * (_mean(x * dx) - mean * dmean))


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


class OnnxGraph:
    """Collects ONNX operators on the weights of a state dict. A value is its name in the graph."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self.nodes: list[dict[str, Any]] = []  # Arguments of `onnx.helper.make_node`.
        self.constants: dict[str, np.ndarray] = {}

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Adds an operator. An input that is not a value becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(dict(op_type=kind, inputs=names, outputs=[name], name=name, **attributes))
        return name

    def weights(self, layer: str) -> list[np.ndarray]:
        """Those that the layer has, in the order that ONNX's operators take them."""
        names = [f"{layer}.{leaf}" for leaf in ("weight", "bias", "running_mean", "running_var")]
        return [self.tensors[name] for name in names if name in self.tensors]

    def linear(self, x: str, layer: str) -> str:
        weight, *bias = self.weights(layer)
        x = self("MatMul", x, weight.T)
        return self("Add", x, *bias) if bias else x

    def conv(
        self, x: str, layer: str, stride: int, padding: int | None = None, groups: int = 1
    ) -> str:
        weights = self.weights(layer)
        pads = [weights[0].shape[-1] // 2 if padding is None else padding] * 4
        return self("Conv", x, *weights, strides=[stride] * 2, pads=pads, group=groups)

    def activation(self, x: str, name: Activation) -> str:
        if name == "gelu":
            one_plus_erf = self("Add", self("Erf", self("Div", x, 2**0.5)), 1.0)
            return self("Mul", self("Mul", x, one_plus_erf), 0.5)
        slope: Any = 1.702 if name == "quick_gelu" else 1.0
        if name == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u.
            cubic = self("Add", self("Mul", self("Mul", x, x), 0.044715), 1.0)
            slope = self("Mul", cubic, (8 / math.pi) ** 0.5)
        return self("Mul", x, self("Sigmoid", self("Mul", x, slope)))

    def batch_norm(self, x: str, layer: str) -> str:
        return self("BatchNormalization", x, *self.weights(layer), epsilon=BatchNorm.epsilon)

    def layer_norm(self, x: str, layer: str, epsilon: float) -> str:
        return self("LayerNormalization", x, *self.weights(layer), epsilon=epsilon)

    def _constant(self, value: Any) -> str:
        name, array = f"constant_{len(self.constants)}", np.asarray(value)
        self.constants[name] = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        return name
