"""From an image file to a canvas: a square of RGB pixels that is ready to be cropped."""

from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from cssl_jax.errors import UserError


class Canvas(NamedTuple):
    pixels: np.ndarray  # uint8 [size, size, 3]
    aspect: float  # The image's width / height, before it was stretched to a square.


def decode(file: Path | IO[bytes], size: int, name: str) -> Canvas:
    try:
        # Given a path, Pillow maps a TIFF into memory, and then garbles one that is to be turned.
        stream = file.open("rb") if isinstance(file, Path) else file
        with stream, Image.open(stream) as image:
            width, height = image.size
            image.draft(None, (size, size))  # A large JPEG then decodes at 1/2, 1/4 or 1/8.
            drafted = image.size
            ImageOps.exif_transpose(image, in_place=True)
            aspect = width / height if image.size == drafted else height / width
            return Canvas(to_canvas(image, size).pixels, aspect)
    except UnidentifiedImageError:
        raise UserError(f"{name} is not an image of a known format. Repair or remove it.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read the image {name}: {error}\nRepair or remove it.") from error


def to_canvas(image: Image.Image, size: int) -> Canvas:
    square = _rgb(image).resize((size, size), Image.Resampling.BICUBIC)
    return Canvas(np.asarray(square), image.width / image.height)


def _rgb(image: Image.Image) -> Image.Image:
    # Pillow's own conversion would clip 16 bits at 255.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("it has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
