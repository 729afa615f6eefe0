"""An encoder as an ONNX graph, with a free batch size.

It is built layer by layer from the weights under PyTorch's names. jax2onnx cannot do it: its
releases either need an older Orbax than ours, or fail on our JAX.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from cssl_jax.models import swin
from cssl_jax.models.attention import BlockShape
from cssl_jax.models.layers import BatchNorm
from cssl_jax.models.model import WHITENING, Model
from cssl_jax.models.resnet import ResNet
from cssl_jax.models.vit import ViT
from cssl_jax.models.weights import weight_files

_OPSET, _IR_VERSION = 17, 8  # The oldest with LayerNormalization, so that old runtimes read it.
Value = str  # A name in the graph.


def serialised(model: Model, size: int, metadata: Mapping[str, str]) -> bytes:
    """From `images`, float32 [n, 3, size, size] and normalised, to `features`."""
    graph, module = _Graph(weight_files.tensors_of(model)), model.modules["encoder"]
    build: dict[type, Any] = {ResNet: _resnet, ViT: _vit, swin.Swin: _swin}
    x = build[type(module)](graph, module, "images")
    x = graph.linear(x, WHITENING) if model.is_whitened else x
    graph.nodes.append(helper.make_node("Identity", [x], ["features"]))
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["n", 3, size, size])
    output = helper.make_tensor_value_info("features", TensorProto.FLOAT, ["n", model.feature_dim])
    made = helper.make_model(
        helper.make_graph(graph.nodes, "encoder", [images], [output], graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="cssl-jax",
    )
    helper.set_model_props(made, dict(metadata))
    return made.SerializeToString()


class _Graph:
    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self.tensors, self.nodes, self.constants = tensors, list[Any](), list[Any]()

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """Adds an operator. An input that is no value becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def of(self, layer: str, *leaves: str) -> list[np.ndarray]:
        """Those that the layer has."""
        names = (f"{layer}.{leaf}" for leaf in leaves or ("weight", "bias"))
        return [self.tensors[name] for name in names if name in self.tensors]

    def linear(self, x: Value, layer: str) -> Value:
        weight, *bias = self.of(layer)
        x = self("MatMul", x, weight.T)
        return self("Add", x, *bias) if bias else x

    def conv(self, x: Value, layer: str, stride: int = 1, padding: int | None = None) -> Value:
        padding = self.of(layer)[0].shape[-1] // 2 if padding is None else padding
        return self("Conv", x, *self.of(layer), strides=[stride] * 2, pads=[padding] * 4)

    def batch_norm(self, x: Value, layer: str) -> Value:
        own = self.of(layer, "weight", "bias", "running_mean", "running_var")
        return self("BatchNormalization", x, *own, epsilon=BatchNorm.epsilon)

    def layer_norm(self, x: Value, layer: str, epsilon: float) -> Value:
        return self("LayerNormalization", x, *self.of(layer), epsilon=epsilon)

    def _constant(self, value: Any) -> Value:
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name


def _resnet(g: _Graph, module: ResNet, x: Value) -> Value:
    stem = (1, module.small_stem_padding) if module.small_stem else (2, 3)
    x = g("Relu", g.batch_norm(g.conv(x, "conv1", *stem), "bn1"))
    if not module.small_stem:
        x = g("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name, (_, stride) in module.blocks.items():
        y, strides = x, (1, stride, 1) if module.bottleneck else (stride, 1)
        for i, own in enumerate(strides, start=1):
            y = g.batch_norm(g.conv(y, f"{name}.conv{i}", own), f"{name}.bn{i}")
            y = g("Relu", y) if i < len(strides) else y
        if g.of(f"{name}.downsample.0"):
            x = g.batch_norm(g.conv(x, f"{name}.downsample.0", stride), f"{name}.downsample.1")
        x = g("Relu", g("Add", x, y))
    return g("Flatten", g("GlobalAveragePool", x))


def _vit(g: _Graph, module: ViT, x: Value) -> Value:
    layout, positions = module.layout, g.tensors["pos_embed"].copy()
    first = [g.tensors[name] for name in ("cls_token", "reg_token") if name in g.tensors]
    positions[:, : layout.leading] += np.concatenate(first, axis=1)
    x = g("Add", g("Pad", _patches(g, module, x), [0, layout.leading, 0, 0, 0, 0]), positions)
    for name, shape in module.blocks.items():
        x = _block(g, x, name, shape, module.epsilon)
    x = g.layer_norm(x, "norm", module.epsilon)
    if not module.mean_pooling:
        return g("Gather", x, 0, axis=1)
    patches = g("Slice", x, [layout.leading], [layout.keys], [1])
    return g("ReduceMean", patches, axes=[1], keepdims=0)


def _swin(g: _Graph, module: swin.Swin, x: Value) -> Value:
    x = g.layer_norm(_patches(g, module, x), "patch_embed.norm", swin.EPSILON)
    for name, shape in module.blocks.items():
        if name.endswith(".blocks.0") and shape.width > module.width:
            grid, merging = shape.layout.grid, name.replace("blocks.0", "downsample")
            order = np.arange(4 * grid**2).reshape(grid, 2, grid, 2).transpose(0, 2, 3, 1).ravel()
            x = g("Reshape", g("Gather", x, order, axis=1), [0, grid**2, 2 * shape.width])
            x = g.linear(g.layer_norm(x, f"{merging}.norm", swin.EPSILON), f"{merging}.reduction")
        x = _block(g, x, name, shape, swin.EPSILON)
    return g("ReduceMean", g.layer_norm(x, "norm", swin.EPSILON), axes=[1], keepdims=0)


def _patches(g: _Graph, module: ViT | swin.Swin, x: Value) -> Value:
    x = g.conv(x, "patch_embed.proj", module.patch_size, 0)
    return g("Transpose", g("Reshape", x, [0, module.width, -1]), perm=[0, 2, 1])


def _block(g: _Graph, x: Value, name: str, shape: BlockShape, epsilon: float) -> Value:
    def added(y: Value, scale: str) -> Value:
        gamma = g.of(f"{name}.{scale}", "gamma")
        return g("Add", x, g("Mul", y, *gamma) if gamma else y)

    y = g.layer_norm(x, f"{name}.norm1", epsilon)
    x = added(_attention(g, y, f"{name}.attn", shape), "ls1")
    y = g.linear(g.layer_norm(x, f"{name}.norm2", epsilon), f"{name}.mlp.fc1")
    y = g("Mul", g("Mul", y, g("Add", g("Erf", g("Div", y, 2**0.5)), 1.0)), 0.5)
    return added(g.linear(y, f"{name}.mlp.fc2"), "ls2")


def _attention(g: _Graph, x: Value, name: str, shape: BlockShape) -> Value:
    width, heads, layout, *_ = shape
    if layout.window:  # Shifting and splitting only put the tokens in another order.
        order = np.ravel(layout.split(jnp.arange(layout.grid**2)[:, None]))
        x = g("Gather", x, order, axis=1)
    x = g("Reshape", g.linear(x, f"{name}.qkv"), [0, -1, layout.keys, 3, heads, width // heads])
    q, k, v = (
        g("Transpose", g("Gather", x, i, axis=3), perm=[0, 1, 3, *last])
        for i, last in enumerate([(2, 4), (4, 2), (2, 4)])
    )
    logits = g("MatMul", g("Mul", q, (width // heads) ** -0.5), k)  # [n, window, head, query, key]
    if layout.window:
        [table] = g.of(name, "relative_position_bias_table")
        logits = g("Add", logits, np.moveaxis(table[layout.relative_positions()], -1, 0))
    if layout.shift:
        logits = g("Add", logits, -100.0 * layout.forbidden()[:, None])
    y = g("Transpose", g("MatMul", g("Softmax", logits), v), perm=[0, 1, 3, 2, 4])
    y = g.linear(g("Reshape", y, [0, -1, width]), f"{name}.proj")
    return g("Gather", y, np.argsort(order), axis=1) if layout.window else y
