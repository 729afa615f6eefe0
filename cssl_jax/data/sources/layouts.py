"""Which layout a folder has. docs/own-data.md has the table."""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Sequence
from pathlib import Path

from cssl_jax.data.dataset import Dataset, DataSettings
from cssl_jax.data.sources import entries, folders, walking
from cssl_jax.data.sources.entries import Entry
from cssl_jax.data.sources.listing import Listing
from cssl_jax.data.sources.shards import parquet, webdataset
from cssl_jax.data.sources.sidecars import joining, label_tables, split_lists
from cssl_jax.data.sources.sidecars.finder import Finder
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import UserError, number_of, printable, some

_SHARDS = {"parquet": parquet, "webdataset": webdataset}
_SIDECARS = {"tables": label_tables, "lists": split_lists}
_FIGURES = 3  # So many images beside shards belong to their description.
_LIKE_DATA = {"csv", "tsv", "jsonl", "json", "xlsx", "xls", "ods", "txt", "xml", "mat", "parquet"}
_LIKE_DATA |= {"tar", "gz", "tgz", "zip", "arrow", "tfrecord", "tfrecords", "npy", "npz", "h5"}
_MANY = 5
_HINTS = {
    ("csv", "tsv"): " A table gives labels if it has the columns path and label.",
    ("gz", "tgz", "zip"): " What is compressed must be unpacked first.",
    ("arrow",): " Hugging Face's Arrow files must be saved with to_parquet first.",
}


def has_data(top: Folder) -> bool:
    return top.has_images or bool(shards_in(top))


def read(top: Folder, settings: DataSettings, *, is_task: bool = False) -> Dataset:
    """`is_task` is for one folder of a stream, which may have a single class."""
    listing = Listing(top.path)
    if shards := shards_in(top):
        [(layout, used)] = shards.items()
        found = _in_a_split(packed(listing, layout, used), listing.notes)
        origin = f"the shards of {top.path}"
    else:
        placed, said = _said(top, settings, listing.notes)
        used = [*said]
        layout = " and ".join(dict.fromkeys(map(joining.layout_of, used))) or "folders"
        found = joining.joined(placed, said, settings, listing.notes) if used else []
        origin = f"the images of {top.path}, with {some(used, 3)}"
    if settings.layout not in ("auto", layout):
        raise UserError(
            f"data.layout is {settings.layout}, but {printable(top.path)} has no such files that "
            "name or hold images. Leave it at auto."
        )
    if used:
        dataset = entries.dataset(listing, found, origin, settings, is_task)
    else:
        dataset = folders.read(top, settings, is_task=is_task)
    ignored = tuple(itertools.filterfalse({*used}.__contains__, top.others()))
    notes = (*dataset.notes, *left_out(top, {*used}, images_too=bool(shards)))
    return dataclasses.replace(dataset, layout=layout, ignored=ignored, notes=notes)


def read_shard(file: Path, settings: DataSettings) -> Dataset:
    listing, layout = Listing(file.parent), shard_layout(file.name)
    found = _in_a_split(packed(listing, layout, [file.name]), listing.notes)
    dataset = entries.dataset(listing, found, f"the shard {file}", settings, is_task=False)
    return dataclasses.replace(dataset, layout=layout)


def shard_layout(name: str) -> str:
    """Empty for a file that is no shard."""
    return next((layout for layout, kind in _SHARDS.items() if kind.is_shard(name)), "")


def shards_in(top: Folder) -> dict[str, list[str]]:
    """The one layout of shards that `top` is to be read by, if any, with its files."""
    settings, found = top.settings, collections.defaultdict(list)
    for file in () if settings.is_first_release else top.visible_others():
        if (layout := shard_layout(file)) and settings.layout in ("auto", layout):
            found[layout].append(file)
    if settings.layout == "auto" and found and len(top.images(deep=True)) > _FIGURES:
        found["webdataset"] = [*filter(webdataset.is_numbered, found["webdataset"])]
        found["parquet"] = [f for f in found["parquet"] if parquet.holds_images(top.path / f)]
        found["folders"] = top.images(deep=True) if any(found.values()) else []
    if len(fitting := {layout: own for layout, own in found.items() if own}) > 1:
        flags = " or ".join(f"--config.data.layout={layout}" for layout in fitting)
        held = " and ".join(f"{layout} ({some(own, 1)})" for layout, own in fitting.items())
        raise UserError(f"{printable(top.path)} fits the layouts {held}.\nChoose with {flags}.")
    return fitting


def packed(listing: Listing, layout: str, shards: Sequence[str]) -> list[Entry]:
    """The images in shards, which `listing` is made to unpack."""
    reader = _SHARDS[layout].Shards(listing.root, listing.notes)
    listing.unpack, listing.shards = reader.unpack, shards
    if not (found := [entry for shard in shards for entry in reader.entries(shard)]):
        raise UserError(f"There are no images in {some(shards, 3)} of {printable(listing.root)}.")
    if layout == "webdataset" and not any(entry.label for entry in found):
        listing.notes.append(
            "No sample has a .cls or a label in its .json. If this is an archive of class folders, "
            "unpack it."
        )
    return found


def _in_a_split(found: list[Entry], notes: list[str]) -> list[Entry]:
    """Images without a split are trained on, unless others are marked for that."""
    if not any(entry.split == "train" for entry in found):
        return [entry._replace(split=entry.split or "train") for entry in found]
    if unused := [entry.path for entry in found if not entry.split]:
        notes.append(
            f"Not used, as they are in no split ({len(unused):,}): {some(unused, 3)}. A shard has "
            "one if its name has train or test."
        )
    return [entry for entry in found if entry.split]


def left_out(top: Folder, used: Collection[str] = (), images_too: bool = False) -> list[str]:
    """Notes on all that looks like images or labels, and is not read."""
    notes = []
    kinds: dict[str, list[str]] = {}
    if companions := top.companions():
        notes.append(
            f"Masks and their like are left out ({len(companions):,}): {some(companions, 3)}. "
            "If they are images to learn from, pass --config.data.companions=keep."
        )
    others = [file for file in top.visible_others() if file not in used]
    if unread := [*filter(walking.is_unread_photo, others)]:
        notes.append(
            f"Photos in a format that cannot be read are left out ({len(unread):,}): "
            f"{some(unread, 3)}. Convert them to JPEG."
        )
    for file in [*others, *(top.images(deep=True) if images_too else ())]:
        name = file.rpartition("/")[2].lower()
        if not walking.is_unread_photo(file) and not name.startswith(("readme", "licen")):
            kinds.setdefault(walking.suffix(name), []).append(file)
    kinds = {kind: own for kind, own in kinds.items() if _is_like_data(kind, own)}
    if kinds:
        hints = "".join(hint for of_kinds, hint in _HINTS.items() if kinds.keys() & of_kinds)
        notes.append(f"Not read: {some(map(_counted, kinds, kinds.values()), 6)}.{hints}")
    return notes


def _is_like_data(kind: str, files: list[str]) -> bool:
    return kind in _LIKE_DATA or len(files) >= _MANY or walking.is_image(files[0])


def _counted(kind: str, files: list[str]) -> str:
    if len(files) == 1:
        return files[0]
    return f"{number_of(len(files), f'.{kind} file' if kind else 'file')} such as {files[0]}"


def _said(
    top: Folder, settings: DataSettings, notes: list[str]
) -> tuple[dict[str, Entry], dict[str, list[Entry]]]:
    """What the folders say of the images, and by file what tables and lists do."""
    asked = [kind for name, kind in _SIDECARS.items() if settings.layout in ("auto", name)]
    if settings.is_first_release or not any(kind.files(top) for kind in asked):
        return {}, {}
    finder = Finder(top)
    said = {file: own for kind in asked for file, own in kind.read(top, finder, notes).items()}
    return finder.placed, said
