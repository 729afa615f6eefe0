"""Finds the data that a config names, in whichever form the user has them."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cssl_jax.data.class_lists import CMC_CLASSES
from cssl_jax.data.dataset import Dataset, DataSettings
from cssl_jax.data.images import pixels
from cssl_jax.data.sources import deliveries, domain_lists, folders, layouts, manifests, streams
from cssl_jax.data.sources.public import digits, tfds_prepare, tfds_records, torchvision_files
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import UserError, number_of, printable, some
from cssl_jax.system import paths

log = logging.getLogger(__name__)

DOMAINNET = ("real", "quickdraw", "painting", "sketch", "infograph", "clipart")
TIGHTLY_CROPPED = ("cifar10", "cifar100", "stl10", "digits")  # Tested whole, with no margin cut.
_TFDS_NAMES = {"imagenet": "imagenet2012", "imagenet100": "imagenet2012"}
_CLASS_COUNTS = {"cifar10": 10, "cifar100": 100, "stl10": 10, "imagenet": 1000, "imagenet100": 100}


def load(
    settings: DataSettings,
    domains: Sequence[str] = (),
    past: deliveries.Past | None = None,
    key: str = "data.path",
    quietly: bool = False,
) -> Dataset:
    """As `read`, and tells the user how the data were read and what is left out."""
    dataset = read(settings, domains, past, key)
    for note in () if quietly else dataset.notes:
        log.info("%s", printable(note))
    require_readable(dataset, settings, past)
    if faults := dataset.faults:
        more = ["`cssl-jax check-data` names the others."] if len(faults) > 10 else []
        log.warning(
            "%s", "\n  ".join([f"{_counted(dataset)}, and are left out:", *faults[:10], *more])
        )
    return dataset


def require_readable(
    dataset: Dataset, settings: DataSettings, past: deliveries.Past | None
) -> None:
    first = "".join(f"\n  {fault}" for fault in dataset.faults[:3])
    if first and past is None and dataset.is_test.all():
        raise UserError(f"{_counted(dataset)}, so none is left to train on:{first}")
    if first and settings.unreadable == "refuse":
        remedy = "`cssl-jax check-data` names all. --config.data.unreadable=skip omits them."
        raise UserError(f"{_counted(dataset)}:{first}\n{remedy}")


def _counted(dataset: Dataset) -> str:
    faults = len(dataset.faults)
    return f"{faults:,} of {faults + len(dataset.labels):,} images cannot be read"


def read(
    settings: DataSettings,
    domains: Sequence[str] = (),
    past: deliveries.Past | None = None,
    key: str = "data.path",
) -> Dataset:
    """The data set, with all its domains or only `domains`. `key` names the path in messages.

    With a `past` it is a stream, whose tasks are its domains.
    """
    name = settings.name
    domains = domains or (DOMAINNET if name == "domainnet" else ())
    if name == "digits":
        if settings.path:
            raise UserError(
                f"The digits are bundled, so {key} would be ignored. "
                "For your own images use --config=configs/folder.py."
            )
        dataset = digits.read()
    elif settings.path:
        dataset = _from_path(settings, domains, past, key)
    elif name == "folder":
        raise UserError(f"This config needs your images.\n{_remedy(name, key)}")
    else:
        dataset = _from_tfds_home(settings, domains, key)

    if domains and not dataset.domain_names:
        raise UserError(f"Domains are named ({some(domains)}), but {dataset.origin} has none.")
    if domains and tuple(domains) != dataset.domain_names:
        raise UserError(
            f"Domains are named ({some(domains)}), but the tasks of {dataset.origin} cannot be "
            "chosen by name. Remove the other tasks' rows from it."
        )
    if past is not None:
        if dataset.domains is None:
            raise UserError(
                f"scenario.kind is stream, but {dataset.origin} has no tasks.\n"
                "A stream is a folder for each task, or a manifest with the column task."
            )
        is_listed = manifests.is_manifest(settings.path)  # So its small tasks are not half copied.
        settings = dataclasses.replace(settings, min_images=0) if is_listed else settings
        return _with_range(deliveries.continued(dataset, past, settings), settings)
    if name == "imagenet100":
        dataset = _as_imagenet100(dataset)
    if len(dataset.classes) != _CLASS_COUNTS.get(name, len(dataset.classes)):
        raise UserError(
            f"{name} has {_CLASS_COUNTS[name]} classes, but there are {len(dataset.classes)} in "
            f"{dataset.origin}.\n"
            f"Check {key}. For other data, set {key.removesuffix('path')}name=folder."
        )
    return _with_range(_with_fair_tests(dataset, settings), settings)


def _with_fair_tests(dataset: Dataset, settings: DataSettings) -> Dataset:
    train, notes = np.flatnonzero(~dataset.is_test), list(dataset.notes)
    if len(dataset.classes) == 1 and not (settings.is_first_release or dataset.domain_names):
        notes.append(f"There is only the class {dataset.classes[0]}, so nothing is scored.")
        dataset = dataset.subset(train) if dataset.is_test.any() else dataset
    groups = np.arange(len(dataset.labels)) if dataset.groups is None else dataset.groups
    if len(leaks := np.flatnonzero(dataset.is_test & np.isin(groups, groups[~dataset.is_test]))):
        notes.append(
            f"The given split puts {number_of(len(leaks), 'test image')} in a group with training "
            f"images, which inflates the scores: {some(map(dataset.name, leaks.tolist()), 3)}."
        )
    return dataclasses.replace(dataset, notes=tuple(notes))


def _with_range(dataset: Dataset, settings: DataSettings) -> Dataset:
    """One range for all the images of more than 8 bits: the stated one, or their own."""
    if dataset.extents is None or not np.isfinite(dataset.extents).any():
        return dataset
    if settings.pixel_range:
        return dataset.with_range(settings.pixel_range)
    of_training = pixels.estimate(dataset.extents[~dataset.is_test])
    low, high = of_training or pixels.estimate(dataset.extents)
    note = (
        f"In images of more than 8 bits, {low:g} is black and {high:g} is white, as estimated from "
        "them all. A run keeps that. --config.data.pixel_range=BLACK,WHITE states another."
    )
    return dataclasses.replace(dataset.with_range((low, high)), notes=(*dataset.notes, note))


def _from_path(
    settings: DataSettings, domains: Sequence[str], past: deliveries.Past | None, key: str
) -> Dataset:
    name, root = settings.name, paths.locate(settings.path)
    if manifests.is_manifest(root.name) and root.is_file():
        return manifests.read(root, settings)
    if layouts.shard_layout(root.name) and root.is_file() and not settings.is_first_release:
        return layouts.read_shard(root, settings)
    if not root.is_dir():
        fault = "is a file; if it is an archive, unpack it" if root.exists() else "does not exist"
        if root.suffix.lower() in (".xlsx", ".xls", ".ods"):
            fault = "is a spreadsheet; save it as CSV"
        raise UserError(f"{key} is {printable(root)}, which {fault}.\n{_remedy(name, key)}")
    if folder := torchvision_files.find(name, root):
        return torchvision_files.read(name, folder)
    top = Folder(root, settings)
    has_split = folders.train_folder(top, settings) is not None
    prepared = [tfds_records.find(each, root) for each in _tfds_names(name, domains)]
    if all(prepared) and not has_split:
        return _read_tfds([folder for folder in prepared if folder], settings, domains)
    for level in [top] if past else folders.levels(top, settings):
        is_open = settings.layout == "auto" and not folders.train_folder(level, settings)
        is_open |= settings.layout == "domain_lists"
        if is_open and domain_lists.recognises(level.path, settings):
            found = domain_lists.read(level.path, settings, domains)
            return dataclasses.replace(found, layout="domain_lists")
    if past:
        return streams.read(top, settings, past.seen)
    if domains and name == "folder" and not has_split:
        return streams.read_domains(top, settings, domains)
    if not (layouts.has_data(top) if name == "folder" else has_split):
        held = some(sorted(entry.name for entry in root.iterdir())) or "nothing"
        held += "".join(f". {note[:-1]}" for note in layouts.left_out(top)[:1])
        raise UserError(
            f"No data set was found in {printable(root)}, which holds {held}.\n{_remedy(name, key)}"
        )
    return layouts.read(top, settings) if name == "folder" else _public_folders(top, settings, key)


def _public_folders(top: Folder, settings: DataSettings, key: str) -> Dataset:
    """Nothing is held out, since a public data set's figures hold only for its own split."""
    train = folders.train_folder(top, settings)
    names = {folder.name for folder in train.folders()} if train else set()
    only = CMC_CLASSES if settings.name == "imagenet100" and names >= set(CMC_CLASSES) else ()
    dataset = folders.read(top, dataclasses.replace(settings, test_fraction=0), only)
    if not dataset.is_test.any():
        raise UserError(
            f"{settings.name} needs its own test images, and {printable(top.path)} has none in "
            f"class folders.\n{_remedy(settings.name, key)}"
        )
    return dataset


def _from_tfds_home(settings: DataSettings, domains: Sequence[str], key: str) -> Dataset:
    try:
        prepared = [
            tfds_records.find(name, tfds_prepare.home())
            or tfds_prepare.prepare(name, settings.download)
            for name in _tfds_names(settings.name, domains)
        ]
    except UserError as error:
        raise UserError(f"{error}\n{_remedy(settings.name, key)}") from error
    return _read_tfds(prepared, settings, domains)


def _tfds_names(name: str, domains: Sequence[str]) -> list[str]:
    family = _TFDS_NAMES.get(name, name)
    return [f"{family}/{domain}" for domain in domains] if name == "domainnet" else [family]


def _read_tfds(prepared: list[Path], settings: DataSettings, domains: Sequence[str]) -> Dataset:
    return tfds_records.read(prepared, settings, domains if settings.name == "domainnet" else ())


def _as_imagenet100(dataset: Dataset) -> Dataset:
    """Two sets go by this name, so the origin says whether this one has the CMC list's classes."""
    shared = len(set(CMC_CLASSES) & set(dataset.classes))
    if shared == len(CMC_CLASSES):
        dataset = dataset if dataset.classes == CMC_CLASSES else dataset.select(CMC_CLASSES)
        return dataclasses.replace(dataset, origin=f"{dataset.origin} (the CMC list of classes)")
    note = f"not the CMC list of classes: {shared} are on it"
    return dataclasses.replace(dataset, origin=f"{dataset.origin} ({note})")


def _remedy(name: str, key: str) -> str:
    forms = "train/<class>/ and test/<class>/ folders of images"
    if name == "folder":
        forms = "images, with or without class folders. It may also be a CSV manifest"
    if layout := torchvision_files.LAYOUTS.get(name):
        forms = f"torchvision's {layout.folder} folder, or {forms}"
    elif name == "domainnet":
        forms = "the images and their lists, <domain>_train.txt and <domain>_test.txt"
    if key.startswith("--"):
        return f"Pass {key}=DIR, with a folder in it for each class, or a CSV manifest."
    return (
        f"Pass --config.{key}=DIR, where DIR holds {forms}.\n"
        "To try cssl-jax without any data, use --config=configs/demo.py."
    )
