"""From an image file to the pixels that a viewer shows, and from those to a square canvas."""

import contextlib
import functools
import io
import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from cssl_jax.errors import UserError

MAX_PIXELS = 120_000_000
# Pillow warns of damaged metadata, which a viewer passes over, and of sizes below our limit.
warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|JpegImagePlugin)")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_TURNS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Canvas(NamedTuple):
    pixels: np.ndarray  # uint8 [size, size, 3]
    aspect: float  # The image's width / height, before it was stretched to a square.


def decode(file: Path | bytes, size: int, name: str) -> Canvas:
    with _opened(file, name) as image:
        width, height = image.size
        image.draft(None, (size, size))  # A large JPEG then decodes at 1/2, 1/4 or 1/8.
        drafted, shown = image.size, as_shown(image)
        aspect = width / height if shown.size == drafted else height / width
        return Canvas(to_canvas(shown, size).pixels, aspect)


def decode_whole(file: Path) -> Image.Image:
    with _opened(file, str(file)) as image:
        return as_shown(image)


def to_canvas(image: Image.Image, size: int) -> Canvas:
    square = image.convert("RGB").resize((size, size), Image.Resampling.BICUBIC)
    return Canvas(np.asarray(square), image.width / image.height)


def as_shown(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit sRGB, and on white."""
    image.load()
    turn, profile = None, image.info.get("icc_profile")
    with contextlib.suppress(ValueError, SyntaxError, TypeError, struct.error):
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    # Pillow's own conversion would clip 16 bits at 255.
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("it has 32-bit pixels, whose range is unknown; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    transform = isinstance(profile, bytes) and _to_srgb(profile, image.mode)
    image = transform.apply(image) if transform else image.convert("RGB")
    return image if turn is None else image.transpose(turn)


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or is for other channels."""
    with contextlib.suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB"):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


@contextlib.contextmanager
def _opened(file: Path | bytes, name: str) -> Iterator[Image.Image]:
    too_large = f"{name} has more than {MAX_PIXELS:,} pixels. Shrink or remove it."
    try:
        # Given a path, Pillow maps a TIFF into memory, and then garbles one that is to be turned.
        stream = io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")
        with stream, Image.open(stream, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except UnidentifiedImageError:
        raise UserError(f"{name} is not an image of a known format. Repair or remove it.") from None
    except Exception as error:  # A decoder that meets damage can raise nearly anything.
        raise UserError(f"Cannot read the image {name}: {error}. Repair or remove it.") from error
