"""Images in class folders: `train/<class>/...` and `test/<class>/...`."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from cssl_jax.data.dataset import Dataset
from cssl_jax.data.files import Listing, natural
from cssl_jax.errors import UserError, some

log = logging.getLogger(__name__)

_TEST_NAMES = ("test", "val", "valid", "validation")
_READ = {"bmp", "gif", "jfif", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp", "avif"}
_UNREAD = {"heic", "heif", "jxl", "dng", "cr2", "cr3", "nef", "arw"}


def found(root: Path) -> bool:
    return _named(root, "train") is not None


def class_names(root: Path) -> list[str]:
    train = _named(root, "train")
    return [folder.name for folder in _folders(train)] if train else []


def read(root: Path, only: Sequence[str] = ()) -> Dataset:
    """The data set under `root`, or `only` some of its classes."""
    train = _named(root, "train")
    tests = [folder for name in _TEST_NAMES if (folder := _named(root, name))]
    if train is None or not tests:
        raise UserError(f"{root} needs train/<class>/ and test/<class>/ folders (or val/<class>/).")
    # ImageNet's test folder has no classes, and its val folder is the one to score on.
    test = next((folder for folder in tests if _folders(folder)), tests[0])
    for split in train, test:
        if loose := [
            e.name for e in _entries(split) if not e.is_dir() and _suffix(e.name) in _READ
        ]:
            raise UserError(
                f"Images lie directly in {split}, so their class is unknown: {some(loose, 3)}.\n"
                "Move each into the folder of its class."
            )
    classes = class_names(root)
    if not classes:
        raise UserError(f"{train} is empty. It needs a folder of images for each class.")
    if unknown := [folder.name for folder in _folders(test) if folder.name not in classes]:
        raise UserError(
            f"{test} has classes that {train} lacks: {some(unknown)}.\n"
            "Give each class the same folder name in both."
        )

    classes, listing, unread = list(only or classes), Listing(root), []
    for split in train, test:
        for label, name in enumerate(classes):
            files = list(_walk(split / name, f"{split.name}/{name}"))
            images = [file for file in files if _suffix(file) in _READ]
            unread += [file for file in files if _suffix(file) in _UNREAD]
            listing.add(images, [label] * len(images), split is test)
    if unread:
        log.warning("Photos in formats that cannot be read are left out: %s.", some(unread, 3))
    return listing.dataset(classes, f"the folders {train.name}/ and {test.name}/ of {root}")


def _named(root: Path, name: str) -> Path | None:
    matches = [folder for folder in _folders(root) if folder.name.lower() == name]
    if len(matches) > 1:
        raise UserError(f"{root} has both {matches[0].name} and {matches[1].name}. Keep one.")
    return matches[0] if matches else None


def _entries(folder: Path) -> list[os.DirEntry]:
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        visible = [e for e in entries if not e.name.startswith(".") and e.name != "__MACOSX"]
    return sorted(visible, key=lambda entry: natural(entry.name))


def _folders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def _walk(folder: Path, prefix: str, above: tuple[Path, ...] = ()) -> Iterator[str]:
    real = folder.resolve()
    if real in above:
        raise UserError(f"{folder} is a link to a folder that holds it. Remove the link.")
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _walk(Path(entry), f"{prefix}/{entry.name}", (*above, real))
        else:
            yield f"{prefix}/{entry.name}"


def _suffix(name: str) -> str:
    return name.rpartition(".")[2].lower()
