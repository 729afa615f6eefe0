"""Images that belong to no data set: files as a user names them, and pictures in memory."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from cssl_jax.data.dataset import DataSettings
from cssl_jax.data.images import pixels
from cssl_jax.data.images.decode import as_shown, decode_whole
from cssl_jax.data.images.pixels import Findings, Reading
from cssl_jax.data.sources import layouts, manifests, walking
from cssl_jax.data.sources.listing import Listing, as_stored
from cssl_jax.errors import UserError, printable
from cssl_jax.system import paths


class Packed(NamedTuple):
    """An image in a shard."""

    name: str
    content: Callable[[], bytes]

    def __str__(self) -> str:
        return self.name


ImageLike = str | os.PathLike | Image.Image | np.ndarray | Packed


def find(path: Path, settings: DataSettings, notes: list[str]) -> list[Path] | list[Packed]:
    """A folder's images in natural order, a manifest's or shards' in theirs, or the one image."""
    remedy = "Give a folder of images or shards, one image, or a CSV manifest."
    if path.is_dir():
        top = walking.Folder(path, dataclasses.replace(settings, labels="auto"))
        for layout, files in layouts.shards_in(top).items():
            notes += layouts.left_out(top, {*files}, images_too=True)
            return _packed(path, layout, files)
        notes += [note for note in layouts.left_out(top) if not note.startswith("Not read")]
        if found := [path / file for file in top.images(deep=True)]:
            return found
        raise UserError(f"{printable(path)} holds no images. {notes[-1] if notes else remedy}")
    if not path.exists():
        raise UserError(f"{printable(path)} does not exist. {remedy}")
    if manifests.is_manifest(path.name):
        entries, root = manifests.parse(path, notes, settings), path.parent
        return [root / as_stored(root, entry.path) for entry in entries]
    if layout := layouts.shard_layout(path.name):
        return _packed(path.parent, layout, [path.name])
    return [path]


def _packed(root: Path, layout: str, shards: Sequence[str]) -> list[Packed]:
    found = layouts.packed(listing := Listing(root), layout, shards)
    assert listing.unpack
    return [Packed(str(root / e.path), functools.partial(listing.unpack, e.path)) for e in found]


def named(name: str, shard: Callable[[Path], dict[str, Packed]]) -> Path | Packed:
    """The image that `find` gave this name. `shard` is `in_shard`, best with a cache."""
    path = paths.locate(name)
    for parent in path.parents:
        if layouts.shard_layout(parent.name) and parent.is_file():
            return shard(parent).get(name, path)
    return path


def in_shard(file: Path, settings: DataSettings) -> dict[str, Packed]:
    return {each.name: each for each in find(file, settings, []) if isinstance(each, Packed)}


def shown(image: ImageLike, name: str, reading: Reading, found: Findings) -> Image.Image:
    """Upright and in RGB. `name` is for an error about an image that is not a file."""
    if isinstance(image, Packed):
        return decode_whole(image.content(), reading, found, image.name)
    if isinstance(image, str | os.PathLike):
        return decode_whole(paths.locate(image), reading, found)
    if isinstance(image, np.ndarray):
        _check_array(image, name, reading)
    elif not isinstance(image, Image.Image):
        raise UserError(
            f"{name} is of type {type(image).__name__}. Give a path, a PIL image or a NumPy array."
        )
    elif not min(image.size):
        raise UserError(f"{name} has no pixels. Remove it.")
    try:
        if isinstance(image, np.ndarray) and (image.dtype != np.uint8 or reading.bands):
            image = pixels.picture(np.atleast_3d(image), reading, found, last_is_alpha=True)
            reading = dataclasses.replace(reading, bands=())
        elif isinstance(image, np.ndarray):
            image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
        return as_shown(image, reading, found)
    except UserError as error:
        raise UserError(f"{name} {error}") from None
    except Exception as error:  # Pillow decodes a file only now, and can raise nearly anything.
        reason = printable(error) or type(error).__name__
        raise UserError(f"Cannot read {name}: {reason}. Repair or remove it.") from error


def _check_array(values: np.ndarray, name: str, reading: Reading) -> None:
    """Other types and more bands are taken where the run has a range or bands for them."""
    has_bands = values.shape[2:] in ((), (1,), (3,), (4,)) or (reading.bands and values.ndim == 3)
    has_type = values.dtype == np.uint8 or (reading.range and values.dtype.kind in "iuf")
    if values.ndim < 2 or not (has_bands and has_type and values.size):
        raise UserError(
            f"{name} is {values.dtype} {list(values.shape)}. Give uint8 from 0 to 255, as "
            "[height, width] or as [height, width, channel] with 1, 3 or 4 channels."
        )
