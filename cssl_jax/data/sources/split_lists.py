"""The layout `lists`: train.txt, val.txt and the like, with an image and perhaps a label a line."""

import collections
import posixpath
import re
from collections.abc import Iterator

from cssl_jax.data.sources import names, text_files, walking
from cssl_jax.data.sources.entries import Entry
from cssl_jax.data.sources.finder import Finder
from cssl_jax.data.sources.listing import composed
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import some

_NAME = re.compile(
    r"(train|trainval|training|test|testing|val|valid|validation)"
    r"(?:[_ -]?(?:list|files|images|set|split|annotations|labels?|gt))*"
    r"[_ -]?(\d{0,4})\.(?:txt|lst)",
    re.IGNORECASE,
)
_BY_NUMBER = "train_test_split.txt"  # CUB's, with the paths of those numbers in images.txt.
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_MOST_WORDS = 12


def files(top: Folder) -> list[str]:
    found = {file: posixpath.basename(file) for file in top.visible_others()}
    return [file for file, name in found.items() if _NAME.fullmatch(name) or name == _BY_NUMBER]


def read(top: Folder, finder: Finder, notes: list[str]) -> dict[str, list[Entry]]:
    """By file, the lists of one split. Of several, such as folds, the one with the most images."""
    sets: dict[tuple, dict[str, list[Entry]]] = collections.defaultdict(dict)
    gone = {}
    for file in files(top):
        *above, name = file.split("/")
        lines = [*(_by_number(top, file) if name == _BY_NUMBER else _lines(top, file))]
        said = [_entry(line, file, split, finder) for line, split in lines]
        found = [*filter(None, said)]
        if found and 2 * len(found) >= min(len(lines), len(finder.placed)):
            fold = (match := _NAME.fullmatch(name)) and len(match[2]) < 4 and match[2]
            sets[*(part for part in above if not names.split(part)[0]), fold or ""][file] = found
            gone[file] = [line for (line, _), entry in zip(lines, said, strict=True) if not entry]
    if not sets:
        return {}
    chosen = max(
        sets.values(), key=lambda own: len({e.path for each in own.values() for e in each})
    )
    kinds = {file: names.words(posixpath.basename(file))[0] for file in chosen}
    if "train" in kinds.values():
        chosen = {file: found for file, found in chosen.items() if kinds[file] != "trainval"}
    notes += [
        f"{file} names images that are not there ({len(gone[file]):,}): {some(gone[file], 3)}."
        for file in chosen
        if gone[file]
    ]
    return chosen


def _lines(top: Folder, file: str) -> Iterator[tuple[str, str]]:
    """Each with the file's split."""
    match = _NAME.fullmatch(posixpath.basename(file))
    for line in re.split(r"\r\n|\r|\n", text_files.read(top.path / file, [])):
        if (line := line.strip()) and not line.startswith("#"):
            yield line, names.split(match[1].lower())[0] if match else ""


def _by_number(top: Folder, file: str) -> Iterator[tuple[str, str]]:
    if (other := file.removesuffix(_BY_NUMBER) + "images.txt") in top.others():
        paths = dict(line.partition(" ")[::2] for line, _ in _lines(top, other))
        for number, _, is_train in (line.partition(" ") for line, _ in _lines(top, file)):
            yield paths.get(number, number), "train" if is_train == "1" else "test"


def _entry(line: str, file: str, split: str, finder: Finder) -> Entry | None:
    """A path may have spaces, so it is the longest start of the line that names an image."""
    cuts = [match.span() for match in _SEPARATOR.finditer(line)][:_MOST_WORDS]
    for end, start in reversed([*cuts, (len(line), len(line))]):
        if path := finder.find(line[:end], file, split):
            label = re.split(r"\t|\s+(?=[-\d])", line[start:])[0]
            is_label = not walking.is_image(label) and "," not in label  # Nor a mask, nor a box.
            return Entry(path, composed(label) if is_label else "", split=split)
    return None
