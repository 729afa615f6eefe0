"""A CSV file that lists images: a path, and optionally a label, a task, a split and a group."""

import dataclasses
from pathlib import Path

from cssl_jax.data.dataset import Dataset, DataSettings
from cssl_jax.data.sources import entries, walking
from cssl_jax.data.sources.entries import MISSING, Entry
from cssl_jax.data.sources.listing import Listing, as_stored, composed
from cssl_jax.data.sources.text import tables
from cssl_jax.errors import UserError, printable, some

_COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath", "imgpath"),
    "label": ("label", "labels", "class", "classname", "category"),
    "task": ("task",),
    "split": ("split",),
}


def is_manifest(name: str) -> bool:
    return walking.suffix(name) in ("csv", "tsv")


def read(file: Path, settings: DataSettings) -> Dataset:
    listing = Listing(file.parent)
    listed = parse(file, listing.notes, settings)
    clutter = dict.fromkeys(e.path for e in listed if walking.is_clutter(e.path, settings))
    kept = [entry for entry in listed if entry.path not in clutter]
    dataset = entries.dataset(listing, kept, f"the manifest {file}", settings, is_task=False)
    return dataclasses.replace(dataset, ignored=tuple(clutter), layout="manifest")


def parse(file: Path, notes: list[str], settings: DataSettings) -> list[Entry]:
    wanted = _COLUMNS if settings.is_first_release else _COLUMNS | {"group": entries.GROUPS}
    columns, rows = tables.read(file, wanted, notes, finds_split=not settings.is_first_release)
    if not rows:
        raise UserError(f"{printable(file)} lists no images. Add a row for each, below the header.")
    found, lines, spellings = [], dict[str, int](), dict[tuple[str, str], str]()
    for line, row in rows:
        place = f"{printable(file)}, line {line}"
        label, group = (entries.value_of(row.get(key, "")) for key in ("label", "group"))
        task = composed(row.get("task", ""))
        split = entries.split_of(row.get("split", ""), place) or "train"
        entry = Entry(as_stored(file.parent, row["path"]), label, task, split, group)
        # A split may be left out for an image without a label, which can only be trained on.
        for column in ("path", "task", "split") if label else ("path", "task"):
            if column in columns and not row[column]:
                raise UserError(f"{place}, has no {column}. Fill it in, or remove the row.")
        if lines.setdefault(entry.path, line) != line:
            raise UserError(
                f"{place}, lists {printable(entry.path)} again, after line {lines[entry.path]}. "
                "Keep one."
            )
        entries.check_spelling(spellings, entry, place)
        found.append(entry)
    if marks := sorted({row["label"] for _, row in rows if row.get("label") in MISSING}):
        notes.append(f"The label {some(marks)} is read as no label. If it is a class, rename it.")
    return found
