"""A data set made of image files, however they were listed."""

import dataclasses
import functools
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from cssl_jax.data.batch import Canvas, Frame
from cssl_jax.data.dataset import Dataset, DataSettings, digest
from cssl_jax.data.images import pixels
from cssl_jax.data.images.decode import decode
from cssl_jax.data.images.inspection import inspect
from cssl_jax.data.images.pixels import Reading
from cssl_jax.data.sources.naming import copies
from cssl_jax.errors import UserError, printable, some
from cssl_jax.system import paths


@dataclasses.dataclass
class Listing:
    root: Path
    paths: list[str] = dataclasses.field(default_factory=list)  # Below `root`, with slashes.
    labels: list[int] = dataclasses.field(default_factory=list)
    is_test: list[bool] = dataclasses.field(default_factory=list)
    domains: list[int] = dataclasses.field(default_factory=list)
    groups: list[str] = dataclasses.field(default_factory=list)  # Empty where none is given.
    notes: list[str] = dataclasses.field(default_factory=list)
    # For images that are no files: their bytes by their paths, and the files that hold them.
    unpack: Callable[[str], bytes] | None = None
    shards: Sequence[str] = ()

    def add(
        self, names: Sequence[str], label: int, is_test: bool, domain: int = 0, group: str = ""
    ) -> None:
        self.paths += names
        self.labels += [label] * len(names)
        self.is_test += [is_test] * len(names)
        self.domains += [domain] * len(names)
        self.groups += [group] * len(names)

    def dataset(
        self,
        classes: Sequence[str],
        origin: str,
        settings: DataSettings,
        domain_names: Sequence[str] = (),
    ) -> Dataset:
        """The images that decode. The others are its `faults`."""
        root, names, unpack, reading = self.root, self.paths, self.unpack, Reading.of(settings)
        key = self._key(self.shards or names)
        if not reading.is_first_release:
            key = digest([key, repr(reading.bands), *(names if self.shards else ())])

        def name(index: int) -> str:
            return str(root / names[index])

        def content(index: int) -> Path | bytes:
            return unpack(names[index]) if unpack else root / names[index]

        def read(pixel_range: tuple[float, ...], index: int, size: Frame) -> Canvas:
            own = dataclasses.replace(reading, range=pixel_range)
            return decode(content(index), size, name(index), own)

        survey = inspect(content, name, len(names), key, settings)
        groups = None
        if not reading.is_first_release:
            groups = copies.groups(names, self.labels, self.groups, self.notes)
        listed = Dataset(
            classes=tuple(classes),
            labels=np.array(self.labels, np.int32),
            is_test=np.array(self.is_test, bool),
            read=functools.partial(read, ()),
            identify=lambda i: str(survey.digests[i]),
            name=name,
            origin=printable(origin),
            cache_key=key,
            domain_names=tuple(domain_names),
            domains=np.array(self.domains, np.int32) if domain_names else None,
            notes=(*self.notes, *pixels.told(survey.remarks, names.__getitem__)),
            faults=tuple(survey.faults.values()),
            groups=groups,
            is_sequential=bool(unpack),
            extents=survey.extents,
            read_with=read,
        )
        return listed.subset(np.flatnonzero(survey.digests)) if survey.faults else listed

    def _key(self, files: Sequence[str]) -> str:
        lines, missing = [str(paths.absolute(self.root))], []
        for name in files:
            try:
                lines.append(f"{name} {paths.size_and_time(self.root / name)}")
            except (OSError, ValueError):
                lines.append(name)
                if not os.path.lexists(self.root / name):  # A dangling link is only unreadable.
                    missing.append(name)
        if missing:
            raise UserError(
                f"{len(missing):,} of {len(files):,} images are missing from "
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
