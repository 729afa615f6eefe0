"""CIFAR and STL-10 in the folders that torchvision downloads."""

import codecs
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cssl_jax.data.dataset import Dataset, from_arrays
from cssl_jax.errors import UserError, printable

Split = tuple[np.ndarray, np.ndarray]  # Images and labels.
Contents = tuple[list[str], Split, Split]  # Class names, train and test.


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and nothing else. An unrestricted pickle can run any code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):
            return codecs.encode
        allowed = ("ndarray", "dtype", "_reconstruct", "_frombuffer")
        homes = ("numpy", "numpy._core.multiarray", "numpy._core.numeric")
        home = module.replace("numpy.core", "numpy._core")
        if home in homes and name in allowed:
            return super().find_class(home, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which CIFAR's files never do")


def _unpickle(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        content = _ArrayUnpickler(stream, encoding="latin1").load()
    return {_text(key): value for key, value in content.items()}


def _text(value: str | bytes) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else value


def _cifar_split(files: list[Path], label_key: str) -> Split:
    batches = [_unpickle(file) for file in files]
    images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
    return images.transpose(0, 2, 3, 1), np.concatenate([batch[label_key] for batch in batches])


def _cifar10(folder: Path) -> Contents:
    train = _cifar_split([folder / f"data_batch_{i}" for i in range(1, 6)], "labels")
    test = _cifar_split([folder / "test_batch"], "labels")
    return _unpickle(folder / "batches.meta")["label_names"], train, test


def _cifar100(folder: Path) -> Contents:
    train, test = (_cifar_split([folder / name], "fine_labels") for name in ("train", "test"))
    return _unpickle(folder / "meta")["fine_label_names"], train, test


def _bytes(file: Path) -> np.ndarray:
    return np.frombuffer(file.read_bytes(), np.uint8)


def _stl10(folder: Path) -> Contents:
    def split(name: str) -> Split:
        # Stored column by column, with labels from 1.
        images = _bytes(folder / f"{name}_X.bin").reshape(-1, 3, 96, 96)
        labels = _bytes(folder / f"{name}_y.bin").astype(int) - 1
        return images.transpose(0, 3, 2, 1), labels

    names = (folder / "class_names.txt").read_bytes().decode("utf-8-sig").split()
    return names, split("train"), split("test")


class Layout(NamedTuple):
    folder: str
    telltale: str  # A file by which the folder is known under any name.
    read: Callable[[Path], Contents]


LAYOUTS = {
    "cifar10": Layout("cifar-10-batches-py", "batches.meta", _cifar10),
    "cifar100": Layout("cifar-100-python", "meta", _cifar100),
    "stl10": Layout("stl10_binary", "train_X.bin", _stl10),
}


def find(name: str, root: Path) -> Path | None:
    """The data set's folder, if `root` is it or holds it."""
    if layout := LAYOUTS.get(name):
        return next(
            (f for f in (root, root / layout.folder) if (f / layout.telltale).is_file()), None
        )
    return None


def read(name: str, folder: Path) -> Dataset:
    try:
        names, train, test = LAYOUTS[name].read(folder)
        for images, labels in train, test:
            in_range = labels.min() >= 0 and labels.max() < len(names)
            if images.dtype != np.uint8 or len(images) != len(labels) or not in_range:
                raise ValueError("its images, labels and class names do not match")
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(
            f"Cannot read {printable(folder)} as {name}: {error}\nUnpack or download it again."
        ) from error
    images, labels = (np.concatenate(both) for both in zip(train, test, strict=True))
    is_test = np.arange(len(labels)) >= len(train[1])
    return from_arrays([_text(n) for n in names], images, labels, is_test, str(folder))
