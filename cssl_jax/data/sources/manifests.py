"""A CSV file that lists images: a path, and optionally a label, a task and a split."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from cssl_jax.data.dataset import UNLABELLED, Dataset, DataSettings
from cssl_jax.data.sources import splits, tables, walking
from cssl_jax.data.sources.listing import Listing, as_stored, composed, natural
from cssl_jax.errors import UserError, printable, some

_COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath", "imgpath"),
    "label": ("label", "labels", "class", "classname", "category"),
    "task": ("task",),
    "split": ("split",),
}
_MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")


class Entry(NamedTuple):
    path: str
    label: str  # Empty for none, as is the task.
    task: str
    split: str  # `train`, or one of `splits.TEST_NAMES`.


def is_manifest(name: str) -> bool:
    return walking.suffix(name) in ("csv", "tsv")


def read(file: Path, settings: DataSettings) -> Dataset:
    listing = Listing(file.parent)
    listed = parse(file, listing.notes)
    entries = [entry for entry in listed if not walking.is_clutter(entry.path)]
    ignored = tuple(entry.path for entry in listed if walking.is_clutter(entry.path))
    if not any(entry.split == "train" for entry in entries):
        raise UserError(
            f"{printable(file)} has no image whose split is train. Mark those to train on, or "
            "remove the column split, and some of each class are held out."
        )
    if settings.labels == "none":
        entries = [entry._replace(label="") for entry in entries]
    if idle := sum(entry.split != "train" and not entry.label for entry in entries):
        listing.notes.append(f"Images for testing that have no label are not used ({idle:,}).")
    tests = _test_splits(entries, settings, listing.notes)
    entries = [e for e in entries if e.split == "train" or (e.label and e.split == tests[e.task])]
    classes = _numbered(entry.label for entry in entries)
    tasks = _numbered(entry.task for entry in entries)

    def place(entry: Entry) -> tuple:  # As in folders, so that the order of the rows is no matter.
        group = tasks.get(entry.task, 0), entry.split != "train", classes.get(entry.label, -1)
        return *group, [natural(part) for part in entry.path.split("/")]

    for entry in sorted(entries, key=place):
        label, task = classes.get(entry.label, UNLABELLED), tasks.get(entry.task, 0)
        listing.add([entry.path], label, entry.split != "train", task)
    dataset = listing.dataset(list(classes), f"the manifest {file}", settings, list(tasks))
    dataset = dataclasses.replace(dataset.without_empty_classes(), ignored=ignored)
    return splits.hold_out(dataset, settings.test_fraction, [tasks.get(task, 0) for task in tests])


def parse(file: Path, notes: list[str]) -> list[Entry]:
    columns, rows = tables.read(file, _COLUMNS, notes)
    if not rows:
        raise UserError(f"{printable(file)} lists no images. Add a row for each, below the header.")
    entries, lines, spellings = [], dict[str, int](), dict[tuple[str, str], str]()
    for line, row in rows:
        place = f"{printable(file)}, line {line}"
        entry = _entry(file.parent, row, place)
        # A split may be left out for an image without a label, which can only be trained on.
        for column in columns:
            if not row[column] and column != "label" and (column != "split" or entry.label):
                raise UserError(f"{place}, has no {column}. Fill it in, or remove the row.")
        if lines.setdefault(entry.path, line) != line:
            raise UserError(
                f"{place}, lists {printable(entry.path)} again, after line {lines[entry.path]}. "
                "Keep one."
            )
        for column, name in ("label", entry.label), ("task", entry.task):
            if (other := spellings.setdefault((column, _loosely(name)), name)) != name:
                raise UserError(
                    f"{place}, has the {column} {name!r}, and an earlier one {other!r}. "
                    "Spell them alike, or clearly apart."
                )
        entries.append(entry)
    if marks := sorted({row["label"] for _, row in rows if row.get("label") in _MISSING}):
        notes.append(f"The label {some(marks)} is read as no label. If it is a class, rename it.")
    return entries


def _entry(root: Path, row: dict[str, str], place: str) -> Entry:
    label, task = composed(row.get("label", "")), composed(row.get("task", ""))
    split = row.get("split", "").lower()
    if not split or split in splits.TRAIN_NAMES:
        split = "train"
    elif split not in splits.TEST_NAMES:
        raise UserError(f"{place}: the split is {row['split']!r}. Write train, val or test.")
    return Entry(as_stored(root, row["path"]), "" if label in _MISSING else label, task, split)


def _test_splits(entries: list[Entry], settings: DataSettings, notes: list[str]) -> dict[str, str]:
    """The split to score on, for each task that has one. No task's rows decide for another."""
    present, chosen, told = collections.defaultdict(set), {}, list[str]()
    for entry in entries:
        if entry.label:
            present[entry.task].add(entry.split)
    for task, own in present.items():
        if name := splits.choose_test([n for n in splits.TEST_NAMES if n in own], settings, told):
            chosen[task] = name
    notes += dict.fromkeys(told)
    return chosen


def _numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: i for i, name in enumerate(sorted(set(names) - {""}, key=natural))}


def _loosely(name: str) -> str:
    """What stays of a name that a spreadsheet or a typist has respelt: `Cat`, or `1.0`."""
    return re.sub(r"(?<=.)\.0*$", "", unicodedata.normalize("NFKC", name).casefold())
