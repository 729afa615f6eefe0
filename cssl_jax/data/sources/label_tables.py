"""The layout `tables`: CSV or JSON lines among the images, as Hugging Face and Kaggle have."""

import itertools
import json
import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from cssl_jax.data.sources import entries, names, tables, text_files, walking
from cssl_jax.data.sources.entries import MISSING, Entry
from cssl_jax.data.sources.finder import Finder
from cssl_jax.data.sources.listing import composed
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import UserError, printable, some

_PATHS = ["path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "fname"]
_PATHS += ["imagename", "imgname", "imagefile", "imageid", "imgid", "idcode", "id", "name"]
_SPLITS = ("split", "set", "subset", "dataset", "partition", "usage")
_OWN_NAMES = ("metadata.csv", "metadata.jsonl", "_classes.csv")  # These may be in every folder.
_MOST_OTHERS = 50  # More are a table for each image.
_NO_LABEL = re.compile(
    "text|caption|prompt|descr|url|width|height|date|time|size|licen|mask|pixels"
)
_BOXES = {"xmin", "bbox", "x1", "xcenter", "encodedpixels"}
_TRUTH = dict.fromkeys(("1", "1.0", "1,0", "true"), True) | dict.fromkeys(
    ("0", "0.0", "0,0", "false"), False
)
Row = tuple[int, dict[str, str]]  # A line's number, and its cells by their headings.


def files(top: Folder) -> list[str]:
    found = [f for f in top.visible_others() if walking.suffix(f) in ("csv", "tsv", "jsonl")]
    found = [file for file in found if "submission" not in file.lower()]
    own = [file for file in found if posixpath.basename(file) in _OWN_NAMES]
    return found if len(found) - len(own) <= _MOST_OTHERS else own


def read(top: Folder, finder: Finder, notes: list[str]) -> dict[str, list[Entry]]:
    """By file, what each table says that is about these images."""
    found = {}
    for file in files(top):
        own: list[str] = []
        if said := _entries(file, _rows(top.path / file, own), finder, own):
            found[file] = said
            notes += own
    return found


def _rows(file: Path, notes: list[str]) -> list[Row]:
    if file.suffix.lower() != ".jsonl":
        return tables.by_heading(file, _PATHS, notes)
    rows = []
    for number, line in enumerate(text_files.read(file).split("\n"), start=1):
        try:
            cells = json.loads(line).items() if line.strip() else ()
        except (ValueError, AttributeError):
            raise UserError(
                f"{printable(file)}, line {number}, is no JSON object. Mend it, or pass "
                "--config.data.layout=folders to do without that file."
            ) from None
        plain = {
            key: value[0] if isinstance(value, list) and len(value) == 1 else value
            for key, value in cells
        }
        if row := {k: str(v) for k, v in plain.items() if isinstance(v, str | int | float)}:
            rows.append((number, row))
    return rows


def _entries(file: str, rows: Sequence[Row], finder: Finder, notes: list[str]) -> list[Entry]:
    """Empty unless the table names these images, and says something of them."""
    table, own_split = _Table(rows), names.split(posixpath.basename(file).rpartition(".")[0])[0]
    splits = table.take(["split"])
    if not any(splits):  # Under another heading, only if the values say so too.
        splits = table.take(h for h in _SPLITS if all(names.split(v)[0] for v in table.values(h)))
    for heading in filter(table.has, _PATHS):
        written = table.take([heading])
        sides = (names.split(split)[0] or own_split for split in splits)
        paths = [w and finder.find(w, file, side) for w, side in zip(written, sides, strict=True)]
        if 2 * len({*filter(None, paths)}) >= min(len({*written}), len(finder.placed)):
            break
    else:
        return []

    tasks, groups = table.take(["task"]), table.take(entries.GROUPS)
    found, spellings = [], dict[tuple[str, str], str]()
    cells = zip(rows, paths, _labels(table, notes), tasks, splits, groups, strict=True)
    for (line, _), path, label, task, split, group in (each for each in cells if each[1]):
        place = f"{printable(file)}, line {line}"
        label, group = ("" if each in MISSING else composed(each) for each in (label, group))
        split = entries.split_of(split, place) or own_split
        found.append(Entry(str(path), label, composed(task), split, group))
        entries.check_spelling(spellings, found[-1], place)
    if unread := table.left():
        notes.append(
            f"These columns of {file} are not read: {some(unread.values())}. Those that are read "
            "are headed label, task, split, group."
        )
    if gone := [name for name, path in zip(written, paths, strict=True) if not path]:
        notes.append(f"{file} names images that are not there ({len(gone):,}): {some(gone, 3)}.")
    return found if any(any(entry[1:]) for entry in found) else []


class _Table:
    """Its columns by their plain headings. Each is taken once."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self._taken = rows, {"", "unnamed0", *_PATHS}
        self._columns = {
            tables.heading(key): key for key in dict.fromkeys(k for _, r in rows for k in r)
        }

    def has(self, heading: str) -> bool:
        return heading in self._columns

    def values(self, heading: str | None) -> list[str]:
        key = self._columns.get(heading) if heading else None
        return [row.get(key, "") if key else "" for _, row in self._rows]

    def take(self, headings: Iterable[str]) -> list[str]:
        """The values of the first of these that it has, or empty ones."""
        self._taken.add(heading := next(filter(self.has, headings), ""))
        return self.values(heading)

    def left(self) -> dict[str, str]:
        """The columns that are not taken, as they are written."""
        return {
            heading: key for heading, key in self._columns.items() if heading not in self._taken
        }


def _labels(table: _Table, notes: list[str]) -> list[str]:
    """From a column that is headed so, or one for each class, or the only other one."""
    if any(map(table.has, _BOXES)):
        return table.take([])  # They are of objects in the images.
    left = table.left()
    values = [[value.lower() for value in table.values(heading)] for heading in left]
    if any(map(table.has, entries.LABELS)) or not left:
        return table.take(entries.LABELS)
    if len(left) > 1 and all(_TRUTH.keys() >= {*own} for own in values):
        for heading in left:
            table.take([heading])
        flags = ([*map(_TRUTH.get, row)] for row in zip(*values, strict=True))
        hot = [
            [c for c in itertools.compress(left.values(), row) if c != "Unlabeled"] for row in flags
        ]
        if several := sum(len(own) > 1 for own in hot):
            notes.append(f"Images that have several classes get no label ({several:,}).")
        return [own[0] if len(own) == 1 else "" for own in hot]
    repeats = len(left) == 1 and 2 * len({*values[0]}) <= len(values[0])
    if repeats and not any(map(_NO_LABEL.search, left)):
        notes.append(f"The column {some(left.values())} is read as the label.")
        return table.take(left)
    return table.take([])
