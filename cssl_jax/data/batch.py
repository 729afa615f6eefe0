"""What the host hands to the devices."""

from typing import Any

from flax import struct


class Batch(struct.PyTreeNode):
    canvases: Any  # uint8 [image, side, side, 3]: each image stretched to a square.
    aspects: Any  # float32 [image]: width / height before stretching.
    labels: Any  # int32 [image]
    views: Any = None  # [view, image, size, size, 3], normalised; set on the device.
