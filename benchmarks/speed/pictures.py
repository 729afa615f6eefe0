"""Images to time with."""

import numpy as np
from PIL import Image


def picture(seed: int, width: int, height: int) -> np.ndarray:
    """Patches of colour with some grain. At 500 × 375 its JPEG is about as large as ImageNet's."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (height // 8, width // 8, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return (smooth + rng.integers(-16, 17, smooth.shape)).clip(0, 255).astype(np.uint8)
