"""A CSV file that lists images: a path, and optionally a label, a task and a split."""

import os
import posixpath
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from cssl_jax import paths
from cssl_jax.data import tables, text_files, walking
from cssl_jax.data.dataset import UNLABELLED, Dataset, DataSettings
from cssl_jax.data.files import Listing, composed, natural
from cssl_jax.data.holding_out import hold_out
from cssl_jax.errors import UserError, some

TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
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
    split: str  # `train`, or one of `TEST_NAMES`.


def is_manifest(name: str) -> bool:
    return walking.suffix(name) in ("csv", "tsv")


def read(file: Path, settings: DataSettings) -> Dataset:
    listing = Listing(file.parent)
    entries = parse(file, listing.notes)
    if settings.labels == "none":
        entries = [entry._replace(label="") for entry in entries]
    held = [name for name in TEST_NAMES if any(e.split == name and e.label for e in entries)]
    test = choose_test(held, settings, listing.notes)
    if idle := sum(entry.split != "train" and not entry.label for entry in entries):
        listing.notes.append(f"{idle:,} images are not used: they are for testing, with no label.")
    entries = [e for e in entries if e.split == "train" or (e.split == test and e.label)]
    classes = _numbered(entry.label for entry in entries)
    tasks = _numbered(entry.task for entry in entries)

    def place(entry: Entry) -> tuple:  # As in folders, so that the order of the rows is no matter.
        group = tasks.get(entry.task, 0), entry.split != "train", classes.get(entry.label, -1)
        return *group, [natural(part) for part in entry.path.split("/")]

    for entry in sorted(entries, key=place):
        label, task = classes.get(entry.label, UNLABELLED), tasks.get(entry.task, 0)
        listing.add([_as_stored(listing.root, entry.path)], label, entry.split != "train", task)
    dataset = listing.dataset(list(classes), f"the manifest {file}", settings, list(tasks))
    return dataset if test else hold_out(dataset, settings.test_fraction)


def parse(file: Path, notes: list[str]) -> list[Entry]:
    columns, rows = tables.read(file, _COLUMNS, notes)
    if not rows:
        raise UserError(f"{file} lists no images. Add a row for each, below the header.")
    entries, lines, spellings = [], dict[str, int](), dict[tuple[str, str], str]()
    for line, row in rows:
        place, label = f"{file}, line {line}", composed(row.get("label", ""))
        entry = Entry(
            posixpath.normpath(text_files.as_path(row["path"])),
            "" if label in _MISSING else label,
            composed(row.get("task", "")),
            row.get("split", "").lower().replace("training", "train") or "train",
        )
        # A split may be left out for an image without a label, which can only be trained on.
        for column in columns:
            if not row[column] and column != "label" and (column != "split" or entry.label):
                raise UserError(f"{place}, has no {column}. Fill it in, or remove the row.")
        if entry.split not in ("train", *TEST_NAMES):
            raise UserError(f"{place}: the split is {row['split']!r}. Write train, val or test.")
        if lines.setdefault(entry.path, line) != line:
            raise UserError(
                f"{place}, lists {entry.path} again, after line {lines[entry.path]}. Keep one."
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


def choose_test(present: Sequence[str], settings: DataSettings, notes: list[str]) -> str | None:
    """The split to score on, of those `present`, which are in the order of `TEST_NAMES`."""
    wanted = settings.test_split
    matches = [name for name in present if name.lower() == (wanted or present[0]).lower()]
    if len(matches) > 1:
        raise UserError(f"The data have both {matches[0]} and {matches[1]}. Keep one.")
    if wanted and not matches:
        raise UserError(
            f"data.test_split is {wanted}, but the labelled splits to score on are: "
            f"{some(present) or 'none'}. Name one of them, or leave it empty."
        )
    if len(present) > 1 and not wanted:
        notes.append(
            f"{present[0]} is scored, and {some(present[1:])} is not used. To score on that, pass "
            f"--config.data.test_split={present[1]}."
        )
    return matches[0] if matches else None


def _numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: i for i, name in enumerate(sorted(set(names) - {""}, key=natural))}


def _loosely(name: str) -> str:
    """What stays of a name that a spreadsheet or a typist has respelt: `Cat`, or `1.0`."""
    return name.casefold().removesuffix(".0")


def _as_stored(root: Path, path: str) -> str:
    """The path, or where only that exists, its spelling with the accents stored the other way."""
    if path.isascii() or paths.is_remote(root):
        return path
    spellings = (unicodedata.normalize(form, path) for form in ("NFC", "NFD"))
    return next((each for each in (path, *spellings) if os.path.lexists(root / each)), path)
