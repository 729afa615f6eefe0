"""ResNet (He et al., 2016), with torchvision's structure and layer names."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from cssl_jax.errors import UserError
from cssl_jax.models.base import Backbone, Keys, Settings, count_layers
from cssl_jax.models.layers import BatchNorm, OnnxGraph, Tensors, conv
from cssl_jax.ops import cpu

_BASIC = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}
_BOTTLENECK = {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3), "resnet152": (3, 8, 36, 3)}


def _name(depths: tuple[int, ...], bottleneck: bool) -> str:
    named = _BOTTLENECK if bottleneck else _BASIC
    return max(named, key=lambda name: named[name] == depths)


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


class ResNet(Backbone):
    """Its blocks give maps [view, image, row, column, channel]."""

    depths: tuple[int, ...]
    width: int = 64
    bottleneck: bool = False
    small_stem: bool = False
    small_stem_padding: int = 1

    variants: ClassVar = {name: (each, 64, 0, 0) for name, each in (_BASIC | _BOTTLENECK).items()}
    architectures = r"resnet\d*"
    harmless_fields = "layers|channels|zero_init_last|depths|embedding_size|hidden_sizes|layer_type"
    fixed_fields: ClassVar = {"hidden_act": "relu", "act_layer": "relu", "global_pool": "avg"}
    fixed_fields |= {"output_stride": 32, "cardinality": 1, "base_width": 64, "stem_width": 64}
    # torchvision's names, those of `nn.Sequential(*resnet.children())`, and transformers'.
    marks = ("layer1.0.conv1.weight", "4.0.conv1.weight", "embedder.embedder.convolution.weight")
    other_names: ClassVar = {
        r"^(0|embedder\.embedder\.convolution)\.": "conv1.",
        r"^(1|embedder\.embedder\.normalization)\.": "bn1.",
        r"^([4-7])\.": lambda match: f"layer{int(match[1]) - 3}.",
        r"^encoder\.stages\.(\d+)\.layers": lambda match: f"layer{int(match[1]) + 1}",
        r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
        r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
        r"shortcut\.convolution": "downsample.0",
        r"shortcut\.normalization": "downsample.1",
    }
    last_layer = "fc"
    has_batch_norm = True
    input_shape = (32, 32, 3)  # For initialisation; the weights suit any size.

    @property
    def widths(self) -> list[int]:
        return [width * (4 if self.bottleneck else 1) for width, _ in self.blocks.values()]

    @property
    def blocks(self) -> dict[str, tuple[int, int]]:
        """The width and stride of each."""
        return {
            f"layer{stage + 1}.{i}": (self.width << stage, 2 if stage > 0 and i == 0 else 1)
            for stage, depth in enumerate(self.depths)
            for i in range(depth)
        }

    @property
    def stem(self) -> tuple[int, int, int]:
        """The first convolution's size, stride and padding."""
        return (3, 1, self.small_stem_padding) if self.small_stem else (7, 2, 3)

    @nn.compact
    def forward_intermediates(self, x: Array, train: bool, indices: Sequence[int]) -> list[Array]:
        block = nn.remat(Block, static_argnums=(2,)) if self.rematerialize and train else Block
        train = train and not self.frozen_statistics
        size, stride, padding = self.stem
        x = conv(self.width, size, "conv1", stride, padding)(x)
        x = nn.relu(BatchNorm(name="bn1")(x, train))
        if not self.small_stem:
            x = cpu.max_pool(x)
        maps = []
        for name, (width, stride) in self.blocks.items():
            x = block(width, stride, self.bottleneck, name=name)(x, train)
            maps.append(x)
        return [maps[i] for i in indices]

    def pool(self, output: Array) -> Array:
        return output.mean(axis=(-3, -2), dtype=jnp.promote_types(output.dtype, jnp.float32))

    @classmethod
    def from_settings(cls, settings: Settings, image_size: int) -> Self:
        bottleneck, small = settings.name in _BOTTLENECK, settings.stem == "small"
        return cls(settings.depths, settings.width, bottleneck, small, settings.small_stem_padding)

    @classmethod
    def recognise(cls, tensors: Tensors, network: str) -> tuple[Keys, Keys, int]:
        stages = range(1, count_layers(tensors, "layer{}.0.conv1.weight", first=1) + 1)
        depths = tuple(count_layers(tensors, f"layer{i}.{{}}.conv1.weight") for i in stages)
        name = _name(depths, bottleneck="layer1.0.conv3.weight" in tensors)
        width, _, size, _ = tensors["conv1.weight"].shape
        keys = {"name": name, "depths": depths, "width": width}
        if size == 3:
            return keys | {"stem": "small"}, {"small_stem_padding": 1}, 32
        return keys, {}, 224

    def onnx(self, g: OnnxGraph, x: str, indices: Sequence[int]) -> list[str]:
        x = g("Relu", g.batch_norm(g.conv(x, "conv1", *self.stem[1:]), "bn1"))
        if not self.small_stem:
            x = g("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        maps = []
        for name, (_, stride) in self.blocks.items():
            y, strides = x, (1, stride, 1) if self.bottleneck else (stride, 1)
            for i, layer_stride in enumerate(strides, start=1):
                y = g.batch_norm(g.conv(y, f"{name}.conv{i}", layer_stride), f"{name}.bn{i}")
                y = g("Relu", y) if i < len(strides) else y
            if g.weights(f"{name}.downsample.0"):
                x = g.batch_norm(g.conv(x, f"{name}.downsample.0", stride), f"{name}.downsample.1")
            maps.append(x := g("Relu", g("Add", x, y)))
        return [g("Flatten", g("GlobalAveragePool", maps[i])) for i in indices]

    def timm_config(self) -> dict[str, Any]:
        if self.small_stem or self.width != 64 or len(self.depths) != 4:
            raise UserError(
                "timm builds a ResNet from a config only with the standard stem, a width of 64 and "
                "four stages. Leave out --format, and give --out=FILE.onnx or FILE.safetensors."
            )
        name = _name(self.depths, self.bottleneck)
        return {"architecture": name, "model_args": {"layers": list(self.depths)}}

    def torch_joining(self) -> list[str]:
        stages = ", ".join(f"model.layer{i + 1}" for i in range(len(self.depths)))
        return [
            "x, parts = model.maxpool(model.bn1(model.conv1(x)).relu()), []",
            f"for stage in [{stages}]:",
            "    x = stage(x)",
            "    parts.append(x.mean((2, 3)))",
            f"parts = parts[-{len(self.joined_blocks)}:]",
        ]

    def torch_lines(self) -> list[str]:
        block, width = "Bottleneck" if self.bottleneck else "BasicBlock", self.width
        stages = len(self.depths)
        lines = [f"from torchvision.models.resnet import {block}, ResNet"]
        lines.append(f"model = ResNet({block}, {[*self.depths, 1, 1, 1][:4]})")
        if self.small_stem or width != 64:
            size, stride, padding = self.stem
            arguments = f"3, {width}, {size}, {stride=}, {padding=}, bias=False"
            lines.append(f"model.conv1 = nn.Conv2d({arguments})")
        if self.small_stem:
            lines.append("model.maxpool = nn.Identity()")
        if width != 64:  # torchvision has no argument for it.
            lines.append(f"model.bn1, model.inplanes = nn.BatchNorm2d({width}), {width}")
        for i in range(0 if width != 64 else 4, stages):
            arguments = f"{block}, {width << i}, {self.depths[i]}, stride={2 if i else 1}"
            lines.append(f"model.layer{i + 1} = model._make_layer({arguments})")
        lines += [f"model.layer{i + 1} = nn.Identity()" for i in range(stages, 4)]
        if stages <= 4:
            return [*lines, "model.fc = nn.Identity()"]
        names = ["conv1", "bn1", "relu", "maxpool", *(f"layer{i + 1}" for i in range(stages))]
        return [
            *lines,
            "parts, model = model, nn.Sequential()  # torchvision's own pass stops after layer4.",
            f"for name in {names}:",
            "    model.add_module(name, getattr(parts, name))",
            "model.extend([parts.avgpool, nn.Flatten()])",
        ]
