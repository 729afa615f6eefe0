"""What the host hands to the devices: images stretched to square canvases, in batches."""

from typing import Any, NamedTuple

import numpy as np
from flax import struct
from PIL import Image


class Canvas(NamedTuple):
    pixels: np.ndarray  # uint8 [size, size, 3]
    aspect: float  # The image's width / height, before it was stretched to a square.


def to_canvas(image: Image.Image, size: int) -> Canvas:
    square = image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)
    return Canvas(np.asarray(square), image.width / image.height)


class Batch(struct.PyTreeNode):
    """Images and their labels. `replace(views=...)` gives a copy with other views.

    Attributes:
        canvases: uint8 [image, side, side, 3].
        aspects: float32 [image]: width / height before stretching.
        labels: int32 [image], -1 for none.
        views: [view, image, height, width, 3], normalised. They are made on the device.
    """

    canvases: Any
    aspects: Any
    labels: Any
    views: Any = None
