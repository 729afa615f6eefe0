"""What the host hands to the devices: images stretched to square canvases, in batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from flax import struct
from PIL import Image

# The side to stretch an image to, or a function that cuts a square from it as it is shown.
Frame = int | Callable[[Image.Image], np.ndarray]


class Canvas(NamedTuple):
    pixels: np.ndarray  # uint8 [size, size, 3]
    aspect: float  # The image's width / height, before it was stretched to a square.


def to_canvas(image: Image.Image, size: Frame) -> Canvas:
    if callable(size):
        return Canvas(size(image.convert("RGB")), 1.0)
    square = image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)
    return Canvas(np.asarray(square), image.width / image.height)


class Batch(struct.PyTreeNode):
    """Images and their labels. `replace(views=...)` gives a copy with other views.

    Attributes:
        canvases: uint8 [image, side, side, 3].
        aspects: float32 [image]: width / height before stretching.
        labels: int32 [image], -1 for none.
        views: [view, image, height, width, 3], normalised. They are made on the device.
        features: In a single pass, the encoder's of each image as `embed` sees it, [image, dim].
        contents: In a single pass, uint32 [image]: a hash of each image, which decides its views.
        counted: In a single pass, bool [image]: False for the repeats that fill the last batch.
    """

    canvases: Any
    aspects: Any
    labels: Any
    views: Any = None
    features: Any = None
    contents: Any = None
    counted: Any = None
