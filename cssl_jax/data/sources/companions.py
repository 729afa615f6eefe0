"""Masks and their like, which lie beside the images and are none."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image

from cssl_jax.data.sources import names

_MOST_SIBLINGS = 8  # Among more folders, `mask` is a class.
_MOST_COLOURS = 32
_HINT = re.compile("mask|label|seg|annot|gt|trimap|thumb|groundtruth", re.IGNORECASE)


def among_files(images: Sequence[str]) -> set[str]:
    """Those whose name is that of another, with a word such as `mask`."""
    if not any(map(_HINT.search, images)):
        return set()
    pairs = {name: names.pairing(name.rpartition(".")[0]) for name in images}
    originals = {words for is_mask, words in pairs.values() if not is_mask}
    return {name for name, (is_mask, words) in pairs.items() if is_mask and words in originals}


def among_folders(
    folders: Sequence[str], has_images: bool, example: Callable[[str], Path | None]
) -> set[str]:
    """`has_images` is about their parent, and `example` gives an image of one of them."""
    named = [*filter(names.speaks_of_masks, folders)]
    others = [name for name in folders if name not in named]
    if not named or not (others or has_images) or len(others) > _MOST_SIBLINGS:
        return set()
    if has_images or any(map(names.holds_images, others)) or len(names.splits(others)) > 1:
        return set(named)
    return {name for name in named if "truth" in name.lower() or _is_flat(example(name))}


def _is_flat(file: Path | None) -> bool:
    with contextlib.suppress(Exception):  # It is named later, if it is read as an image.
        assert file
        with file.open("rb") as stream, Image.open(stream) as image:
            return image.width * image.height < 10**8 and bool(image.getcolors(_MOST_COLOURS))
    return False
