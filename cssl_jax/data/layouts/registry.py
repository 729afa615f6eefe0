"""Every layout by its name, and which of them a folder has. docs/data.md has the table."""

import collections
import dataclasses
import fnmatch
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cssl_jax.data import names
from cssl_jax.data.dataset import Dataset, Deliveries, Source
from cssl_jax.data.images.pixels import Reading
from cssl_jax.data.layouts import folders, lists, shards, sidecars, tables, walking
from cssl_jax.data.layouts.walking import Folder
from cssl_jax.data.manifest import Manifest, dataset_of
from cssl_jax.errors import UserError, number_of, printable, some

# A new layout goes in one of these two, and `data.layout` then takes its name.
# Files that hold the images themselves: a class with `is_shard`, `rows`, `unpack` and `notes`.
SHARDS: dict[str, Any] = {"parquet": shards.Parquet, "webdataset": shards.WebDataset}
# Files that describe the images beside them: a function that gives each file's rows.
SIDECARS = {"tables": sidecars.read_tables, "lists": lists.read}
NAMES = ("auto", "folders", "domain_lists", *SIDECARS, *SHARDS)

_UNREAD_PHOTOS = ("jp2", "jxl", "dng", "cr2", "cr3", "nef", "arw")
_LIKE_DATA = {"csv", "tsv", "jsonl", "json", "xlsx", "xls", "ods", "txt", "xml", "mat", "parquet"}
_LIKE_DATA |= {"tar", "gz", "tgz", "zip", "arrow", "tfrecord", "tfrecords", "npy", "npz", "h5"}
_MANY = 5
_HINTS = {
    ("csv", "tsv"): (
        " A table gives labels if it has the columns path and label. One from `classify` gives "
        "none until its column confidence is removed."
    ),
    ("gz", "tgz", "zip"): " Unpack any compressed files first.",
    ("arrow",): " Hugging Face's Arrow files must be saved with to_parquet first.",
    _UNREAD_PHOTOS: " Raw photos and newer JPEGs must be converted to JPEG first.",
}
_NO_FOLDER = (
    "It is a file or a link that leads nowhere, and a task is a folder. If it is an archive, "
    "unpack it. A table is read in a task's folder, or as the path if it has the column task."
)
_MASKS = "It seems to hold segmentation masks. If it is a task, pass --config.data.companions=keep."
# What browsers and copying tools call a file until it is whole. The last is rsync's.
_ARRIVING = re.compile(
    r"(?is).*\.(part|partial|filepart|crdownload|download|tmp|aria2)|(.*/)?\.[^/]+\.\w{3,4}\.\w{6}"
)


def has_data(top: Folder) -> bool:
    return top.has_images or bool(_shards_in(top)[1])


def read_folder(top: Folder, is_task: bool = False) -> Manifest:
    """As shards, or else by its tables and lists, or else by its folders alone."""
    asked = top.settings.layout
    manifest = read_shards(top) or _read_sidecars(top)
    if asked not in ("auto", manifest.layout if manifest else "folders"):
        raise UserError(
            f"data.layout is {asked}, but {printable(top.path)} has no files of that layout. "
            "Leave it at auto."
        )
    manifest = manifest or dataclasses.replace(folders.read(top, is_task), layout="folders")
    used = set(manifest.files)
    manifest.ignored = [file for file in top.others() if file not in used]
    manifest.notes += left_out(top, manifest)
    return manifest


def read_shards(top: Folder) -> Manifest | None:
    layout, files = _shards_in(top)
    return _unpacked(top.path, layout, files, f"the shards of {top.path}") if files else None


def read_file(file: Path) -> Manifest | None:
    """A manifest, or one shard."""
    if tables.is_manifest(file.name):
        return tables.read_manifest(file, sidecars.read_alone)
    if walking.suffix(file.name) in ("json", "jsonl"):
        return sidecars.read_alone(file)
    layout = shard_layout(file)
    return _unpacked(file.parent, layout, [file.name], f"the shard {file}") if layout else None


def shard_layout(file: Path) -> str:
    """Empty for a file that is no shard."""
    return next((name for name, kind in SHARDS.items() if kind.is_shard(file)), "")


def _shards_in(top: Folder) -> tuple[str, list[str]]:
    """The one layout of shards that `top` is to be read by, if any, with its files."""
    asked, images = top.settings.layout, top.images(deep=True)
    is_beside_images = asked == "auto" and len(images) > walking.FIGURES
    found = collections.defaultdict(list)
    for file in top.visible_others():
        for layout, kind in SHARDS.items():
            if asked in ("auto", layout) and kind.is_shard(top.path / file, is_beside_images):
                found[layout].append(file)
    if found and is_beside_images:
        found["folders"] = images
    if len(found) > 1:
        flags = " or ".join(f"--config.data.layout={layout}" for layout in found)
        held = " and ".join(f"{layout} ({some(files, 1)})" for layout, files in found.items())
        raise UserError(f"{printable(top.path)} fits the layouts {held}.\nChoose with {flags}.")
    return next(iter(found.items()), ("", []))


def read_domains(top: Folder, chosen: Sequence[str]) -> Dataset:
    """The `chosen` folders in that order, as the domains of a fixed scenario."""
    found = folders.by_name(list(filter(has_data, top.folders())))
    if missing := [name for name in chosen if names.composed(name) not in found]:
        raise UserError(
            f"scenario.domains names {some(missing)}, but the folders with images in {top.path} "
            f"are {some(found) or 'none'}. Set --config.scenario.domains=A,B,C to some of those."
        )
    parts = {name: _read_task(found[names.composed(name)]) for name in chosen}
    return _joined(parts, top, "domain")


def read_inbox(top: Folder, seen: Collection[str]) -> Dataset:
    """Each folder of a stream as a domain. How those in `seen` are read is not told again."""

    def is_wanted(name: str) -> bool:
        return not any(name == p or fnmatch.fnmatchcase(name, p) for p in top.settings.ignore)

    train, loose = folders.train_folder(top), list(filter(is_wanted, top.images()))
    sides = set(names.splits([folder.name for folder in top.filled()]).values())
    if train and train.name.lower() not in names.TRAIN_NAMES and len(sides) == 1:
        train = None  # `train1` is a task, unless there is a test folder too.
    if (train and is_wanted(train.name)) or loose:
        held = train.prefix if train else f"images of no task ({some(loose, 3)})"
        raise UserError(
            f"{printable(top.path)} holds {held}, but a stream has only a folder for each task.\n"
            "Move them into a task's folder, or use --config=adapt or configs/folder.py."
        )
    passed_over = {names.composed(name): _NO_FOLDER for name in top.files() if is_wanted(name)}
    passed_over |= {names.composed(name): _MASKS for name in sorted(top.masks)}
    parts, waiting, ignored = {}, {}, top.others(deep=False)
    for name, folder in folders.by_name(top.folders()).items():
        if not is_wanted(name):
            passed_over[name] = "data.ignore names it."
            continue
        ignored += folder.others()
        if arriving := list(filter(_ARRIVING.fullmatch, folder.others())):
            waiting[name] = (
                f"It seems to be still copying. If it is complete, remove {some(arriving, 3)}."
            )
        if _has_only_tests(folder):  # A copy goes by the alphabet, so test/ comes first.
            waiting.setdefault(name, "It has only test images. Its train/ may be arriving.")
        elif has_data(folder) and (name in seen or not arriving):
            parts[name] = _read_task(folder)
        if name not in parts or not parts[name].images:
            waiting.setdefault(name, "It has no readable image.")
    dataset, deliveries = _joined(parts, top, "task", seen), Deliveries(waiting, passed_over)
    return dataclasses.replace(dataset, ignored=tuple(ignored), deliveries=deliveries)


def left_out(top: Folder, manifest: Manifest | None = None) -> list[str]:
    """Notes on masks, and on other files that look like data and are no part of the `manifest`."""
    notes, kinds = [], collections.defaultdict(list)
    if masks := top.all_masks():
        notes.append(
            f"Images that look like segmentation masks are left out ({len(masks):,}): "
            f"{some(masks, 3)}. If they are images to learn from, pass "
            "--config.data.companions=keep."
        )
    used = set(manifest.files if manifest else ())
    images = top.images(deep=True) if manifest and manifest.unpack else []
    for file in top.visible_others() + images:
        name = file.rpartition("/")[2].lower()
        if file not in used and not name.startswith(("readme", "licen")):
            kinds[walking.suffix(name)].append(file)
    # A command that wants only images, and has some, is not told of tables and their like.
    counted, tells_all = [], manifest or not top.has_images
    for kind, files in kinds.items():
        is_picture = kind in _UNREAD_PHOTOS or walking.is_image(files[0])
        if is_picture or (tells_all and (kind in _LIKE_DATA or len(files) >= _MANY)):
            count = number_of(len(files), f".{kind} file" if kind else "file")
            counted.append(f"{count} such as {files[0]}" if len(files) > 1 else files[0])
    hints = "".join(hint for of_kinds, hint in _HINTS.items() if kinds.keys() & of_kinds)
    return [*notes, f"Not read: {some(counted, 6)}.{hints}"] if counted else notes


def _unpacked(root: Path, layout: str, files: Sequence[str], origin: str) -> Manifest:
    reader = SHARDS[layout](root)
    if not (rows := [row for shard in files for row in reader.rows(shard)]):
        raise UserError(f"There are no images in {some(files, 3)} of {printable(root)}.")
    notes = list(dict.fromkeys(reader.notes))
    return Manifest(
        root, tables.with_classes(rows, notes), origin, layout, notes, files, reader.unpack
    )


def _read_sidecars(top: Folder) -> Manifest | None:
    finder, notes, stated = sidecars.Finder(top), list[str](), {}
    for layout, read in SIDECARS.items():
        if top.settings.layout in ("auto", layout) and (found := read(finder, notes)):
            stated[layout] = found
    if not (files := [file for found in stated.values() for file in found]):
        return None
    rows = sidecars.joined(finder, stated, notes)
    origin = f"the images of {top.path}, with {some(files, 3)}"
    return Manifest(top.path, rows, origin, " and ".join(stated), notes, files)


def _read_task(folder: Folder) -> Dataset:
    """It is read on its own, so that its split depends on no other folder."""
    manifest = read_folder(dataclasses.replace(folder, prefix=""), is_task=True)
    return dataset_of(manifest, folder.settings, is_task=True)


def _joined(
    parts: dict[str, Dataset], top: Folder, what: str, seen: Collection[str] = ()
) -> Dataset:
    """Each part is a domain, and a class's name means the same class in all."""
    every = list(parts.values())
    classes = tuple(dict.fromkeys(names.spellings(c for p in every for c in p.classes).values()))
    images, labels, groups, about = list[Source](), [], list[int](), collections.defaultdict(list)
    for name, part in parts.items():
        groups += [] if part.groups is None else part.groups.tolist()
        labels += part.relabelled(classes).labels.tolist()
        images += part.images
        for note in part.notes if part.images and name not in seen else ():
            about[note].append(name)
    return Dataset(
        images=images,
        classes=classes,
        labels=np.array(labels, np.int32),
        is_test=np.array([is_test for part in every for is_test in part.is_test], bool),
        origin=f"the {what} folders of {printable(top.path)}",
        domain_names=tuple(parts),
        domains=np.repeat(np.arange(len(every), dtype=np.int32), [len(p.images) for p in every]),
        groups=np.array(groups, np.uint64),
        groups_copies=top.settings.groups_copies,
        reading=Reading.of(top.settings),
        cached_as="files",
        layout=" and ".join(dict.fromkeys(part.layout for part in every)),
        notes=tuple(f"{some(own, 3)}: {note}" for note, own in about.items()),
        faults=tuple(fault for part in every for fault in part.faults),
        is_too_faulty=any(part.is_too_faulty for part in every),
    )


def _has_only_tests(folder: Folder) -> bool:
    filled = folder.filled()
    are_tests = all(each.name.lower() in names.TEST_NAMES and each.filled() for each in filled)
    return folder.settings.labels == "auto" and bool(filled) and are_tests and not folder.images()
