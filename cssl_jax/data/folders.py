"""Folders of images: with or without a split, and with or without a folder for each class."""

from collections.abc import Sequence
from pathlib import Path

from cssl_jax.data import manifests, walking
from cssl_jax.data.dataset import UNLABELLED, Dataset, DataSettings
from cssl_jax.data.files import Listing, composed
from cssl_jax.data.holding_out import hold_out
from cssl_jax.data.walking import Folder
from cssl_jax.errors import UserError, some

_AS_UNLABELLED = "If they are no classes, pass --config.data.labels=none."


def has_split(root: Path) -> bool:
    return bool(_named(Folder(root), manifests.TRAIN_NAMES))


def class_names(root: Path) -> list[str]:
    train = _named(Folder(root), manifests.TRAIN_NAMES)
    return [folder.name for folder in train[0].folders()] if train else []


def unwrapped(root: Path) -> Path:
    """The folder inside, where that is all there is: unpacking an archive often adds a level."""
    top = Folder(root)
    filled = [] if top.images() or has_split(root) else _filled(top)
    return unwrapped(filled[0].path) if len(filled) == 1 else root


def read(root: Path, settings: DataSettings, only: Sequence[str] = ()) -> Dataset:
    """The data set under `root`, or `only` some of its classes."""
    top, listing = Folder(root), Listing(root)
    train, test = _splits(top, settings, listing.notes)
    class_folders = _class_folders(train, train is top, settings, listing.notes)
    classes = list(only) or [composed(folder.name) for folder in class_folders]
    if test and not classes:
        listing.notes.append(
            f"{test.prefix} is not used, since the training images have no labels. To score on "
            f"its classes, pass --config.evaluation.transfer.path={test.path}."
        )
        test = None
    files = train.files(deep=not classes)
    listing.add([file for file in files if walking.is_image(file)], UNLABELLED, False)
    labels = {name: label for label, name in enumerate(classes)}
    for folders, is_test in (class_folders, False), (_test_folders(test, class_folders), True):
        for folder in (each for each in folders if composed(each.name) in labels):
            files += (own := folder.files(deep=True))
            images = [file for file in own if walking.is_image(file)]
            listing.add(images, labels[composed(folder.name)], is_test)
    listing.notes += _about_other_files(root, [*files, *([] if train is top else top.files())])

    if test:
        origin = f"the folders {train.prefix} and {test.prefix} of {root}"
        return listing.dataset(classes, origin, settings)
    origin = f"the {'class folders' if classes else 'unlabelled images'} of {train.path}"
    return hold_out(listing.dataset(classes, origin, settings), settings.test_fraction)


def _splits(top: Folder, settings: DataSettings, notes: list[str]) -> tuple[Folder, Folder | None]:
    """The folder to train on, and any to score on."""
    trains, tests = _named(top, manifests.TRAIN_NAMES), _named(top, manifests.TEST_NAMES)
    if len(trains) > 1:
        raise UserError(f"{top.path} has both {trains[0].name} and {trains[1].name}. Keep one.")
    if not trains:
        if settings.labels == "auto" and any(folder.folders() for folder in tests):
            raise UserError(
                f"{top.path} has {tests[0].prefix} but no train/. Rename the folder to train on, "
                f"or give that folder alone. If {tests[0].name} is a class, pass "
                "--config.data.labels=folders."
            )
        return top, None
    # ImageNet's test folder has no classes, and its val folder is the one to score on.
    labelled = [folder for folder in tests if _filled(folder)]
    chosen = manifests.choose_test([folder.name for folder in labelled], settings, notes)
    test = next((folder for folder in labelled if folder.name == chosen), None)
    unused = [f.prefix for f in _filled(top) if f not in (*trains, *labelled)] + top.images()
    if unused:
        notes.append(
            f"Not used: {some(unused)}. Beside {trains[0].prefix}, only class folders in test/, "
            "val/, valid/ or validation/ are read."
        )
    return trains[0], test


def _class_folders(
    train: Folder, is_top: bool, settings: DataSettings, notes: list[str]
) -> list[Folder]:
    filled, loose = _filled(train), train.images()
    if settings.labels == "none" or not filled:
        return []
    if settings.labels == "auto" and loose:
        if not is_top:
            raise UserError(
                f"Images lie directly in {train.path}, so their class is unknown: "
                f"{some([file.removeprefix(train.prefix) for file in loose], 3)}.\n"
                "Move each into the folder of its class, or pass --config.data.labels=folders "
                "to train on them without a label."
            )
        notes.append(
            "Images lie beside the folders, so all are read as unlabelled. If the folders "
            f"({some([f.name for f in filled], 3)}) are classes, pass --config.data.labels=folders."
        )
        return []
    if is_top and settings.labels == "auto":
        names = some([folder.name for folder in filled], 3)
        notes.append(f"The folders ({names}) are read as classes. {_AS_UNLABELLED}")
    folders = filled if is_top else train.folders()
    if len({composed(folder.name) for folder in folders}) < len(folders):
        raise UserError(f"Two folders in {train.path} differ only in how an accent is stored.")
    return folders


def _test_folders(test: Folder | None, class_folders: list[Folder]) -> list[Folder]:
    if test is None:
        return []
    if loose := test.images():
        raise UserError(
            f"Images lie directly in {test.path}, so their class is unknown: {some(loose, 3)}.\n"
            "Move each into the folder of its class."
        )
    known = {composed(folder.name) for folder in class_folders}
    if unknown := [folder.name for folder in _filled(test) if composed(folder.name) not in known]:
        raise UserError(
            f"{test.path} has classes that the training images lack: {some(unknown)}.\n"
            "Give each class the same folder name in both."
        )
    return test.folders()


def _about_other_files(root: Path, files: list[str]) -> list[str]:
    notes = []
    if unread := [file for file in files if walking.is_unread_photo(file)]:
        notes.append(
            f"{len(unread):,} photos are left out, since their format cannot be read: "
            f"{some(unread, 3)}. Convert them to JPEG."
        )
    if tables := [file for file in files if "/" not in file and manifests.is_manifest(file)]:
        notes.append(
            f"{tables[0]} is not read. If it lists the images, give {root / tables[0]} as the path."
        )
    return notes


def _named(top: Folder, names: Sequence[str]) -> list[Folder]:
    return [folder for name in names for folder in top.folders() if folder.name.lower() == name]


def _filled(parent: Folder) -> list[Folder]:
    return [folder for folder in parent.folders() if folder.has_images()]
