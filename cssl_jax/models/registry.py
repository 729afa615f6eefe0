"""The model families, and the encoders that a config can name."""

import dataclasses
from typing import Any, Literal, Self

from cssl_jax.models import clip, convnext, dinov3, resnet, siglip, swin, vit
from cssl_jax.models.base import Backbone, Settings

# Of two families whose `marks` a model has, it belongs to the later one.
FAMILIES: tuple[type[Backbone], ...] = (
    resnet.ResNet,
    vit.ViT,
    swin.Swin,
    clip.CLIP,
    siglip.SigLIP,
    dinov3.DINOv3,
    convnext.ConvNeXt,
)
BY_NAME = {name: family for family in FAMILIES for name in family.variants}
SIZE_KEYS = ("depths", "width", "heads", "patch_size")
# A name says nothing of these, so a pretrained model fills them in under any name.
_UNNAMED = {"norm_epsilon", "small_stem_padding", "activation", "layer_scale", "registers"}
_UNNAMED |= {"mlp_width", "gated_mlp", "projection", "stage_widths"}


@dataclasses.dataclass(frozen=True)
class EncoderSettings(Settings):
    """The keys `encoder.*`, with the names that the families offer."""

    name: Literal[*BY_NAME, "auto"] = "resnet18"  # type: ignore[valid-type]

    @property
    def family(self) -> type[Backbone]:
        return BY_NAME[self.name]

    def describe(self) -> str:
        patch = self.with_sizes().patch_size
        return f"{self.name}/{patch}" if patch and self.family.has_attention else self.name

    def with_sizes(self) -> Self:
        named = zip(SIZE_KEYS, self.family.variants[self.name], strict=True)
        sizes: dict[str, Any] = {key: getattr(self, key) or size for key, size in named}
        return dataclasses.replace(self, **sizes)

    def build(self, image_size: int) -> Backbone:
        return self.family.from_settings(self.with_sizes(), image_size)

    def completed(self, theirs: Self) -> Self:
        """With what is `auto` from a model's own settings. Any other key that was set holds."""
        pooling = theirs.pooling if self.pooling == "auto" else self.pooling
        usual = vars(EncoderSettings())
        own = {key: value for key, value in vars(self).items() if value != usual[key]}
        if self.name != "auto":
            taken = {key: vars(theirs)[key] for key in _UNNAMED - own.keys() if self.init_from}
            return dataclasses.replace(self, pooling=pooling, **taken)
        own.update(name=theirs.name, stem=theirs.stem, pooling=pooling, init_from=self.init_from)
        return dataclasses.replace(theirs, **own)
