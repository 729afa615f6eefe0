"""Which images are copies of one photo, or frames of one film, by their names."""

import collections
import posixpath
import re
from collections.abc import Sequence

import numpy as np

from cssl_jax.data.sources.naming import names
from cssl_jax.errors import number_of

# Roboflow's hash, and the endings of augmented copies and of frames. Any may follow another.
_ENDINGS = re.compile(
    r"(?<=[^/])(?:(?:_[a-z]{3,4})?\.rf\.[0-9a-f]{4,}"
    r"|[ _-]+(?:aug(?:mented|mentation)?|copy|flip(?:ped)?|rot(?:ated)?|frame)[ _-]*\(?\d*\)?)+$",
    re.IGNORECASE,
)
_START = re.compile(r"(?<![^/])aug(?:mented)?[_-](?:\d+[_-](?=.))?", re.IGNORECASE)
_FILM = re.compile(r"(?<=[^/])/frame[ _-]*\d+$", re.IGNORECASE)  # A folder for each film.


def groups(
    paths: Sequence[str], labels: Sequence[int], given: Sequence[str], notes: list[str]
) -> np.ndarray | None:
    """A number for each image, from its `given` group or its name. None if all are alone."""
    originals = [*map(_original, paths)]
    of_class = collections.Counter(label for label, _ in {*zip(labels, originals, strict=True)})
    keys = []
    for path, label, original, group in zip(paths, labels, originals, given, strict=True):
        # A whole class may be one film, but is no one photo: `leaf_rot_7` only counts its images.
        is_alone = of_class[label] == 1 and "frame" not in posixpath.basename(path).lower()
        keys.append(f"/{group}" if group else path if is_alone else original)
    numbers: dict[str, int] = {}
    found = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
    if len(numbers) == len(keys):
        return None
    by = "the column group" if any(given) else "their names"
    notes.append(
        f"By {by}, the {len(keys):,} images are {number_of(len(numbers), 'group')} of copies or "
        "frames. What is held out keeps a group together."
    )
    return found


def _original(path: str) -> str:
    stem = posixpath.splitext(path)[0]
    if len([part for part in stem.split("/")[:-1] if not names.split(part)[0]]) > 1:
        stem = _FILM.sub("", stem)  # Not a class's own folder.
    return _START.sub("", _ENDINGS.sub("", stem))
