"""The Swin transformer (Liu et al., 2021), with timm's structure and layer names."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import numpy as np
from jax import Array

from cssl_jax.models.base import Keys, Settings, count_layers, require_multiple, resize_grid
from cssl_jax.models.layers import OnnxGraph, Tensors, layer_norm, transformer_linear
from cssl_jax.models.transformer import Block, BlockShape, Layout, Replaced, Transformer, onnx_block

EPSILON = 1e-5
_BIASES = "attn.relative_position_bias_table"


class Swin(Transformer):
    """Each stage halves the grid and doubles the width. Only the last block ends in a norm."""

    depths: tuple[int, ...]
    window: int

    variants: ClassVar = {"swin_tiny": ((2, 2, 6, 2), 96, 3, 4)}
    architectures = r"swin_[a-z]+_patch.*"
    honoured_fields: ClassVar = {"window_size": "window"}
    harmless_fields = "patch_size|embed_dim|depths|num_heads"
    fixed_fields: ClassVar = {"global_pool": "avg", "mlp_ratio": 4, "qkv_bias": True}
    marks = (f"layers.0.blocks.0.{_BIASES}",)
    other_names: ClassVar = {r".*\.(relative_position_index|attn_mask)$": ""}  # Constants.
    last_layer = "head.fc"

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
    def forward_intermediates(
        self,
        x: Array,
        train: bool,
        indices: Sequence[int],
        replaced: Replaced | None = None,
        kept: Array | None = None,
    ) -> list[Array]:
        x = self.embed_patches(x)
        x = layer_norm("patch_embed.norm", EPSILON)(x)
        x = replaced(x) if replaced else x
        block = nn.remat(Block) if self.rematerialize and train else Block
        outputs = []
        for i, (name, shape) in enumerate(self.blocks.items()):
            if x.shape[-1] != shape.width:
                x = Merging(shape.layout.grid, name=name.replace("blocks.0", "downsample"))(x)
            x = block(shape, EPSILON, name=name)(x, None if kept is None else kept[i])
            outputs.append(x)
        outputs[-1] = layer_norm("norm", EPSILON)(x)
        return [outputs[i] for i in indices]

    def pool(self, output: Array) -> Array:
        return output.mean(axis=-2)

    @classmethod
    def from_settings(cls, settings: Settings, image_size: int) -> Self:
        patch, width, heads = settings.patch_size, settings.width, settings.heads
        stride = patch << (len(settings.depths) - 1)
        require_multiple("The image size", image_size, stride, "the last stage's stride")
        window = settings.window or image_size // stride
        swin = cls(image_size, patch, width, heads, settings.depths, window)
        for name, block in swin.blocks.items():
            grid, window = block.layout.grid, block.layout.window
            require_multiple(f"The grid of {name}", grid, window, "encoder.window")
        return swin

    @classmethod
    def recognise(cls, tensors: Tensors, network: str) -> tuple[Keys, Keys, int]:
        width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
        stages = range(count_layers(tensors, "layers.{}.blocks.0.norm1.weight"))
        depths = tuple(count_layers(tensors, f"layers.{i}.blocks.{{}}.{_BIASES}") for i in stages)
        keys = {"name": "swin_tiny", "depths": depths, "width": width, "patch_size": patch}
        return keys | {"heads": tensors[cls.marks[0]].shape[1]}, {}, 224

    @classmethod
    def with_defaults(cls, architecture: str, fields: dict[str, Any]) -> dict[str, Any]:
        return {"window_size": 12 if "window12" in architecture else 7} | fields

    def resize(self, tensors: Tensors) -> Tensors:
        tensors = dict(tensors)
        for block, shape in self.blocks.items():
            if (name := f"{block}.{_BIASES}") in tensors:
                tensors[name] = resize_grid(tensors[name], 2 * shape.layout.window - 1)
        return tensors

    def onnx(self, g: OnnxGraph, x: str, indices: Sequence[int]) -> list[str]:
        x = g.layer_norm(self.onnx_patches(g, x), "patch_embed.norm", EPSILON)
        outputs = []
        for name, shape in self.blocks.items():
            if name.endswith(".blocks.0") and shape.width > self.width:
                grid, merging = shape.layout.grid, name.replace("blocks.0", "downsample")
                order = np.arange(4 * grid**2).reshape(grid, 2, grid, 2).transpose(0, 2, 3, 1)
                x = g("Gather", x, order.ravel(), axis=1)
                x = g("Reshape", x, [0, grid**2, 2 * shape.width])
                x = g.linear(g.layer_norm(x, f"{merging}.norm", EPSILON), f"{merging}.reduction")
            outputs.append(x := onnx_block(g, x, name, Block(shape, EPSILON, parent=None)))
        outputs[-1] = g.layer_norm(x, "norm", EPSILON)
        return [g("ReduceMean", outputs[i], axes=[1], keepdims=0) for i in indices]

    def timm_config(self) -> dict[str, Any]:
        heads = [self.heads << stage for stage in range(len(self.depths))]
        stages = {"depths": list(self.depths), "num_heads": heads, "window_size": self.window}
        architecture = "swin_tiny_patch4_window7_224"
        return {"architecture": architecture, "model_args": self.timm_sizes | stages}

    def torch_joining(self) -> list[str]:
        count = len(self.joined_blocks)
        return [
            f"maps = model.forward_intermediates(x, {count}, norm=True, intermediates_only=True)",
            "parts = [each.mean((2, 3)) for each in maps]",
        ]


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
