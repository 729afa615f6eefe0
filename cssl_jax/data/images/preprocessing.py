"""The standard view of a whole image, which torchvision repeats to the pixel."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from PIL import Image

from cssl_jax.data.dataset import DataSettings
from cssl_jax.system import formats

_MAX_ENLARGED = 16_000_000  # Pixels. A strip of 1 × 100,000 would grow to 6.5 billion.
_REACH = 3  # When enlarging, bicubic weights reach less far than this.


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """`Resize(resize, BICUBIC)`, `CenterCrop(crop)`, `ToTensor()` and `Normalize(mean, std)`."""

    resize: int
    crop: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        return cls(round(data.image_size / data.test_crop), data.image_size, data.mean, data.std)

    def as_stored(self) -> dict[str, Any]:
        return dict(zip(formats.PREPROCESSING_KEYS, dataclasses.astuple(self), strict=True))

    def centre(self, image: Image.Image) -> np.ndarray:
        """uint8 [crop, crop, 3], from an RGB image."""
        width, height = (int(self.resize * side / min(image.size)) for side in image.size)
        left, top = (round((side - self.crop) / 2) for side in (width, height))
        box = left, top, left + self.crop, top + self.crop
        if width * height <= max(_MAX_ENLARGED, image.width * image.height):
            return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC).crop(box))
        scaled = np.reshape(box, (2, 2)) * image.size / (width, height)
        return np.asarray(_enlarged(image, scaled[0], scaled[1], self.crop))

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        mean, std = np.array([self.mean, self.std], np.float32)
        return (pixels.astype(np.float32) / 255 - mean) / std


def _enlarged(image: Image.Image, start: np.ndarray, end: np.ndarray, size: int) -> Image.Image:
    """Only the part between two corners. It is cut out first, as Pillow's boxes have 32 bits."""
    first = [max(math.floor(at) - _REACH, 0) for at in start]
    last = [min(math.ceil(at) + _REACH, side) for at, side in zip(end, image.size, strict=True)]
    part = image.crop((first[0], first[1], last[0], last[1]))
    return part.resize((size, size), Image.Resampling.BICUBIC, (*start - first, *end - first))
