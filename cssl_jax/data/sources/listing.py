"""A data set made of image files, however they were listed."""

import dataclasses
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cssl_jax.data.dataset import Dataset, DataSettings, digest
from cssl_jax.data.images.decode import decode
from cssl_jax.data.images.inspection import inspect
from cssl_jax.errors import UserError, printable, some
from cssl_jax.system import paths


@dataclasses.dataclass
class Listing:
    root: Path
    paths: list[str] = dataclasses.field(default_factory=list)  # Below `root`, with slashes.
    labels: list[int] = dataclasses.field(default_factory=list)
    is_test: list[bool] = dataclasses.field(default_factory=list)
    domains: list[int] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def add(self, names: Sequence[str], label: int, is_test: bool, domain: int = 0) -> None:
        self.paths += names
        self.labels += [label] * len(names)
        self.is_test += [is_test] * len(names)
        self.domains += [domain] * len(names)

    def dataset(
        self,
        classes: Sequence[str],
        origin: str,
        settings: DataSettings,
        domain_names: Sequence[str] = (),
    ) -> Dataset:
        """The images that decode. The others are its `faults`."""
        root, names, key = self.root, self.paths, self._key()
        digests, faults = inspect(root, names, key, settings)
        listed = Dataset(
            classes=tuple(classes),
            labels=np.array(self.labels, np.int32),
            is_test=np.array(self.is_test, bool),
            read=lambda i, size: decode(root / names[i], size, str(root / names[i])),
            identify=lambda i: str(digests[i]),
            name=lambda i: str(root / names[i]),
            origin=printable(origin),
            cache_key=key,
            domain_names=tuple(domain_names),
            domains=np.array(self.domains, np.int32) if domain_names else None,
            notes=tuple(self.notes),
            faults=tuple(faults.values()),
            are_files=True,
        )
        return listed.subset(np.flatnonzero(digests)) if faults else listed

    def _key(self) -> str:
        lines, missing = [str(paths.absolute(self.root))], []
        for name in self.paths:
            try:
                lines.append(f"{name} {paths.size_and_time(self.root / name)}")
            except (OSError, ValueError):
                missing.append(name)
        if missing:
            raise UserError(
                f"{len(missing):,} of {len(self.paths):,} images are missing from "
                f"{printable(self.root)}: {some(missing, 3)}.\nPaths start at that folder. Restore "
                "the images, or remove what names them."
            )
        return digest(lines)


def as_stored(root: Path, written: str) -> str:
    """The file that a user's text names, though it has backslashes or accents in another form."""
    if written.startswith('"') and written.endswith('"'):  # From Windows' "Copy as path".
        written = written[1:-1]
    path = os.path.normpath(written.replace("\\", "/"))
    if paths.is_remote(root) or (path.isascii() and "\\" not in written):
        return path
    spellings = (path, written, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD")))
    return next((each for each in spellings if os.path.lexists(root / each)), path)


def composed(name: str) -> str:
    """A name that can be printed, with one spelling for accents, which macOS stores apart."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", text)


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `day2` before `Day10`."""
    parts = re.split(r"([0-9]{1,99})", composed(name).casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name
