"""The layout `lists`: train.txt, val.txt and the like, with an image and perhaps a label a line."""

import collections
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from cssl_jax.data.sources import walking
from cssl_jax.data.sources.entries import Entry
from cssl_jax.data.sources.listing import composed
from cssl_jax.data.sources.naming import names
from cssl_jax.data.sources.sidecars.finder import Finder, is_id
from cssl_jax.data.sources.sidecars.split_columns import CELEBA
from cssl_jax.data.sources.text import text_files
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import some

_NAME = re.compile(
    r"(?P<before>.*?[_ .-])??"
    r"(?P<split>train_?val|train|training|test|testing|val|valid|validation)"
    r"(?:[_ -]?(?:list|files|images|set|split|annotations|labels?|gt))*"
    r"[_ -]?(?P<fold>\d{0,4})(?P<after>[_ .-].*)?\.(?:txt|lst)",
    re.IGNORECASE,
)
_BY_NUMBER = "train_test_split.txt"  # CUB's, with the paths of those numbers in images.txt.
_CELEBA = "list_eval_partition.txt"  # With 0, 1 or 2 after each image.
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_BOX = re.compile(r"(\s+[-\d.]+){4,}$")
_MOST_WORDS = 12


class _List(NamedTuple):
    file: str
    split: str
    family: tuple[str, ...]  # The lists of one family make a split together.
    detail: int  # Of two for one split, the plainer is read: train.txt, and not trainval.txt.
    is_plain: bool  # Whether its name says nothing else.
    entries: list[Entry]
    gone: list[str]  # The lines that name no image.


def files(top: Folder) -> list[str]:
    found = {file: posixpath.basename(file) for file in top.visible_others()}
    named = [file for file, name in found.items() if _NAME.fullmatch(name) or name == _CELEBA]
    # test_01.txt beside test_01.jpg holds that image's boxes or caption.
    stems = {_stem(image) for image in top.images(deep=True)} if named else set()
    return [file for file in named if _stem(file) not in stems or _stem(file).isalpha()]


def read(top: Folder, finder: Finder, notes: list[str]) -> dict[str, list[Entry]]:
    """By file, the lists of one split. Of those that share images, such as folds, only one."""
    families = collections.defaultdict(list)
    for each in (_list(top, file, finder) for file in files(top)):
        if each.entries:
            families[each.family].append(each)

    def preference(family: list[_List]) -> tuple[bool, int]:
        return any(each.is_plain for each in family), len(_paths(family))

    chosen: list[_List] = []
    for family in sorted(map(_plainest, families.values()), key=preference, reverse=True):
        if _paths(chosen).isdisjoint(_paths(family)):
            chosen += family
    for each in chosen:
        if gone := each.gone:
            notes.append(
                f"{each.file} names images that are not there ({len(gone):,}): {some(gone, 3)}."
            )
    return {each.file: each.entries for each in chosen}


def _plainest(family: list[_List]) -> list[_List]:
    return [
        a for a in family if not any(b.split == a.split and b.detail < a.detail for b in family)
    ]


def _paths(lists: list[_List]) -> set[str]:
    return {entry.path for each in lists for entry in each.entries}


def _list(top: Folder, file: str, finder: Finder) -> _List:
    *above, name = file.split("/")
    match = _NAME.fullmatch("train.txt" if name == _CELEBA else name)
    assert match
    split = names.split(match["split"].lower())[0]
    before, after = (tuple(names.words(match[part] or "")) for part in ("before", "after"))
    fold = match["fold"] if len(match["fold"]) < 4 else ""  # Otherwise it is a year.
    family = (*(part for part in above if not names.split(part)[0]), *before, fold)
    detail = len(after) + (split == "train" and "val" in match["split"].lower())
    is_plain = name == _BY_NUMBER or not names.telling(before + after)

    lines = _by_number(top, file) if name == _BY_NUMBER else ((x, split) for x in _lines(top, file))
    if name == _CELEBA:
        lines = ((line[:-1].strip(), CELEBA.get(line[-1], "")) for line in _lines(top, file))
    found, gone = [], []
    for line, own in lines:
        written, label = _cut(line, file, own, finder)
        # The lines of train_loss.txt start with numbers too.
        if written and (is_plain or not written.isdecimal()):
            found.append((written, label, own))
        else:
            gone.append(line)
    is_most = 2 * len(found) > min(len(found) + len(gone), len(finder.placed))
    if not is_most and all(is_id(written) for written, *_ in found):
        found = []
    entries = [Entry(str(finder.find(w, file, own)), label, split=own) for w, label, own in found]
    return _List(file, split, family, detail, is_plain, entries, gone)


def _lines(top: Folder, file: str) -> list[str]:
    lines = map(str.strip, re.split(r"\r\n|\r|\n", text_files.read(top.path / file, [])))
    return [line for line in lines if line and not line.startswith("#")]


def _by_number(top: Folder, file: str) -> Iterator[tuple[str, str]]:
    """Each image, with its split."""
    if (other := file.removesuffix(_BY_NUMBER) + "images.txt") in top.others():
        paths = dict(line.partition(" ")[::2] for line in _lines(top, other))
        for number, _, is_train in (line.partition(" ") for line in _lines(top, file)):
            yield paths.get(number, number), "train" if is_train == "1" else "test"


def _cut(line: str, file: str, split: str, finder: Finder) -> tuple[str, str]:
    """The image and its label. A path may have spaces, so it is the longest start that is one."""
    cuts = [match.span() for match in _SEPARATOR.finditer(line)][:_MOST_WORDS]
    for end, start in reversed([*cuts, (len(line), len(line))]):
        if finder.candidates(line[:end], file, split):
            return line[:end], _label(line[start:])
    return "", ""


def _label(rest: str) -> str:
    """`Boeing 707` is one label. After a tab or a leading number come other fields."""
    label = _BOX.sub("", rest.partition("\t")[0]).strip().strip('"')
    if numbers := re.fullmatch(r"(-?\d+)(\s+[-\d.]+)*", label):
        return numbers[1]
    return "" if walking.is_image(label) or "," in label else composed(label)  # A mask, or a box.


def _stem(path: str) -> str:
    return posixpath.basename(path).rpartition(".")[0]
