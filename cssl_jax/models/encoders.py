"""The encoders that a config can name."""

import dataclasses
from typing import Any, Literal, Self

from cssl_jax.errors import UserError
from cssl_jax.fields import Count, Natural, Positive
from cssl_jax.models.resnet import ResNet
from cssl_jax.models.swin import Swin
from cssl_jax.models.vit import EPSILON, ViT

SIZE_KEYS = ("depths", "width", "heads", "patch_size")
SIZES = {
    "resnet18": ((2, 2, 2, 2), 64, 0, 0),
    "resnet34": ((3, 4, 6, 3), 64, 0, 0),
    "resnet50": ((3, 4, 6, 3), 64, 0, 0),
    "resnet101": ((3, 4, 23, 3), 64, 0, 0),
    "resnet152": ((3, 8, 36, 3), 64, 0, 0),
    "vit_tiny": ((12,), 192, 3, 16),
    "vit_small": ((12,), 384, 6, 16),
    "vit_base": ((12,), 768, 12, 16),
    "vit_large": ((24,), 1024, 16, 16),
    "swin_tiny": ((2, 2, 6, 2), 96, 3, 4),
}


@dataclasses.dataclass(frozen=True)
class EncoderSettings:
    """A size that is 0 or empty is that of the name. Widths and heads are the first stage's.

    What is `auto` is taken from the weights in `init_from`, before anything is built.
    """

    name: Literal[
        "resnet18",
        "resnet34",
        "resnet50",
        "resnet101",
        "resnet152",
        "vit_tiny",
        "vit_small",
        "vit_base",
        "vit_large",
        "swin_tiny",
        "auto",
    ] = "resnet18"
    init_from: str = ""
    depths: tuple[Count, ...] = ()
    width: Natural = 0
    stem: Literal["standard", "small"] = "standard"
    small_stem_padding: Natural = 1
    heads: Natural = 0
    patch_size: Natural = 0
    pooling: Literal["class_token", "mean", "auto"] = "class_token"
    positions: Literal["learned", "fixed"] = "learned"
    window: Natural = 0  # 0 for the last stage's whole grid: 7 at 224 px, and 6 at 192.
    layer_scale: bool = False
    registers: Natural = 0
    norm_epsilon: Positive = EPSILON
    network: str = ""  # Part of its name, where `init_from` holds several.

    @property
    def stride(self) -> int:
        """An image's side must be a multiple of it."""
        sized = self.with_sizes()
        is_swin = self.name.startswith("swin")
        return sized.patch_size << (len(sized.depths) - 1) if is_swin else sized.patch_size or 1

    def describe(self) -> str:
        patch = self.with_sizes().patch_size if self.name.startswith("vit") else 0
        return f"{self.name}/{patch}" if patch else self.name

    def completed(self, theirs: Self) -> Self:
        """With what is `auto` from a model's own settings. Any other key that was set holds."""
        pooling = theirs.pooling if self.pooling == "auto" else self.pooling
        if self.name != "auto":
            return dataclasses.replace(self, pooling=pooling)
        usual = vars(EncoderSettings())
        own = {key: value for key, value in vars(self).items() if value != usual[key]}
        own.update(name=theirs.name, stem=theirs.stem, pooling=pooling, init_from=self.init_from)
        return dataclasses.replace(theirs, **own)

    def with_sizes(self) -> Self:
        named = zip(SIZE_KEYS, SIZES[self.name], strict=True)
        sizes: dict[str, Any] = {key: getattr(self, key) or size for key, size in named}
        return dataclasses.replace(self, **sizes)

    def build(self, image_size: int) -> ResNet | ViT | Swin:
        depths, width, heads, patch = (getattr(self.with_sizes(), key) for key in SIZE_KEYS)
        if self.name.startswith("resnet"):
            bottleneck, small_stem = self.name not in ("resnet18", "resnet34"), self.stem == "small"
            return ResNet(depths, width, bottleneck, small_stem, self.small_stem_padding)

        _require_multiple("encoder.width", width, heads, "encoder.heads")
        if self.name.startswith("vit"):
            _require_multiple("The image size", image_size, patch, "encoder.patch_size")
            mean, fixed = self.pooling == "mean", self.positions == "fixed"
            own = self.layer_scale, self.registers, self.norm_epsilon
            return ViT(image_size, patch, sum(depths), width, heads, mean, fixed, *own)

        stride = self.stride
        _require_multiple("The image size", image_size, stride, "the last stage's stride")
        swin = Swin(image_size, patch, depths, width, heads, self.window or image_size // stride)
        for name, block in swin.blocks.items():
            grid, window = block.layout.grid, block.layout.window
            _require_multiple(f"The grid of {name}", grid, window, "encoder.window")
        return swin


def _require_multiple(what: str, value: int, factor: int, of: str) -> None:
    if value % factor:
        example = value + -value % factor
        raise UserError(
            f"{what} is {value}, but must be a multiple of {of}, {factor}, such as {example}."
        )
