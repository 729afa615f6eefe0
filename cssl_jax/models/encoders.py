"""The encoders that a config can name."""

import dataclasses
from typing import Literal

from cssl_jax.models.resnet import ResNet
from cssl_jax.settings import Count, Natural

_DEPTHS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}


@dataclasses.dataclass(frozen=True)
class EncoderSettings:
    name: Literal["resnet18", "resnet34", "resnet50"] = "resnet18"
    depths: tuple[Count, ...] = ()  # Blocks per stage; empty for those of the name.
    width: Natural = 0  # Channels of the first stage; 0 for those of the name.
    stem: Literal["standard", "small"] = "standard"
    small_stem_padding: Natural = 1

    def build(self) -> ResNet:
        return ResNet(
            depths=self.depths or _DEPTHS[self.name],
            width=self.width or 64,
            bottleneck=self.name == "resnet50",
            small_stem=self.stem == "small",
            small_stem_padding=self.small_stem_padding,
        )
