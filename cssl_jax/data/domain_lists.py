"""DomainNet's layout: `<domain>_train.txt` and `<domain>_test.txt`, of `<path> <label>` lines.

The labels come from the lists. Sorting DomainNet's folder names would mislabel most classes.
"""

import codecs
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cssl_jax.data.dataset import Dataset
from cssl_jax.data.files import Listing, natural
from cssl_jax.errors import UserError, some

MAX_LABEL = 99_999
_LINE = re.compile(r"(?P<path>.*\S)\s+(?P<label>[0-9]{1,9})")


class Entry(NamedTuple):
    path: str
    label: int
    place: str  # The file and line, for messages.


def domains_in(root: Path) -> list[str]:
    lists = (file.name for file in root.glob("*_train.txt") if not file.name.startswith("."))
    return sorted((name.removesuffix("_train.txt") for name in lists), key=natural)


def read(root: Path, domains: Sequence[str] = ()) -> Dataset:
    """The named domains in that order, or all in natural order."""
    present = domains_in(root)
    if missing := [name for name in domains if name not in present]:
        raise UserError(
            f"{root} has no {missing[0]}_train.txt. Its domains are {some(present, 10)}.\n"
            "Choose among them with --config.scenario.domains."
        )
    domains = tuple(domains or present)
    listing, first_of_class, domain_of_image = Listing(root), dict[int, Entry](), []
    for index, domain in enumerate(domains):
        for split in "train", "test":
            entries = list(parse(root / f"{domain}_{split}.txt"))
            for entry in entries:
                _check_same_class(first_of_class.setdefault(entry.label, entry), entry)
            listing.add([e.path for e in entries], [e.label for e in entries], split == "test")
            domain_of_image += [index] * len(entries)
    dataset = listing.dataset(_class_names(first_of_class), f"the list files of {root}")
    return dataclasses.replace(dataset, domain_names=domains, domains=np.array(domain_of_image))


def parse(file: Path) -> Iterator[Entry]:
    if not file.is_file():
        raise UserError(f"{file} is missing. Each domain needs a list for train and one for test.")
    lines = re.split(r"\r\n|\r|\n", _text(file))
    if not any(line.strip() for line in lines):
        raise UserError(f"{file} is empty. It needs a line `<path> <label>` for each image.")
    for number, line in enumerate(lines, start=1):
        # Lists that were joined with `cat` can have a byte-order mark on any line.
        if not (line := line.replace("\ufeff", "").strip()):
            continue
        match, place = _LINE.fullmatch(line), f"{file}, line {number}"
        if not match or int(match["label"]) > MAX_LABEL:
            raise UserError(
                f"{place}: expected `<path> <label>` with a label from 0 to {MAX_LABEL}, "
                f"but found {line[:120]!r}."
            )
        path = match["path"].strip('"').replace("\\", "/").removeprefix("./")
        yield Entry(path, int(match["label"]), place)


def _text(file: Path) -> str:
    content = file.read_bytes()
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UserError(f"The text encoding of {file} is unknown. Save it as UTF-8.")
    return text


def _class_folder(entry: Entry) -> str:
    """`dog` in `<domain>/dog/1.jpg`, or nothing if the images are not in class folders."""
    parts = entry.path.split("/")
    return parts[-2] if len(parts) > 2 else ""


def _check_same_class(first: Entry, entry: Entry) -> None:
    names = _class_folder(first), _class_folder(entry)
    if all(names) and names[0].lower() != names[1].lower():
        raise UserError(
            f"Label {entry.label} is {names[0]!r} in {first.place}, but {names[1]!r} in "
            f"{entry.place}.\nA label must mean one class folder in all the lists."
        )


def _class_names(first_of_class: dict[int, Entry]) -> list[str]:
    names = {label: _class_folder(entry) for label, entry in first_of_class.items()}
    if not all(names.values()) or len(set(names.values())) < len(names):
        names = {label: str(label) for label in names}
    return [names.get(label, "") for label in range(max(names) + 1)]
