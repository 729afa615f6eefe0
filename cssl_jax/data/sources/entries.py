"""A data set from a record for each image, whichever layout gave the records."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cssl_jax.data.dataset import UNLABELLED, Dataset, DataSettings
from cssl_jax.data.sources import splits
from cssl_jax.data.sources.listing import Listing, composed, natural
from cssl_jax.data.sources.naming import names, task_order
from cssl_jax.errors import UserError, printable, some

MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")
# The headings of a column of labels, in the order in which they are preferred.
LABELS = ["label", "labels", "class", "classname", "category", "labelname", "finelabel", "target"]
LABELS += ["classid", "classlabel", "categoryid", "cls", "species", "breed", "diagnosis", "dx"]
GROUPS = ("group", "groupid", "patient", "patientid", "subjectid", "videoid", "lesionid")


class Entry(NamedTuple):
    path: str
    label: str = ""  # Empty for none, as are the task and the group.
    task: str = ""
    split: str = "train"  # Or one of `names.TEST_NAMES`.
    group: str = ""


def dataset(
    listing: Listing, entries: Sequence[Entry], origin: str, settings: DataSettings, is_task: bool
) -> Dataset:
    """`listing` is empty, but for its root, its notes and any shards."""
    notes = listing.notes
    if not any(entry.split == "train" for entry in entries):
        raise UserError(
            f"In {printable(origin)} there is no image whose split is train. Mark those to train "
            "on, or give no split, and some of each class are held out."
        )
    if settings.labels == "none":
        entries = [entry._replace(label="") for entry in entries]
    if not settings.is_first_release:
        entries = _without_withheld(entries, notes)
    if idle := sum(entry.split != "train" and not entry.label for entry in entries):
        notes.append(f"Images for testing that have no label are not used ({idle:,}).")
    tests = _test_splits(entries, settings, notes)
    entries = [e for e in entries if e.split == "train" or (e.label and e.split == tests[e.task])]
    classes = _numbered(sorted({entry.label for entry in entries} - {""}, key=natural))
    tasks = _numbered(task_order.in_order({e.task for e in entries} - {""}, settings, notes))

    def place(entry: Entry) -> tuple:  # As in folders, so that the order of the rows is no matter.
        group = tasks.get(entry.task, 0), entry.split != "train", classes.get(entry.label, -1)
        return *group, [natural(part) for part in entry.path.split("/")]

    for entry in entries if listing.shards else sorted(entries, key=place):
        label, task = classes.get(entry.label, UNLABELLED), tasks.get(entry.task, 0)
        listing.add([entry.path], label, entry.split != "train", task, entry.group)
    found = listing.dataset(list(classes), origin, settings, list(tasks)).without_empty_classes()
    return splits.hold_out(found, settings, is_task, [tasks.get(task, 0) for task in tests])


def value_of(cell: str) -> str:
    """A label or a group. Empty for `NA` and the like."""
    return "" if cell in MISSING else composed(cell)


def split_of(text: str, place: str) -> str:
    """From a table's cell. Empty where it is."""
    split, rest = names.split(text)
    if text and (not split or rest):
        raise UserError(f"{place}: the split is {text!r}. Write train, val or test.")
    return split


def check_spelling(seen: dict[tuple[str, str], str], entry: Entry, place: str) -> None:
    """Refuses what a spreadsheet or a typist has respelt in some rows: `Cat`, or `1.0`."""
    for column, name in ("label", entry.label), ("task", entry.task), ("group", entry.group):
        loosely = re.sub(r"(?<=.)[.,]0*$", "", unicodedata.normalize("NFKC", name).casefold())
        if (other := seen.setdefault((column, loosely), name)) != name:
            raise UserError(
                f"{place}, has the {column} {name!r}, and an earlier one {other!r}. "
                "Spell them alike, or clearly apart."
            )


def _without_withheld(entries: Sequence[Entry], notes: list[str]) -> Sequence[Entry]:
    """-1 stands for no label, unless -1 and 1 are the two classes that are trained on."""
    marks = {e.label for e in entries if re.fullmatch(r"[-−]1([.,]0*)?", e.label)}
    trained = {e.label for e in entries if e.split == "train" and e.label}
    others = [re.fullmatch(r"\+?1([.,]0*)?", label) for label in trained - marks]
    if not marks or (marks & trained and len(others) == 1 and all(others)):
        return entries
    notes.append(
        f"The label {some(sorted(marks))} is read as withheld. If it is a class, rename it."
    )
    return [entry._replace(label="") if entry.label in marks else entry for entry in entries]


def _test_splits(
    entries: Sequence[Entry], settings: DataSettings, notes: list[str]
) -> dict[str, str]:
    """The split to score on, for each task that has one. No task's rows decide for another."""
    present, chosen, told = collections.defaultdict(set), {}, list[str]()
    for entry in entries:
        if entry.label:
            present[entry.task].add(entry.split)
    for task, own in present.items():
        if name := splits.choose_test([n for n in names.TEST_NAMES if n in own], settings, told):
            chosen[task] = name
    notes += dict.fromkeys(told)
    return chosen


def _numbered(ordered: Iterable[str]) -> dict[str, int]:
    return {name: i for i, name in enumerate(ordered)}
