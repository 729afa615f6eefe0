"""From an image of any size to a square: stretched for training, or cropped as torchvision does."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from cssl_jax.data.settings import DataSettings
from cssl_jax.system import formats

_MAX_ENLARGED = 16_000_000  # Pixels. A strip of 1 × 100,000 would grow to 6.5 billion.
_REACH = 3  # When enlarging, bicubic weights reach less far than this.

# The side to stretch an image to, or a function that cuts a square from it as it is shown.
Frame = int | Callable[[Image.Image], np.ndarray]


class Canvas(NamedTuple):
    pixels: np.ndarray  # uint8 [size, size, 3]
    aspect: float  # The image's width / height, before it was stretched to a square.


def to_canvas(image: Image.Image, frame: Frame) -> Canvas:
    if callable(frame):
        return Canvas(frame(image.convert("RGB")), 1.0)
    square = image.convert("RGB").resize((frame, frame), Image.Resampling.BICUBIC)
    return Canvas(np.asarray(square), image.width / image.height)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """`Resize(resize, interpolation)`, `CenterCrop(crop)`, `ToTensor()`, `Normalize(mean, std)`."""

    resize: int | tuple[int, int]  # The shorter side, or both.
    crop: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str = "bicubic"

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        side = round(data.image_size / data.test_crop)
        resize = (side, side) if data.fit == "stretch" else side
        interpolation = cls.interpolation if data.interpolation == "auto" else data.interpolation
        return cls(resize, data.image_size, data.mean, data.std, interpolation)

    def as_stored(self) -> dict[str, Any]:
        *values, interpolation = dataclasses.astuple(self)
        other = {formats.INTERPOLATION: interpolation} if interpolation != "bicubic" else {}
        return dict(zip(formats.PREPROCESSING_KEYS, values, strict=True)) | other

    def centre(self, image: Image.Image) -> np.ndarray:
        """uint8 [crop, crop, 3], from an RGB image."""
        if isinstance(self.resize, tuple):
            width, height = self.resize
        else:
            width, height = (int(self.resize * side / min(image.size)) for side in image.size)
        left, top = (round((side - self.crop) / 2) for side in (width, height))
        box = left, top, left + self.crop, top + self.crop
        kernel = Image.Resampling[self.interpolation.upper()]
        if width * height <= max(_MAX_ENLARGED, image.width * image.height):
            return np.asarray(image.resize((width, height), kernel).crop(box))
        scaled = np.reshape(box, (2, 2)) * image.size / (width, height)
        return np.asarray(_enlarged(image, scaled[0], scaled[1], self.crop, kernel))


def _enlarged(
    image: Image.Image, start: np.ndarray, end: np.ndarray, size: int, kernel: Image.Resampling
) -> Image.Image:
    """Only the part between two corners. It is cut out first, as Pillow's boxes have 32 bits."""
    first = [max(math.floor(at) - _REACH, 0) for at in start]
    last = [min(math.ceil(at) + _REACH, side) for at, side in zip(end, image.size, strict=True)]
    part = image.crop((first[0], first[1], last[0], last[1]))
    return part.resize((size, size), kernel, (*start - first, *end - first))
