"""Reads the data that a config or a command names, in whichever form the user has them."""

import dataclasses
import functools
import logging
import threading
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from cssl_jax.data.dataset import Dataset, File, Given, ImageLike, unlabelled
from cssl_jax.data.images import pixels
from cssl_jax.data.layouts import folders, lists, public, registry, walking
from cssl_jax.data.layouts.walking import Folder
from cssl_jax.data.manifest import (
    Manifest,
    Row,
    are_too_many,
    dataset_of,
    inspected,
    moved_note,
    on_one_side,
    without_idle,
)
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError, printable, some
from cssl_jax.system import paths

log = logging.getLogger(__name__)

TIGHTLY_CROPPED = ("cifar10", "cifar100", "stl10", "digits")  # Tested whole, with no margin cut.


def load(
    settings: DataSettings,
    domains: Sequence[str] = (),
    key: str = "data.path",
    quietly: bool = False,
) -> Dataset:
    """As `read`, and tells the user how the data were read and what is left out."""
    return announced(read(settings, domains, key), settings, quietly)


def read(settings: DataSettings, domains: Sequence[str] = (), key: str = "data.path") -> Dataset:
    """The data set, with all its domains or only `domains`. `key` names the path in messages."""
    dataset = public.checked(read_as_found(settings, domains, key), settings.name, key)
    if len(dataset.classes) == 1 and not dataset.domain_names:
        note = f"There is only the class {dataset.classes[0]}, so nothing is scored."
        dataset = dataset.subset(np.flatnonzero(~dataset.is_test)).with_notes([note])
    moved = on_one_side(dataset, {})
    moved = moved.with_notes(moved_note(dataset.is_test, moved.is_test))
    return with_pixel_range(without_idle(moved))


def read_as_found(
    settings: DataSettings, domains: Sequence[str], key: str, seen: Collection[str] | None = None
) -> Dataset:
    """Without an estimated pixel range. Given the folders that were `seen`, it reads a stream."""
    name = settings.name
    domains = domains or (public.DOMAINNET if name == "domainnet" else ())
    if settings.layout not in registry.NAMES:
        choices = ", ".join(registry.NAMES)
        raise UserError(f"data.layout is {settings.layout!r}, but must be one of {choices}.")
    if name == "digits" and settings.path:
        raise UserError(f"The digits are bundled. For the images in {key}, use --config=folder.")
    if settings.path:
        dataset = _from_path(settings, domains, key, seen)
    elif name == "folder":
        raise UserError(f"This config needs your images.\n{_remedy(name, key)}")
    else:
        try:
            dataset = public.digits() if name == "digits" else public.download(settings, domains)
        except UserError as error:
            raise UserError(f"{error}\n{_remedy(name, key)}") from error
    if domains and tuple(domains) != dataset.domain_names:
        raise UserError(
            f"Domains are named ({some(domains)}), but {dataset.origin} has none to choose from. "
            "Leave scenario.domains unset. A manifest's tasks are chosen by removing rows."
        )
    return dataset


def announced(
    dataset: Dataset, settings: DataSettings, quietly: bool, may_be_empty: bool = False
) -> Dataset:
    """Logs its notes, and refuses or logs its faults."""
    for note in () if quietly else dataset.notes:
        log.info("%s", printable(note))
    require_readable(dataset, settings, may_be_empty)
    if dataset.faults:
        log.warning("%s", _faults(dataset, ", and are left out", 10))
    return dataset


def require_readable(dataset: Dataset, settings: DataSettings, may_be_empty: bool) -> None:
    if dataset.faults and dataset.is_test.all() and not may_be_empty:
        raise UserError(_faults(dataset, ", so none is left to train on", 3))
    needed = "skip_all" if dataset.is_too_faulty else "skip"
    if dataset.faults and settings.unreadable not in (needed, "skip_all"):
        remedy = f"To go on without them, pass --config.data.unreadable={needed}."
        raise UserError(f"{_faults(dataset, '', 3)}\n{remedy}")


def with_pixel_range(dataset: Dataset, is_trained_on: bool = True) -> Dataset:
    """One range for all the images of more than 8 bits: the stated one, or their own."""
    extents = _extents(dataset)
    if dataset.pixel_range or not len(extents):
        return dataset
    ends = pixels.estimate(extents[~dataset.is_test], whole_bits=not is_trained_on)
    ends = ends or pixels.estimate(extents)
    if not ends:
        return dataset
    note = f"In images of more than 8 bits, {ends[0]:g} is black and {ends[1]:g} is white. "
    if is_trained_on:
        note += "A run keeps this estimate. --config.data.pixel_range=BLACK,WHITE states another."
    else:
        note += "The run has no data.pixel_range, so other images may get another range."
    reading = dataclasses.replace(dataset.reading, range=ends)
    return dataclasses.replace(dataset, reading=reading).with_notes([note])


def clipping(dataset: Dataset) -> str:
    """In words, if a tenth of its deep images reach well beyond its range. Otherwise empty."""
    extents = _extents(dataset)
    if not (dataset.pixel_range and np.isfinite(extents).any()):
        return ""
    low, high = np.nanquantile(extents[:, 0], 0.1), np.nanquantile(extents[:, 1], 0.9)
    black, white = dataset.pixel_range
    if max(black - low, high - white) <= 0.1 * (white - black):
        return ""
    return (
        f"Values of more than 8 bits go from {low:g} to {high:g}, and the run cuts off all outside "
        f"{black:g} to {white:g}."
    )


def find(path: Path, settings: DataSettings) -> Manifest:
    """A folder's images in natural order, a manifest's or shards' in theirs, or the one image."""
    remedy = "Give a folder of images or shards, one image, or a CSV manifest."
    if not path.exists():
        raise UserError(f"{printable(path)} does not exist. {remedy}")
    if not path.is_dir():
        found = registry.read_file(path) or Manifest(path.parent, [Row(path.name)], str(path))
        return dataclasses.replace(found, notes=[]) if found.unpack else found
    top = Folder(path, dataclasses.replace(settings, labels="auto"))
    if packed := registry.read_shards(top):
        return dataclasses.replace(packed, notes=registry.left_out(top, packed))
    notes = registry.left_out(top)
    if not top.has_images:
        raise UserError(f"{printable(path)} holds no images. {notes[-1] if notes else remedy}")
    return Manifest(path, [Row(file) for file in top.images(deep=True)], str(path), notes=notes)


def find_all(given: Sequence[Path], settings: DataSettings) -> list[Manifest]:
    """As `find`, for each path in turn. An image that an earlier one has is not listed again."""
    found, seen = list[Manifest](), set[Path]()
    for manifest in (find(path, settings) for path in given):
        if given[1:]:
            manifest.rows = [row for row in manifest.rows if manifest.root / row.path not in seen]
            seen.update(manifest.root / row.path for row in manifest.rows)
        # A shell's pattern gives thousands of images, which are then checked together.
        if found and found[-1].root == manifest.root and not (found[-1].unpack or manifest.unpack):
            found[-1].rows += manifest.rows
            found[-1].notes += manifest.notes
        elif manifest.rows:
            found.append(manifest)
    return found


def images(
    source: Path | Sequence[Manifest], settings: DataSettings, skips_all: bool = False
) -> Dataset:
    """The images that `find` lists and that can be read, without labels. `notes` tells of all."""
    listed = source if isinstance(source, Sequence) else [find(source, settings)]
    parts = [inspected(manifest, settings, may_be_missing=True)[0] for manifest in listed]
    readable = [image for part in parts for image in part.images]
    faults = tuple(fault for part in parts for fault in part.faults)
    notes, count = tuple(note for part in parts for note in part.notes), len(readable) + len(faults)
    dataset = unlabelled(readable, parts[0].reading, parts[0].origin)
    dataset = dataclasses.replace(dataset, notes=notes, faults=faults)
    if not readable:
        raise UserError(("No image can be read. " if faults[1:] else "") + faults[0])
    if are_too_many(len(faults), count) and not skips_all:
        remedy = "To go on without them, pass --skip-unreadable."
        raise UserError(f"{_faults(dataset, '', 3)}\n{remedy}")
    if faults:
        note = f"Left out, as they cannot be read: {len(faults):,} of {count:,} files."
        dataset = dataset.with_notes([note, *(f"  {fault}" for fault in faults)])
    dataset = dataset.with_notes([] if settings.clip else filter(None, [clipping(dataset)]))
    return with_pixel_range(dataset, is_trained_on=False)


def in_memory(given: Iterable[ImageLike], settings: DataSettings) -> Dataset:
    """Paths, PIL images or arrays. Nothing is inspected, so it is `read` that raises."""
    warned = threading.Semaphore()
    sources = [Given(f"images[{i}]", image, warned) for i, image in enumerate(given)]
    return unlabelled(sources, pixels.Reading.of(settings))


def by_name(names: Iterable[str], settings: DataSettings) -> Dataset:
    """The images that `images` gave these names. `read` raises for one that is gone."""

    @functools.cache
    def in_shard(file: Path) -> dict[str, File]:
        try:
            shard = find(file, settings)
        except UserError:
            return {}
        files = (File(shard.root, row.path, shard.unpack) for row in shard.rows)
        return {str(each): each for each in files}

    def source(name: str) -> File:
        path = paths.locate(name)
        shards = (each for each in path.parents if registry.shard_layout(each) and each.is_file())
        packed = next(map(in_shard, shards), {})
        return packed.get(name) or File(path.parent, path.name)

    return unlabelled([source(name) for name in names], pixels.Reading.of(settings))


def _from_path(
    settings: DataSettings, domains: Sequence[str], key: str, seen: Collection[str] | None
) -> Dataset:
    name, root = settings.name, paths.locate(settings.path)
    if root.is_file() and (manifest := registry.read_file(root)):
        clutter = dict.fromkeys(row.path for row in manifest.rows if walking.is_clutter(row.path))
        rows = [row for row in manifest.rows if row.path not in clutter]
        return dataset_of(dataclasses.replace(manifest, rows=rows, ignored=list(clutter)), settings)
    if not root.is_dir():
        fault = "is a file; unpack an archive, and save a spreadsheet as CSV"
        fault = fault if root.exists() else "does not exist"
        raise UserError(f"{key} is {printable(root)}, which {fault}.\n{_remedy(name, key)}")
    top = Folder(root, settings)
    if name != "folder" and (dataset := public.find(top, domains)):
        return dataset
    for level in folders.levels(top) if seen is None else [top]:
        if manifest := lists.read_domains(level, domains):
            return dataset_of(manifest, settings)
    if seen is not None:
        return registry.read_inbox(top, seen)
    has_split = folders.train_folder(top) is not None
    if name == "folder" and domains and not has_split:
        return registry.read_domains(top, domains)
    if name == "folder" and registry.has_data(top):
        return dataset_of(registry.read_folder(top), settings)
    if name != "folder" and has_split:
        return _public_folders(top, key)
    held = some(sorted(entry.name for entry in root.iterdir())) or "nothing"
    problem = f"No data set was found in {printable(root)}, which holds {held}."
    raise UserError("\n".join([problem, *registry.left_out(top), _remedy(name, key)]))


def _public_folders(top: Folder, key: str) -> Dataset:
    """Nothing is held out, since a public data set's figures hold only for its own split."""
    name, manifest, wanted = top.settings.name, folders.read(top), set(public.CMC_CLASSES)
    if name == "imagenet100" and wanted <= {row.label for row in manifest.rows}:
        manifest.rows = [row for row in manifest.rows if row.label in wanted]
    dataset = dataset_of(manifest, dataclasses.replace(top.settings, test_fraction=0))
    if not dataset.is_test.any():
        raise UserError(
            f"{name} needs its own test images, and {printable(top.path)} has none in class "
            f"folders.\n{_remedy(name, key)}"
        )
    return dataset


def _extents(dataset: Dataset) -> np.ndarray:
    return np.array([image.extent for image in dataset.images if isinstance(image, File)])


def _faults(dataset: Dataset, outcome: str, most: int) -> str:
    faults = dataset.faults
    count = f"{len(faults):,} of {len(faults) + len(dataset.labels):,} images cannot be read"
    more = ["`cssl-jax check-data` names the others."] if faults[most:] else []
    return "\n  ".join([f"{count}{outcome}:", *faults[:most], *more])


def _remedy(name: str, key: str) -> str:
    if key.startswith("--"):
        return f"Pass {key}=DIR, with a folder in it for each class, or a CSV manifest."
    forms = "train/<class>/ and test/<class>/ folders of images"
    if name == "folder":
        forms = "images, with or without class folders. It may also be a CSV manifest"
    elif name in public.TORCHVISION:
        forms = f"torchvision's {public.TORCHVISION[name][0]} folder, or {forms}"
    elif name == "domainnet":
        forms = "the images and their lists, <domain>_train.txt and <domain>_test.txt"
    return (
        f"Pass --config.{key}=DIR, where DIR holds {forms}.\n"
        "To try cssl-jax without any data, use --config=configs/demo.py."
    )
