"""Images that belong to no data set: files as a user names them, and pictures in memory."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from cssl_jax.data.images.decode import as_shown, decode_whole
from cssl_jax.data.sources import manifests, walking
from cssl_jax.data.sources.listing import as_stored
from cssl_jax.errors import UserError, printable, some
from cssl_jax.system import paths

ImageLike = str | os.PathLike | Image.Image | np.ndarray


def find(path: Path, notes: list[str]) -> list[Path]:
    """A folder's images in natural order, a manifest's in that of its rows, or the one image."""
    remedy = "Give a folder of images, one image, or a CSV manifest."
    if path.is_dir():
        files = walking.Folder(path).files(deep=True)
        if unread := [file for file in files if walking.is_unread_photo(file)]:
            notes.append(
                f"Left out, as their format cannot be read: {len(unread):,} ({some(unread, 3)}). "
                "Convert them to JPEG."
            )
        if found := [path / file for file in files if walking.is_image(file)]:
            return found
        raise UserError(f"{printable(path)} holds no images. {notes[-1] if unread else remedy}")
    if not path.exists():
        raise UserError(f"{printable(path)} does not exist. {remedy}")
    if manifests.is_manifest(path.name):
        entries, root = manifests.parse(path, notes), path.parent
        return [root / as_stored(root, entry.path) for entry in entries]
    return [path]


def shown(image: ImageLike, name: str) -> Image.Image:
    """Upright and in RGB. `name` is for an error about an image that is not a file."""
    if isinstance(image, str | os.PathLike):
        return decode_whole(paths.locate(image))
    if isinstance(image, np.ndarray):
        image = _from_array(image, name)
    if not isinstance(image, Image.Image):
        raise UserError(
            f"{name} is of type {type(image).__name__}. Give a path, a PIL image or a NumPy array."
        )
    if not min(image.size):
        raise UserError(f"{name} has no pixels. Remove it.")
    try:
        return as_shown(image)
    except Exception as error:  # Pillow decodes a file only now, and can raise nearly anything.
        reason = printable(error) or type(error).__name__
        raise UserError(f"Cannot read {name}: {reason}. Repair or remove it.") from error


def _from_array(pixels: np.ndarray, name: str) -> Image.Image:
    has_layout = pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,), (3,), (4,))
    if pixels.dtype != np.uint8 or not has_layout or not pixels.size:
        raise UserError(
            f"{name} is {pixels.dtype} {list(pixels.shape)}. Give uint8 from 0 to 255, as "
            "[height, width] or as [height, width, channel] with 1, 3 or 4 channels."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
