"""From an image file to the pixels that a viewer shows, and from those to a square canvas."""

import contextlib
import functools
import io
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from cssl_jax.data.batch import Canvas, Frame, to_canvas
from cssl_jax.errors import UserError, printable

MAX_PIXELS = 120_000_000
MAX_SIDE = 1_000_000  # A resize takes memory for each pixel of a side, however thin the image.

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_END_OF_JPEG = b"\xff\xd9"
_TURNS = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(file: Path | bytes, size: Frame, name: str) -> Canvas:
    with _opened(file, name) as image:
        if callable(size):
            return to_canvas(as_shown(image), size)
        width, height = image.size
        image.draft(None, (size, size))  # A large JPEG then decodes at 1/2, 1/4 or 1/8.
        shown = as_shown(image)
        aspect = height / width if _orientation(image) >= 5 else width / height
        return Canvas(to_canvas(shown, size).pixels, aspect)


def verify(file: Path | bytes, name: str) -> None:
    """Raises for any damage that the format lets one see."""
    decode(file, 8, name)
    with _opened(file, name) as image:
        if isinstance(image, JpegImageFile) and image.fp:
            # A download that broke off can leave zeros in place of the rest, and they decode.
            scans = image.fp.read()
            if scans.endswith(bytes(64)) and _END_OF_JPEG not in scans:
                raise ValueError("it breaks off, and ends in zeros")
        image.verify()  # Decoding does not look at a PNG's checksums.


def decode_whole(file: Path) -> Image.Image:
    with _opened(file, str(file)) as image:
        return as_shown(image)


def as_shown(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit sRGB, and on white."""
    image.load()
    turn, profile = _TURNS.get(_orientation(image)), image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        image = _with_8_bits(image)
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, mode)):
        image = transform.apply(image.convert(mode))
    image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def _orientation(image: Image.Image) -> int:
    """What is left to do to a loaded image: Pillow turns a TIFF itself."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, OSError, struct.error):
        if (found := image.getexif().get(ExifTags.Base.Orientation, 1)) in _TURNS:
            return found
    return 1


def _with_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deeper grey at 255."""
    if not image.mode.startswith("I;16") and (image.mode, image.format) != ("I", "PPM"):
        raise ValueError("the range of its pixels is unknown; save it with 8 or 16 unsigned bits")
    tags, deep = getattr(image, "tag_v2", {}), np.asarray(image)
    white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    grey = np.round(deep * np.float32(255 / white)).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white.
        grey = 255 - grey
    if "transparency" in image.info:
        grey[deep == image.info["transparency"]] = 255
    return Image.fromarray(grey)


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged, is for other channels, or is sRGB under any name."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
    colours = np.moveaxis(np.mgrid[:256:51, :256:51, :256:51], 0, -1).reshape(1, -1, 3)
    probe = Image.fromarray(colours.astype(np.uint8)).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if abs(change).max() > 1 else None


@contextlib.contextmanager
def _opened(file: Path | bytes, name: str) -> Iterator[Image.Image]:
    name = printable(name)
    too_large = f"{name} has more than {MAX_PIXELS:,} pixels. Shrink or remove it."
    try:
        # Given a path, Pillow maps a TIFF into memory, and then garbles one that is to be turned.
        stream = io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")
        with stream, Image.open(stream, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_SIDE:
                too_large = f"{name} has a side of more than {MAX_SIDE:,} pixels. Cut or remove it."
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except UnidentifiedImageError:
        raise UserError(f"{name} is not an image of a known format. Repair or remove it.") from None
    except Exception as error:  # A decoder that meets damage can raise nearly anything.
        reason = printable(error) or type(error).__name__  # A MemoryError has no words.
        raise UserError(f"Cannot read the image {name}: {reason}. Repair or remove it.") from error
