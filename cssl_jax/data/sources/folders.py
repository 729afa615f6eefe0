"""The layout `folders`: with or without a split, and with or without a folder for each class."""

import dataclasses
import re
from collections.abc import Sequence

from cssl_jax.data.dataset import UNLABELLED, Dataset, DataSettings
from cssl_jax.data.sources import inner_splits, splits
from cssl_jax.data.sources.listing import Listing, composed, natural
from cssl_jax.data.sources.naming import dates, names
from cssl_jax.data.sources.naming.names import TEST_NAMES, TRAIN_NAMES
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import UserError, printable, some

_AS_CLASSES = "pass --config.data.labels=folders"
_LIKE_A_SPLIT = re.compile(f"({'|'.join(TRAIN_NAMES + TEST_NAMES)})(?![a-z])", re.I)


def read(
    root: Folder, settings: DataSettings, only: Sequence[str] = (), *, is_task: bool = False
) -> Dataset:
    """The data set under `root`, or `only` some of its classes."""
    listing, top = Listing(root.path), levels(root, settings, is_task=is_task)[-1]
    notes = listing.notes
    if top is not root:
        notes.append(f"All the images are in {top.prefix}, so that folder is read.{_if_class(top)}")
    split, tests = _splits(top, settings, notes)
    train = split if split is top else _unwrapped(split)
    class_folders = by_name(_class_folders(train, train is top, tests, settings, notes))
    if train is top and class_folders and settings.labels == "auto":
        notes.append(_about_classes(list(class_folders.values()), is_task))
    is_lone = len(class_folders) == 1 and not (is_task or settings.is_first_release)
    test = _test_folder(tests, bool(class_folders) and not is_lone, settings, notes)
    test_folders = _test_classes(_unwrapped(test), train, len(tests) > 1) if test else {}

    classes = list(only) or sorted({*class_folders, *test_folders}, key=natural)
    if not only:
        listing.add(train.images(deep=not classes), UNLABELLED, False)
    for named, is_test in (class_folders, False), (test_folders, True):
        for label, name in enumerate(classes):
            listing.add(named[name].images(deep=True) if name in named else [], label, is_test)
    if not settings.is_first_release:
        listing = inner_splits.applied(listing, [*class_folders.values()] or [train], settings)

    origin = f"the {'class folders' if classes else 'unlabelled images'} of {train.path}"
    if test:
        origin = f"the folders {split.name}/ and {test.name}/ of {top.path}"
    dataset = listing.dataset(classes, origin, settings).without_empty_classes()
    may_be_stream = train is top and len(top.filled()) > 1
    dataset = dataclasses.replace(dataset, may_be_stream=may_be_stream)
    return dataset if any(listing.is_test) else splits.hold_out(dataset, settings, is_task)


def _unwrapped(folder: Folder) -> Folder:
    """Through `train/images/` and `train/train/`."""
    if folder.settings.is_first_release or folder.images() or len(folder.filled()) != 1:
        return folder
    [inner] = folder.filled()
    is_wrapper = names.split(inner.name)[0] == names.split(folder.name)[0] != ""
    return _unwrapped(inner) if is_wrapper or names.holds_images(inner.name) else folder


def levels(top: Folder, settings: DataSettings, *, is_task: bool = False) -> list[Folder]:
    """`top`, and each folder that is all there is in the one before, as unpacking leaves them."""
    if top.images() or len(top.filled()) != 1 or train_folder(top, settings):
        return [top]
    [inner] = top.filled()
    if is_task:  # A task may well have a single class.
        is_class = inner.name != top.name and not train_folder(inner, settings)
        is_class &= settings.is_first_release or not names.is_no_class(inner.name)
    else:
        is_class = settings.labels == "folders" and not inner.filled()
    return [top] if is_class else [top, *levels(inner, settings, is_task=is_task)]


def train_folder(top: Folder, settings: DataSettings) -> Folder | None:
    """None also where `train` is a class, as it is in CIFAR-100."""
    trains = _named(top, TRAIN_NAMES)
    if not trains:
        return None
    if not any(folder.filled() for folder in trains):
        beside = [folder.name for folder in top.filled() if folder not in trains]
        has_test = any(map(_LIKE_A_SPLIT.match, beside)) or (
            _named(top, TEST_NAMES) and not settings.is_first_release
        )
        if beside and (settings.labels == "folders" or not has_test):
            return None
    if len(trains) > 1:
        raise UserError(
            f"{printable(top.path)} has both {trains[0].name} and {trains[1].name}. Keep one, "
            "or give one as the path."
        )
    return trains[0]


def by_name(folders: Sequence[Folder]) -> dict[str, Folder]:
    named: dict[str, Folder] = {}
    for folder in folders:
        if named.setdefault(composed(folder.name), folder) is not folder:
            raise UserError(
                f"{printable(folder.path)} is there twice, with its accents stored in two ways. "
                "Merge the two."
            )
    return named


def _splits(top: Folder, settings: DataSettings, notes: list[str]) -> tuple[Folder, list[Folder]]:
    """The folder to train on, and those that could be scored on."""
    train = train_folder(top, settings)
    # ImageNet's test folder has no classes, and its val folder is the one to score on.
    tests = [folder for folder in _named(top, TEST_NAMES) if _unwrapped(folder).filled()]
    if train is None:
        if tests and settings.labels == "auto":
            raise UserError(
                f"{printable(top.path)} has {tests[0].name}/ but no train/. Rename the folder to "
                f"train on, or give that folder alone. If {tests[0].name} is a class, "
                f"{_AS_CLASSES}."
            )
        return top, []
    if not train.has_images:
        raise UserError(f"{printable(train.path)} holds no images. Put those to train on there.")
    if unused := [f.prefix for f in top.filled() if f not in (train, *tests)] + top.images():
        notes.append(
            f"Not used: {some(unused)}. Beside {train.name}/, only class folders in test/, val/, "
            f"valid/ or validation/ are read.{_if_class(train) if train.name.isalpha() else ''}"
        )
    return train, tests


def _if_class(folder: Folder) -> str:
    return "" if folder.filled() else f" If {folder.name} is a class, {_AS_CLASSES}."


def _class_folders(
    train: Folder, is_top: bool, tests: list[Folder], settings: DataSettings, notes: list[str]
) -> list[Folder]:
    filled, loose = train.filled(), train.images()
    if settings.labels == "none":
        return []
    if settings.labels == "auto" and not settings.is_first_release:
        if filled and _are_no_classes(train, tests):
            listed = some([folder.name for folder in filled], 3)
            notes.append(
                f"By their names, the folders {listed} are no classes. If they are, {_AS_CLASSES}."
            )
            return []
        of_split = names.splits([each.name for each in filled]) if is_top else {}
        if unused := [f for f in filled if f.name in of_split and f.name.lower() in TEST_NAMES]:
            notes.append(f"Not used: {some([f.prefix for f in unused])}.{_if_class(unused[0])}")
            filled = [each for each in filled if each not in unused]
    if settings.labels == "folders" or not (filled and loose):
        return filled
    if not is_top:
        raise UserError(
            f"Images lie directly in {printable(train.path)}, so their class is unknown: "
            f"{some([file.removeprefix(train.prefix) for file in loose], 3)}.\n"
            f"Move each into the folder of its class, or {_AS_CLASSES} to train on them without "
            "a label."
        )
    notes.append(
        f"Images ({some(loose, 3)}) lie beside the folders, so all are read as unlabelled. If the "
        f"folders ({some([f.name for f in filled], 3)}) are classes, {_AS_CLASSES}."
    )
    return []


def _are_no_classes(parent: Folder, tests: list[Folder]) -> bool:
    """They are a camera's, or batches, or days, or `images/` and what belongs to it."""
    found = [folder.name for folder in parent.filled()]
    if parent.name.upper() == "DCIM" or "DCIM" in map(str.upper, found):
        return True
    for folder in parent.filled():
        is_named = folder.name.lower() in ("images", "jpegimages")
        if is_named and 2 * len(folder.images(deep=True)) >= len(parent.images(deep=True)):
            return True
    is_in_a_test = any([f.name for f in _unwrapped(test).filled()] == found for test in tests)
    if is_in_a_test and len(found) > 1 and not any(map(names.holds_images, found)):
        return False
    return all(map(names.is_no_class, found)) or dates.are_only_dates(found)


def _about_classes(folders: list[Folder], is_task: bool) -> str:
    note = (
        f"The folders ({some([folder.name for folder in folders], 3)}) are read as classes. "
        "If they are no classes, pass --config.data.labels=none."
    )
    for folder in folders:
        if folder.name.lower() in TRAIN_NAMES:
            note += f" To train on {folder.name}/ alone, give {folder.path} as the path."
    if not is_task and 2 * sum(not folder.images() for folder in folders) >= len(folders):
        note += " They hold folders in turn: if each is a task, use --config=configs/stream.py"
        note += " or adapt_stream."
    return note


def _test_folder(
    tests: list[Folder], has_classes: bool, settings: DataSettings, notes: list[str]
) -> Folder | None:
    if has_classes:
        chosen = splits.choose_test([folder.name for folder in tests], settings, notes)
        return next((folder for folder in tests if folder.name == chosen), None)
    if tests:
        notes.append(
            f"Not used: {some([folder.prefix for folder in tests])}, since the training images "
            "have no two classes. To score on its classes, pass "
            f"--config.evaluation.transfer.path={tests[0].path}."
        )
    return None


def _test_classes(test: Folder, train: Folder, has_other: bool) -> dict[str, Folder]:
    other = ", or score on another folder with --config.data.test_split" if has_other else ""
    if loose := [file.removeprefix(test.prefix) for file in test.images()]:
        raise UserError(
            f"Images lie directly in {printable(test.path)}, so their class is unknown: "
            f"{some(loose, 3)}.\nMove each into the folder of its class{other}."
        )
    named, known = by_name(test.filled()), {composed(folder.name) for folder in train.folders()}
    if unknown := [name for name in named if name not in known]:
        raise UserError(
            f"{printable(test.path)} has classes that the training images lack: {some(unknown)}.\n"
            f"Give each class the same folder name in both{other}."
        )
    return named


def _named(top: Folder, wanted: Sequence[str]) -> list[Folder]:
    """The folders of these splits, in their order."""
    found = {folder.name: folder.name.lower() for folder in top.folders()}
    if not top.settings.is_first_release:  # Such as train2017, unless there is a plain train.
        loose = names.splits([folder.name for folder in top.filled()])
        is_plain = not {*wanted}.isdisjoint(found.values())
        found |= {} if is_plain and "train" in wanted else loose
    return [folder for name in wanted for folder in top.folders() if found[folder.name] == name]
