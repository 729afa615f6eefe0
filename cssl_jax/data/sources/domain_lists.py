"""DomainNet's layout: `<domain>_train.txt` and `<domain>_test.txt`, of `<path> <label>` lines.

The labels come from the lists. Sorting DomainNet's folder names would mislabel most classes.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cssl_jax.data.dataset import Dataset, DataSettings
from cssl_jax.data.sources.listing import Listing, as_stored, composed, natural
from cssl_jax.data.sources.text import text_files
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import UserError, printable, some

MAX_LABEL = 99_999
_LIST = re.compile(r"(.+)_(train|test)\.txt", re.IGNORECASE)
_LINE = re.compile(r"(?P<path>.*\S)\s+(?P<label>[0-9]{1,9})")
_IMAGE_AND_LABEL = re.compile(r"\.[A-Za-z]{3,4}\"?[ \t]+[0-9]+[ \t]*([\r\n]|$)")


class Entry(NamedTuple):
    path: str
    label: int
    place: str  # The file and line, for messages.


def domains_in(root: Path) -> list[str]:
    return sorted((domain for domain, split in _lists(root) if split == "train"), key=natural)


def recognises(root: Path, settings: DataSettings) -> bool:
    """Lists of ids, or without labels, are those of the layout `lists`."""
    if settings.is_first_release or settings.layout == "domain_lists" or not domains_in(root):
        return bool(domains_in(root))
    texts = (text_files.read(root / name) for name in _lists(root).values())
    return any(map(_IMAGE_AND_LABEL.search, texts))


def read(root: Path, settings: DataSettings, domains: Sequence[str] = ()) -> Dataset:
    """The named domains in that order, or all in natural order."""
    present, lists = domains_in(root), _lists(root)
    if missing := [name for name in domains if name not in present]:
        raise UserError(
            f"{printable(root)} has no {printable(missing[0])}_train.txt. Its domains are "
            f"{some(present, 10)}.\nChoose among them with --config.scenario.domains."
        )
    domains = tuple(domains or present)
    listing, first_of_class = Listing(root), dict[int, Entry]()
    for index, domain in enumerate(domains):
        for split in "train", "test":
            for entry in parse(root / lists.get((domain, split), f"{domain}_{split}.txt")):
                _check_same_class(first_of_class.setdefault(entry.label, entry), entry)
                listing.add([entry.path], entry.label, split == "test", index)
    origin = f"the list files of {root}"
    return listing.dataset(_class_names(first_of_class), origin, settings, domains)


def parse(file: Path) -> Iterator[Entry]:
    if not file.is_file():
        raise UserError(
            f"{printable(file)} is missing. Each domain needs a list for train and one for test."
        )
    lines = re.split(r"\r\n|\r|\n", text_files.read(file))
    if not any(line.strip() for line in lines):
        raise UserError(
            f"{printable(file)} is empty. It needs a line `<path> <label>` for each image."
        )
    for number, line in enumerate(lines, start=1):
        if not (line := line.strip()):
            continue
        match, place = _LINE.fullmatch(line), f"{printable(file)}, line {number}"
        if not match or int(match["label"]) > MAX_LABEL:
            raise UserError(
                f"{place}: expected `<path> <label>` with a label from 0 to {MAX_LABEL}, "
                f"but found {line[:120]!r}."
            )
        yield Entry(as_stored(file.parent, match["path"]), int(match["label"]), place)


def _lists(root: Path) -> dict[tuple[str, str], str]:
    """The file's name for each domain and split, in whatever case its ending is."""
    matches = (_LIST.fullmatch(name) for name in Folder(root).files())
    return {(match[1], match[2].lower()): match[0] for match in matches if match}


def _class_folder(entry: Entry) -> str:
    """`dog` in `<domain>/dog/1.jpg`, or nothing if the images are not in class folders."""
    parts = entry.path.split("/")
    return composed(parts[-2]) if len(parts) > 2 else ""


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
