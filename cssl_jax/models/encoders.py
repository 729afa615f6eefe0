"""The encoders that a config can name."""

import dataclasses
from typing import Any, Literal, Self

from cssl_jax.errors import UserError
from cssl_jax.fields import Count, Natural
from cssl_jax.models.resnet import ResNet
from cssl_jax.models.swin import Swin
from cssl_jax.models.vit import ViT

SIZE_KEYS = ("depths", "width", "heads", "patch_size")
SIZES = {
    "resnet18": ((2, 2, 2, 2), 64, 0, 0),
    "resnet34": ((3, 4, 6, 3), 64, 0, 0),
    "resnet50": ((3, 4, 6, 3), 64, 0, 0),
    "vit_tiny": ((12,), 192, 3, 16),
    "vit_small": ((12,), 384, 6, 16),
    "vit_base": ((12,), 768, 12, 16),
    "swin_tiny": ((2, 2, 6, 2), 96, 3, 4),
}


@dataclasses.dataclass(frozen=True)
class EncoderSettings:
    """A size that is 0 or empty is that of the name. Widths and heads are the first stage's."""

    name: Literal[
        "resnet18", "resnet34", "resnet50", "vit_tiny", "vit_small", "vit_base", "swin_tiny"
    ] = "resnet18"
    init_from: str = ""
    depths: tuple[Count, ...] = ()
    width: Natural = 0
    stem: Literal["standard", "small"] = "standard"
    small_stem_padding: Natural = 1
    heads: Natural = 0
    patch_size: Natural = 0
    pooling: Literal["class_token", "mean"] = "class_token"
    positions: Literal["learned", "fixed"] = "learned"
    window: Natural = 0  # 0 for the last stage's whole grid: 7 at 224 px, and 6 at 192.

    def with_sizes(self) -> Self:
        named = zip(SIZE_KEYS, SIZES[self.name], strict=True)
        sizes: dict[str, Any] = {key: getattr(self, key) or size for key, size in named}
        return dataclasses.replace(self, **sizes)

    def build(self, image_size: int) -> ResNet | ViT | Swin:
        depths, width, heads, patch = (getattr(self.with_sizes(), key) for key in SIZE_KEYS)
        if self.name.startswith("resnet"):
            bottleneck, small_stem = self.name == "resnet50", self.stem == "small"
            return ResNet(depths, width, bottleneck, small_stem, self.small_stem_padding)

        _require_multiple("encoder.width", width, heads, "encoder.heads")
        if self.name.startswith("vit"):
            _require_multiple("The image size", image_size, patch, "encoder.patch_size")
            mean, fixed = self.pooling == "mean", self.positions == "fixed"
            return ViT(image_size, patch, sum(depths), width, heads, mean, fixed)

        stride = patch << (len(depths) - 1)
        _require_multiple("The image size", image_size, stride, "the last stage's stride")
        swin = Swin(image_size, patch, depths, width, heads, self.window or image_size // stride)
        for name, block in swin.blocks.items():
            grid, window = block.layout.grid, block.layout.window
            _require_multiple(f"The grid of {name}", grid, window, "encoder.window")
        return swin


def _require_multiple(what: str, value: int, factor: int, of: str) -> None:
    if value % factor:
        raise UserError(f"{what} is {value}, but must be a multiple of {of}, {factor}.")
