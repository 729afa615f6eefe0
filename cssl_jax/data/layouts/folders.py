"""The layout `folders`: with or without a split, and with or without a folder for each class."""

import re
from collections.abc import Iterator, Sequence

from cssl_jax.data import names
from cssl_jax.data.layouts import tables
from cssl_jax.data.layouts.walking import Folder
from cssl_jax.data.manifest import Manifest, Row, choose_test
from cssl_jax.data.names import TEST_NAMES, TRAIN_NAMES
from cssl_jax.errors import UserError, printable, some

_AS_CLASSES = "pass --config.data.labels=folders"
_TRANSFER = "--config.evaluation.transfer.path"
_LIKE_A_SPLIT = re.compile(f"({'|'.join(TRAIN_NAMES + TEST_NAMES)})(?![a-z])", re.IGNORECASE)


def read(root: Folder, is_task: bool = False) -> Manifest:
    """`is_task` is for one folder of a stream, which may have a single class."""
    top, notes = levels(root, is_task)[-1], list[str]()
    split, tests = _splits(top)
    train = split if split is top else _unwrapped(split)
    classes = _class_folders(train, train is top, tests)
    loose = train.images() if classes else (root if train is top else train).images(deep=True)
    if classes and train.has_only_strays and top.settings.labels == "auto":
        loose = []  # An image without a label would rule out tasks of classes.
    rows = [Row(path, split="train") for path in loose] + _rows(classes, "train")
    origin = f"the {'class folders' if classes else 'unlabelled images'} of {train.path}"
    # Test folders below the classes, as in `cat/test/`, are scored on if there are no others.
    inner = dict(pair for each in classes or [train] for pair in _inner_tests(each))
    if tests and len(classes) >= (1 if is_task else 2):
        chosen = choose_test([folder.name for folder in tests], top.settings.test_split, notes)
        test = next(folder for folder in tests if folder.name == chosen)
        rows = [row for row in rows if row.path not in inner]
        rows += _rows(_test_classes(_unwrapped(test), train), chosen)
        origin = f"the folders {split.name}/ and {chosen}/ of {top.path}"
    rows = [row._replace(split=inner[row.path]) if row.path in inner else row for row in rows]
    rows = tables.spelt_alike(rows, notes)

    if unused := _unused(root, {row.path for row in rows}):
        notes.append(f"Not used: {some(unused)}.")
    if tests and len(classes) < 2 and not is_task:
        notes.append(f"To score on {tests[0].prefix}, pass {_TRANSFER}={tests[0].path}.")
    if top.settings.labels == "auto" and classes and train is top:
        notes.append(_about_classes(classes, is_task))
    elif top.settings.labels == "auto" and not classes and root.filled():
        passed = some([folder.name for folder in train.filled() or [train]], 3)
        notes.append(f"There are no labels. If the folders ({passed}) are classes, {_AS_CLASSES}.")
    return Manifest(root.path, rows, origin, notes=notes)


def levels(top: Folder, is_task: bool = False) -> list[Folder]:
    """`top`, and each folder that is all there is in the one before, as unpacking leaves them."""
    if len(top.filled()) != 1 or not top.has_only_strays or train_folder(top):
        return [top]
    [inner] = top.filled()
    if is_task:
        is_class = not (inner.name == top.name or train_folder(inner) or inner.is_no_class)
    else:
        is_class = top.settings.labels == "folders" and not inner.filled()
    return [top] if is_class else [top, *levels(inner, is_task)]


def train_folder(top: Folder) -> Folder | None:
    """None also where `train` is a class, as it is in CIFAR-100."""
    if not (trains := _named(top, TRAIN_NAMES)):
        return None
    if not any(folder.filled() for folder in trains):
        beside = [folder.name for folder in top.filled() if folder not in trains]
        has_test = any(map(_LIKE_A_SPLIT.match, beside)) or _named(top, TEST_NAMES)
        if beside and (top.settings.labels == "folders" or not has_test):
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
        if named.setdefault(names.composed(folder.name), folder) is not folder:
            raise UserError(
                f"{printable(folder.path)} is there twice, with its accents stored in two ways. "
                "Merge the two."
            )
    return named


def _rows(classes: list[Folder], split: str) -> list[Row]:
    named = [(names.composed(folder.name), folder.images(deep=True)) for folder in classes]
    return [Row(path, label, split=split) for label, images in named for path in images]


def _named(top: Folder, wanted: Sequence[str]) -> list[Folder]:
    """The folders of these splits, in their order."""
    found = {folder.name: folder.name.lower() for folder in top.folders()}
    if "train" not in wanted or set(wanted).isdisjoint(found.values()):
        found |= names.splits([folder.name for folder in top.filled()])  # Such as train2017.
    return [folder for name in wanted for folder in top.folders() if found[folder.name] == name]


def _unwrapped(folder: Folder) -> Folder:
    """Through `train/images/` and `train/train/`."""
    if len(folder.filled()) != 1 or not folder.has_only_strays:
        return folder
    [inner] = folder.filled()
    is_wrapper = names.split(inner.name)[0] == names.split(folder.name)[0] != ""
    return _unwrapped(inner) if is_wrapper or names.holds_images(inner.name) else folder


def _splits(top: Folder) -> tuple[Folder, list[Folder]]:
    """The folder to train on, and those that could be scored on."""
    train = train_folder(top)
    # ImageNet's test folder has no classes, and its val folder is the one to score on.
    tests = [folder for folder in _named(top, TEST_NAMES) if _unwrapped(folder).filled()]
    if not train and tests and top.settings.labels == "auto":
        raise UserError(
            f"{printable(top.path)} has {tests[0].name}/ but no train/. Rename the folder to train "
            f"on, or give that folder alone. If {tests[0].name} is a class, {_AS_CLASSES}."
        )
    if not train:
        return top, []
    if not train.has_images:
        raise UserError(f"{printable(train.path)} holds no images. Put those to train on there.")
    return train, tests


def _unused(folder: Folder, used: set[str]) -> list[str]:
    """The images that are not `used`, or their folders where none in it is."""
    found = [path for path in folder.images() if path not in used]
    for each in folder.filled():
        found += [each.prefix] if used.isdisjoint(each.images(deep=True)) else _unused(each, used)
    return found


def _class_folders(train: Folder, is_top: bool, tests: list[Folder]) -> list[Folder]:
    filled, labels = train.filled(), train.settings.labels
    if labels == "folders":
        return filled
    if labels == "none" or not filled or _are_no_classes(train, tests):
        return []
    is_mostly_loose = 2 * len(train.images()) > len(train.images(deep=True))
    if is_top and not train.has_only_strays and (len(filled) < 2 or is_mostly_loose):
        return []
    splits = names.splits([folder.name for folder in filled]) if is_top else {}
    return [f for f in filled if not (f.name in splits and f.name.lower() in TEST_NAMES)]


def _are_no_classes(parent: Folder, tests: list[Folder]) -> bool:
    """They are a camera's, or batches, or days, or `images/` and what belongs to it."""
    found = [folder.name for folder in parent.filled()]
    if "DCIM" in map(str.upper, [parent.name, *found]):
        return True
    for folder in parent.filled():
        is_named = folder.name.lower() in ("images", "jpegimages")
        if is_named and 2 * len(folder.images(deep=True)) >= len(parent.images(deep=True)):
            return True
    is_in_a_test = any([f.name for f in _unwrapped(test).filled()] == found for test in tests)
    if is_in_a_test and len(found) > 1 and not any(map(names.holds_images, found)):
        return False
    return all(folder.is_no_class for folder in parent.filled()) or names.are_only_dates(found)


def _about_classes(folders: list[Folder], is_task: bool) -> str:
    listed = some([folder.name for folder in folders], 3)
    note = (
        f"The folders ({listed}) are read as classes. If they are not classes, pass "
        "--config.data.labels=none."
    )
    for folder in folders:
        if folder.name.lower() in TRAIN_NAMES:
            note += f" To train on {folder.name}/ alone, give {folder.path} as the path."
    if not is_task and 2 * sum(not folder.images() for folder in folders) >= len(folders):
        note += " If each is a task, use --config=configs/stream.py or adapt_stream."
    return note


def _test_classes(test: Folder, train: Folder) -> list[Folder]:
    known = {names.plain(folder.name) for folder in train.folders()}
    if unknown := [f.name for f in test.filled() if names.plain(f.name) not in known]:
        raise UserError(
            f"{printable(test.path)} has classes that the training images lack: {some(unknown)}.\n"
            "Give each class the same folder name in both, or score on another folder, if there "
            "is one, with --config.data.test_split."
        )
    return test.filled()


def _inner_tests(parent: Folder) -> Iterator[tuple[str, str]]:
    """Each image with its split. A name such as `dev` is a split only beside a train folder."""
    splits = names.splits([folder.name for folder in parent.filled()])
    for folder in parent.filled():
        split = splits.get(folder.name, "train")
        if split != "train" and ("train" in splits.values() or folder.name.lower() in TEST_NAMES):
            yield from ((path, split) for path in folder.images(deep=True))
        else:
            yield from _inner_tests(folder)
