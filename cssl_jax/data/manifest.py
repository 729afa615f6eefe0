"""The table that every layout gives, and the checks and splits that make a data set of it."""

import collections
import dataclasses
import os
import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from cssl_jax.data import inspection, names
from cssl_jax.data.dataset import UNLABELLED, Dataset, File, digest, firsts, unlabelled
from cssl_jax.data.images import pixels
from cssl_jax.data.settings import DataSettings
from cssl_jax.data.shuffling import Purpose, fraction_by_group, fraction_of_each_class, generator
from cssl_jax.errors import UserError, number_of, printable, some
from cssl_jax.system import paths

_FEW_FILES, _FEW_PERCENT = 2, 5  # So many unreadable files are taken for mishaps.


class Row(NamedTuple):
    """One image. All but the path are empty where the layout does not say."""

    path: str  # From the manifest's root, with slashes.
    label: str = ""
    task: str = ""
    split: str = ""  # "train", or the name of a split to score on.
    group: str = ""


@dataclasses.dataclass
class Manifest:
    root: Path
    rows: list[Row]
    origin: str  # For messages, and the run's record.
    layout: str = ""
    notes: list[str] = dataclasses.field(default_factory=list)
    files: Sequence[str] = ()  # The tables, lists or shards that the rows are from.
    unpack: Callable[[str], bytes] | None = None  # For images in shards, from a row's path.
    classes: Sequence[str] = ()  # Where the layout itself numbers them.
    tasks: Sequence[str] = ()  # Where the layout itself orders them, and fixes their test sets.
    ignored: Sequence[str] = ()  # The files among the images that are hidden or no images.

    def first(self, count: int | None) -> Self:
        return dataclasses.replace(self, rows=self.rows[:count])


def dataset_of(manifest: Manifest, settings: DataSettings, is_task: bool = False) -> Dataset:
    """With its labels and its split. `is_task` is for a stream's folder, which may be one class."""
    notes = list(manifest.notes)
    rows = in_splits(manifest.rows, notes)
    if not any(row.split == "train" for row in rows) and manifest.files:
        raise UserError(
            f"In {printable(manifest.origin)} there is no image whose split is train. Mark "
            "those to train on, or give no split, and some of each class are held out."
        )
    rows = _without_withheld(rows, settings, notes) if manifest.files else rows
    rows = _with_one_test_split(rows, "" if manifest.tasks else settings.test_split, notes)
    tasks = manifest.tasks or names.in_order({r.task for r in rows} - {""}, settings.dates, notes)
    domain_of = {name: domain for domain, name in enumerate(tasks)} | {"": 0}
    tested = {domain_of[row.task] for row in rows if row.split != "train"}

    def place(row: Row) -> tuple:
        label, *path = map(names.natural, [row.label, *row.path.split("/")])
        return domain_of[row.task], row.split != "train", label, path

    if manifest.files and not manifest.unpack:  # As in folders, so a table's order is no matter.
        rows.sort(key=place)
    groups = _groups(rows, manifest.root)
    dataset, readable = inspected(dataclasses.replace(manifest, rows=rows, notes=notes), settings)
    rows = [rows[i] for i in readable]
    classes = manifest.classes or sorted({row.label for row in rows} - {""}, key=names.natural)
    label_of = {name: label for label, name in enumerate(classes)} | {"": UNLABELLED}
    dataset = dataclasses.replace(
        dataset,
        classes=tuple(classes),
        labels=np.array([label_of[row.label] for row in rows], np.int32),
        is_test=np.array([row.split != "train" for row in rows], bool),
        domain_names=tuple(tasks),
        domains=np.array([domain_of[row.task] for row in rows], np.int32) if tasks else None,
        groups=groups[readable],
        groups_copies=settings.groups_copies and settings.name == "folder",
        cached_as="files",
        has_split=bool(tested),
    )
    if (units := len(np.unique(dataset.units))) < len(rows):
        note = (
            "Some images are copies or belong together, judging by their content, their names or "
            f"a column `group`. So the {len(rows):,} images are {number_of(units, 'group')}. No "
            "group is split between training and testing."
        )
        dataset = _without_leaks(dataset.with_notes([note]))
    if len(classes) < 2 and not (is_task or tasks):
        return dataset
    return hold_out(dataset, settings.test_fraction, tested)


def inspected(
    manifest: Manifest, settings: DataSettings, may_be_missing: bool = False
) -> tuple[Dataset, list[int]]:
    """The images that decode, with their digests but no labels, and the indices of their rows."""
    root, unpack, rows = manifest.root, manifest.unpack, manifest.rows
    files = [File(root, row.path, unpack) for row in rows]
    key = f"{digest([str(paths.absolute(root)), repr(settings.bands)])}-files"
    found, faults = inspection.survey(files, _stamps(manifest, may_be_missing), key, settings)
    readable, images = np.flatnonzero(found["digest"]).tolist(), []
    for i, (_, sha256, shown, remarks, extent) in zip(
        readable, found[readable].tolist(), strict=True
    ):
        extent = tuple(extent) if remarks & pixels.Remark.DEEP else pixels.NO_EXTENT
        images.append(File(root, rows[i].path, unpack, sha256, shown, extent))
    dataset = dataclasses.replace(
        unlabelled(images, pixels.Reading.of(settings), printable(manifest.origin)),
        layout=manifest.layout,
        notes=(*manifest.notes, *pixels.told(found["remarks"], files)),
        faults=tuple(faults),
        is_too_faulty=are_too_many(len(faults), len(rows)),
        ignored=tuple(manifest.ignored),
    )
    return dataset, readable


def are_too_many(faults: int, files: int) -> bool:
    return faults > max(_FEW_FILES, files * _FEW_PERCENT / 100)


def in_splits(rows: Sequence[Row], notes: list[str]) -> list[Row]:
    """Images without a split are trained on, unless others are marked for that."""
    if not any(row.split == "train" for row in rows):
        return [row._replace(split=row.split or "train") for row in rows]
    if unused := [row.path for row in rows if not row.split]:
        notes.append(f"Not used, as they are in no split ({len(unused):,}): {some(unused, 3)}.")
    return [row for row in rows if row.split]


def choose_test(present: Sequence[str], wanted: str, notes: list[str]) -> str:
    """The split to score on: `data.test_split`, or else the first of those `present`."""
    matches = [name for name in present if name.lower() == (wanted or present[0]).lower()]
    matches = matches or [name for name in present if names.split(name)[0] == wanted.lower()][:1]
    if len(matches) > 1:
        raise UserError(f"The data have both {matches[0]} and {matches[1]}. Keep one.")
    if not matches:
        raise UserError(
            f"data.test_split is {printable(wanted)}, but the labelled splits to score on are: "
            f"{some(present)}. Name one of them, or leave it empty."
        )
    if len(present) > 1 and not wanted:
        notes.append(
            f"{present[0]} is scored, and {some(present[1:])} is not used. To score on that, pass "
            f"--config.data.test_split={present[1]}."
        )
    return matches[0]


def hold_out(dataset: Dataset, fraction: float, tested: Collection[int] = ()) -> Dataset:
    """Sets a fraction of each class aside, in each domain but those that are `tested` already.

    The choice depends only on the class's own images: not on the seed, nor on other classes.
    """
    domains = dataset.task_numbers
    lacking = np.setdiff1d(domains[dataset.labels != UNLABELLED], list(tested))
    is_test, has_groups = dataset.is_test.copy(), len(np.unique(dataset.units)) < len(domains)
    for domain in lacking if fraction else ():
        own = np.flatnonzero(domains == domain)
        labels = dataset.labels[own]
        if has_groups:
            rng = generator(Purpose.HOLD_OUT)
            is_test[own] = fraction_by_group(labels, dataset.units[own], fraction, rng)
            continue
        for label in dataset.classes_of(own):
            members, rng = own[labels == label], generator(Purpose.HOLD_OUT)
            is_test[members] = fraction_of_each_class(0 * members, fraction, rng, spare_one=True)
    if (is_test == dataset.is_test).all():  # No class has an image to spare.
        return dataset
    where = f" for {some([dataset.domain_names[i] for i in lacking], 3)}" if tested else ""
    note = (
        f"There is no test set{where}, so {100 * fraction:g}% of each class is held out to score "
        "on, the same images in every run. --config.data.test_fraction sets that fraction."
    )
    return without_idle(dataclasses.replace(dataset, is_test=is_test)).with_notes([note])


def on_one_side(dataset: Dataset, known: Mapping[int, bool]) -> Dataset:
    """Each unit is on the side that is `known` for it, or else where its first task has it."""
    if not dataset.groups_copies:
        return dataset
    sides = zip(dataset.units.tolist(), dataset.is_test[firsts(dataset.units)], strict=True)
    is_test = np.array([known.get(unit, side) for unit, side in sides], bool)
    return dataclasses.replace(dataset, is_test=is_test)


def moved_note(before: np.ndarray, after: np.ndarray) -> list[str]:
    """On the test images that `on_one_side` has moved."""
    count = np.count_nonzero(before & ~after)
    note = (
        "Test images that are not scored, since an earlier task trained on a copy or on their "
        f"group: {count:,}."
    )
    return [note] if count else []


def without_idle(dataset: Dataset) -> Dataset:
    """An image without a label, whose unit is held out, can be neither trained nor scored on."""
    is_idle = dataset.is_test & (dataset.labels == UNLABELLED)
    return dataset.subset(np.flatnonzero(~is_idle)) if is_idle.any() else dataset


def _without_leaks(dataset: Dataset) -> Dataset:
    """Where a task's given split cuts a unit, its test images are left out."""
    keys = dataset.units + len(dataset.units) * dataset.task_numbers.astype(int)
    is_leak = dataset.is_test & np.isin(keys, keys[~dataset.is_test])
    if not (dataset.groups_copies and is_leak.any()):
        return dataset
    leaks = [dataset.images[i] for i in np.flatnonzero(is_leak).tolist()]
    note = (
        "Test images that are not scored, since a copy or an image of their group is trained on: "
        f"{len(leaks):,} of {number_of(dataset.is_test.sum(), 'test image')} ({some(leaks, 3)})."
    )
    return dataset.subset(np.flatnonzero(~is_leak)).with_notes([note])


def _without_withheld(rows: list[Row], settings: DataSettings, notes: list[str]) -> list[Row]:
    """-1 stands for no label, unless -1 and 1 are the two classes that are trained on."""
    if settings.labels == "none":
        return [row._replace(label="") for row in rows]
    marks = {row.label for row in rows if re.fullmatch(r"[-−]1([.,]0*)?", row.label)}
    trained = {row.label for row in rows if row.split == "train" and row.label}
    others = [re.fullmatch(r"\+?1([.,]0*)?", label) for label in trained - marks]
    if not marks or (marks & trained and len(others) == 1 and all(others)):
        return rows
    notes.append(f"The label {min(marks)} is read as a missing label. If it is a class, rename it.")
    return [row._replace(label="") if row.label in marks else row for row in rows]


def _with_one_test_split(rows: list[Row], wanted: str, notes: list[str]) -> list[Row]:
    """Each task keeps the labelled images of one split. No task's rows decide for another."""
    present, chosen, told = collections.defaultdict(set), {}, list[str]()
    for row in rows:
        if row.label and row.split != "train":
            present[row.task].add(row.split)
    for task, own in present.items():
        preferred = [name for name in names.TEST_NAMES if name in own] or list(own)
        chosen[task] = choose_test(preferred, wanted, told)
    if idle := sum(row.split != "train" and not row.label for row in rows):
        notes.append(f"Test images without a label are not used ({idle:,}).")
    notes += dict.fromkeys(told)
    return [r for r in rows if r.split == "train" or (r.label and r.split == chosen[r.task])]


def _groups(rows: Sequence[Row], root: Path) -> np.ndarray:
    """From each image's stated group, which holds in every folder, or else from its name."""
    originals = [(row.label, names.original(row.path)) for row in rows]
    in_class = collections.Counter(label for label, _ in set(originals))
    keys = []
    for row, (label, original) in zip(rows, originals, strict=True):
        # A whole class may be one film, but is no one photo: `leaf_rot_7` only counts its images.
        is_alone = in_class[label] == 1 and "frame" not in posixpath.basename(row.path).lower()
        keys.append(row.path if is_alone else original)
    sizes = collections.Counter(keys)
    groups = (
        f"/{row.group}" if row.group else f"{root} {key}" * (sizes[key] > 1)
        for row, key in zip(rows, keys, strict=True)
    )
    return np.array([int(digest([group]), 16) if group else 0 for group in groups], np.uint64)


def _stamps(manifest: Manifest, may_be_missing: bool) -> np.ndarray:
    """For each row a number that changes when its file does, or its shard."""
    root, stamps, missing = manifest.root, [], []
    shards = {file: paths.stamp(root / file) for file in manifest.files if manifest.unpack}
    for row in manifest.rows:
        file = row.path
        while shards and file not in shards:
            file = posixpath.dirname(file)
        try:
            stamp = shards.get(file) or paths.stamp(root / file)
        except (OSError, ValueError):
            stamp = ()
            if not os.path.lexists(root / file):  # A dangling link is only unreadable.
                missing.append(file)
        stamps.append(int(digest([f"{row.path} {stamp}"]), 16))
    if missing and not may_be_missing:
        raise UserError(
            f"{len(missing):,} of {len(stamps):,} images are missing from {printable(root)}: "
            f"{some(missing, 3)}.\nPaths start at that folder. Restore the images, or remove "
            "what names them."
        )
    return np.array(stamps, np.uint64)
