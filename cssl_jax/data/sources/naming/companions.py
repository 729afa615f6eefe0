"""Masks and their like, which lie beside the images and are none."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import Image

from cssl_jax.data.images import formats
from cssl_jax.data.sources.naming import names

_MOST_SIBLINGS = 8  # Among more folders, `mask` is a class.
_MOST_COLOURS = 32
_HINT = re.compile("mask|label|seg|ann|manual|gt|trimap|thumb|groundtruth", re.IGNORECASE)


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
    twins = {name for name in filter(names.mentions_masks, folders) if _has_twin(name, folders)}
    named = {name for name in folders if name in twins or names.speaks_of_masks(name)}
    others = [name for name in folders if name not in named]
    if not (others or has_images) or len(others) > _MOST_SIBLINGS:
        return set()
    is_beside_images = len(others) <= 2 and any(map(names.holds_images, others))
    are_no_classes = has_images or is_beside_images or len(names.splits(others)) > 1
    found = {name for name in named if are_no_classes or name in twins or "truth" in name.lower()}
    # The rest could be classes, so pixels decide: masks are flat, and what they mask is not.
    doubtful = [name for name in folders if name not in found and names.mentions_masks(name)]
    flat = {name for name in doubtful if _is_flat(example(name))}
    rest = (name for name in others if name not in flat)
    return found | flat if flat and {_is_flat(example(name)) for name in rest} == {False} else found


def _has_twin(name: str, folders: Sequence[str]) -> bool:
    """Among classes, `mask` and `image` may both be one."""
    if len(names.words(name)) == 1:
        return False
    return any(names.are_twins(name, other) for other in folders if other != name)


def _is_flat(file: Path | None) -> bool:
    """It has few colours, or is black and white but for the ripples of JPEG."""
    with contextlib.suppress(Exception):  # It is named later, if it is read as an image.
        assert file
        with file.open("rb") as stream, Image.open(stream) as image:
            formats.check_sides(*image.size)
            if image.getcolors(_MOST_COLOURS):
                return True
            counts = image.convert("L").histogram()
            return image.format == "JPEG" and sum(counts[16:-16]) < 0.02 * sum(counts)
    return False
