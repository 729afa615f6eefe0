"""A data set made of image files, however they were listed."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cssl_jax.data.dataset import Dataset, digest
from cssl_jax.data.decode import decode
from cssl_jax.errors import UserError, some


@dataclasses.dataclass
class Listing:
    root: Path
    paths: list[str] = dataclasses.field(default_factory=list)  # Below `root`, with slashes.
    labels: list[int] = dataclasses.field(default_factory=list)
    is_test: list[bool] = dataclasses.field(default_factory=list)

    def add(self, paths: Sequence[str], labels: Sequence[int], is_test: bool) -> None:
        self.paths += paths
        self.labels += labels
        self.is_test += [is_test] * len(paths)

    def dataset(self, classes: Sequence[str], origin: str) -> Dataset:
        root, paths = self.root, self.paths
        sizes, times = self._sizes_and_times()
        files = (f"{p} {s} {t}" for p, s, t in zip(paths, sizes, times, strict=True))
        return Dataset(
            classes=tuple(classes),
            labels=np.array(self.labels, np.int32),
            is_test=np.array(self.is_test, bool),
            read=lambda i, size: decode(root / paths[i], size, str(root / paths[i])),
            identify=lambda i: f"{paths[i]} {sizes[i]}",
            origin=origin,
            cache_key=digest([str(root.resolve()), digest(files)]),
        )

    def _sizes_and_times(self) -> np.ndarray:
        found, missing = np.zeros((2, len(self.paths)), np.int64), []
        for i, path in enumerate(self.paths):
            try:
                status = (self.root / path).stat()
                found[:, i] = status.st_size, status.st_mtime_ns
            except (OSError, ValueError):
                missing.append(path)
        if missing:
            raise UserError(
                f"{len(missing):,} of {len(self.paths):,} images are missing from {self.root}: "
                f"{some(missing, 3)}.\nUnpack or restore them there, or remove what names them."
            )
        return found


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `class2` before `class10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name
