"""The layout `tables`: CSV or JSON lines among the images, as Hugging Face and Kaggle have."""

import json
import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from cssl_jax.data.sources import entries, walking
from cssl_jax.data.sources.entries import Entry
from cssl_jax.data.sources.listing import composed
from cssl_jax.data.sources.naming import names
from cssl_jax.data.sources.shards import parquet
from cssl_jax.data.sources.sidecars import split_columns
from cssl_jax.data.sources.sidecars.finder import Finder, is_id
from cssl_jax.data.sources.sidecars.split_columns import TRUTH
from cssl_jax.data.sources.text import tables, text_files
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import UserError, printable, some

_PATHS = ["path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "fname"]
_PATHS += ["imagename", "imgname", "imagefile", "imageid", "imgid", "idcode", "id", "name"]
_IN_EVERY_FOLDER = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")
_MEANT = re.compile(r"label|metadata|_classes|truth|annot|split|manifest|^(train|test|val)[a-z]*\.")
_MOST_OTHERS = 50  # More are a table for each image.
_NO_LABEL = re.compile(
    "text|caption|prompt|descr|url|width|height|date|time|size|licen|mask|pixels"
)
_BOXES = {"xmin", "bbox", "x1", "xcenter", "encodedpixels"}
Row = tuple[int, dict[str, str]]  # A line's number, and its cells by their headings.


class _Table:
    """Its columns by their plain headings. Each is taken once."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows, self._taken = rows, {"", "unnamed0", *_PATHS}
        self._columns = {tables.heading(key): key for key in {k: 0 for _, r in rows for k in r}}
        self.lines = [line for line, _ in rows]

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
        return {h: written for h, written in self._columns.items() if h not in self._taken}


def files(top: Folder) -> list[str]:
    found = [f for f in top.visible_others() if _is_table(f) and "submission" not in f.lower()]
    own = [file for file in found if posixpath.basename(file) in _IN_EVERY_FOLDER]
    return found if len(found) - len(own) <= _MOST_OTHERS else own


def read(top: Folder, finder: Finder, notes: list[str]) -> dict[str, list[Entry]]:
    """By file, what each table says that is about these images."""
    found, has_classes = {}, len({entry.label for entry in finder.placed.values()} - {""}) > 1
    is_asked = top.settings.layout == "tables"
    for file in files(top):
        is_meant, own = _is_meant(file), list[str]()
        try:
            table = _Table(_rows(top.path / file, own))
        except UserError:
            if is_meant:
                raise
            continue  # A note names it as not read.
        # Beside class folders, a column such as `photographer` is no label.
        may_guess = is_asked or not has_classes or (is_meant and "metadata" not in file.lower())
        if said := _entries(file, table, finder, may_guess, own):
            found[file] = said
            notes += own
    return found


def _is_table(file: str) -> bool:
    kind = walking.suffix(file)
    return kind in ("csv", "tsv", "jsonl") or (kind == "parquet" and _is_meant(file))


def _is_meant(file: str) -> bool:
    """Whether its name says that it has labels or a split, and is not just any table."""
    return bool(_MEANT.search(posixpath.basename(file).lower()))


def _rows(file: Path, notes: list[str]) -> list[Row]:
    if file.suffix.lower() == ".parquet":
        return [(n, _cells(record)) for n, record in enumerate(parquet.records(file), start=1)]
    if file.suffix.lower() != ".jsonl":
        return tables.by_heading(file, _PATHS, notes)
    rows = []
    for number, line in enumerate(text_files.read(file).split("\n"), start=1):
        try:
            rows += [(number, _cells(json.loads(line)))] if line.strip() else []
        except (ValueError, AttributeError):
            raise UserError(
                f"{printable(file)}, line {number}, is no JSON object. Mend it, or pass "
                "--config.data.layout=folders to do without that file."
            ) from None
    return rows


def _cells(record: dict) -> dict[str, str]:
    """Its plain values. A list of one counts as that one."""
    plain = {k: v[0] if isinstance(v, list) and len(v) == 1 else v for k, v in record.items()}
    return {k: str(v) for k, v in plain.items() if isinstance(v, str | int | float)}


def _entries(
    file: str, table: _Table, finder: Finder, may_guess: bool, notes: list[str]
) -> list[Entry]:
    """Empty unless the table names these images, and says something of them."""
    own_split = names.split(posixpath.basename(file).rpartition(".")[0])[0]
    splits: Sequence[str] = table.take(["split"])
    unknown = {h: table.values(h) for h in table.left() if h not in entries.LABELS}
    if not any(splits) and (column := split_columns.find(unknown, notes)):
        table.take([column[0]])
        splits = column[1]
    sides = [names.split(split)[0] or own_split for split in splits]
    columns = (table.values(heading) for heading in filter(table.has, _PATHS))
    if not (written := next((c for c in columns if _names_images(c, sides, file, finder)), None)):
        return []

    tasks, groups = table.take(["task"]), table.take(entries.GROUPS)
    labels = _labels(table, may_guess, notes)
    found, gone, spellings = [], [], dict[tuple[str, str], str]()
    for i, name in enumerate(written):
        if not (path := finder.find(name, file, sides[i])):
            gone.append(name)
            continue
        place = f"{printable(file)}, line {table.lines[i]}"
        label, group = entries.value_of(labels[i]), entries.value_of(groups[i])
        split = entries.split_of(splits[i], place) or own_split
        found.append(Entry(path, label, composed(tasks[i]), split, group))
        entries.check_spelling(spellings, found[-1], place)
    if unread := table.left():
        notes.append(
            f"These columns of {file} are not read: {some(unread.values())}. Those that are read "
            "are headed label, task, split, group."
        )
    if gone:
        notes.append(f"{file} names images that are not there ({len(gone):,}): {some(gone, 3)}.")
    return found if any(any(entry[1:]) for entry in found) else []


def _names_images(written: list[str], sides: list[str], file: str, finder: Finder) -> bool:
    found = [finder.candidates(w, file, side) for w, side in zip(written, sides, strict=True)]
    if any(own and not is_id(name) for name, own in zip(written, found, strict=True)):
        return True
    if _is_meant(file):
        return 2 * sum(map(bool, found)) >= min(len(written), len(finder.placed))
    # Any table may have the ids 0, 1 and 2, so they must be those of most of the images.
    trained = sum(entry.split in ("", "train") for entry in finder.placed.values())
    return 2 * len({own[0] for own in found if len(own) == 1}) > trained


def _labels(table: _Table, may_guess: bool, notes: list[str]) -> list[str]:
    """From a column that is headed so. Otherwise from one for each class, or the only other one."""
    if any(map(table.has, _BOXES)):
        return table.take([])  # They are of objects in the images.
    if any(map(table.has, entries.LABELS)) or not may_guess:
        return table.take(entries.LABELS)
    left = table.left()
    values = [table.values(heading) for heading in left]
    if len(left) > 1 and all(value.lower() in TRUTH for own in values for value in own):
        return _one_hot(table, notes)
    repeats = len(left) == 1 and 2 * len({*values[0]}) <= len(values[0])
    if repeats and not any(map(_NO_LABEL.search, left)):
        notes.append(f"The column {some(left.values())} is read as the label.")
        return table.take(left)
    return table.take([])


def _one_hot(table: _Table, notes: list[str]) -> list[str]:
    classes: list[list[str]] = [[] for _ in table.lines]
    for heading, name in table.left().items():
        for own, value in zip(classes, table.take([heading]), strict=True):
            if TRUTH[value.lower()] and name != "Unlabeled":  # Roboflow's column for none.
                own.append(name)
    if several := sum(len(own) > 1 for own in classes):
        notes.append(f"Images that have several classes get no label ({several:,}).")
    return [own[0] if len(own) == 1 else "" for own in classes]
