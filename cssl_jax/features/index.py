"""Files of features, which are read, written and updated a block of rows at a time.

The zip's comment is JSON with `format_version`, `task`, `fingerprint`, `adapters` and
`preprocessing`. In `paths.npy` the array is followed by the first 8 bytes of each image's SHA-256.
"""

import contextlib
import dataclasses
import itertools
import json
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.lib import format as npy

from cssl_jax.data.dataset import Dataset
from cssl_jax.errors import UserError, first_line, number_of, printable
from cssl_jax.features.encoder import Encoder
from cssl_jax.system import formats, paths, storage

BLOCK = 8192
UNKNOWN = 0  # In place of an image's digest. Such a row is never reused.


@dataclasses.dataclass(frozen=True)
class FeatureFile:
    path: Path
    record: dict[str, Any]  # Of its encoder.
    shape: tuple[int, ...]

    @classmethod
    def open(cls, path: Path) -> Self:
        if not path.is_file():
            raise UserError(
                f"{printable(path)} is not a file. Give one that `cssl-jax embed` wrote."
            )
        with _member(path, "features") as (archive, _, shape, _):
            comment = archive.comment
        if not comment:
            raise UserError(
                f"{printable(path)} does not say which encoder made it. Give a file as `cssl-jax "
                "embed` wrote it: saving it again with NumPy loses that record."
            )
        with _blaming(path):
            record = json.loads(comment)
            version = int(record.pop("format_version"))
        storage.check_version(version, path)
        return cls(path, record, shape)

    @property
    def block_count(self) -> int:
        return -(-self.shape[0] // BLOCK)

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        """Of `features` or `paths`."""
        with _member(self.path, name) as (_, stream, shape, dtype):
            row = dtype.itemsize * int(np.prod(shape[1:]))
            for start in range(0, shape[0], BLOCK):
                size = min(BLOCK, shape[0] - start)
                yield np.frombuffer(stream.read(size * row), dtype).reshape(size, *shape[1:])
            stream.read()  # The zip's checksum is tested at the end.

    def is_as_written(self) -> bool:
        """NumPy drops the record, but a zip program may have added to the file."""
        with _member(self.path, "paths") as (archive, *_):
            return len(archive.namelist()) == 2

    def names(self) -> list[str]:
        return [name for block in self.blocks("paths") for name in block.tolist()]

    def paths_at(self, rows: np.ndarray) -> dict[int, str]:
        found, wanted = dict[int, str](), np.unique(rows)
        for i, block in enumerate(self.blocks("paths")):
            found |= {int(row): str(block[row % BLOCK]) for row in wanted[wanted // BLOCK == i]}
        return found

    def digests(self) -> np.ndarray:
        """Of each row's image file, or UNKNOWN."""
        with _member(self.path, "paths") as (_, stream, shape, dtype):
            stream.seek(stream.tell() + shape[0] * dtype.itemsize)
            return np.frombuffer(stream.read() or bytes(8 * shape[0]), "<u8")


class Converted(NamedTuple):
    """A file, with the way from its rows to those of another encoder."""

    file: FeatureFile
    convert: Callable[[np.ndarray], np.ndarray]

    def blocks(self, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """Of all rows, or of these, which are in order."""
        for i, block in enumerate(self.file.blocks("features")):
            own = block if rows is None else block[rows[rows // BLOCK == i] % BLOCK]
            if len(own):
                yield self.convert(own)


def missing(dataset: Dataset, old: Converted | None) -> np.ndarray:
    """The images of which `old` has no row."""
    known = old.file.digests() if old else dataset.digests[:0]
    return np.flatnonzero(~np.isin(dataset.digests, known[known != UNKNOWN]))


def embed(
    path: Path,
    encoder: Encoder,
    dataset: Dataset,
    new: Iterable[np.ndarray],
    old: Converted | None,
    append: bool,
) -> int:
    """Writes the images' features, from `old` rows and `new` blocks of those that are `missing`.

    With `append`, the old rows of all other paths come first. Returns how many it wrote.
    """
    names, digests = [*map(str, dataset.images)], dataset.digests
    old_digests, computed = old.file.digests() if old else digests[:0], missing(dataset, old)
    known = {each: place for place, each in enumerate(old_digests.tolist())}
    places = np.array([known.get(each, -1) for each in digests.tolist()])
    places[computed] = len(old_digests) + np.arange(len(computed))
    if old and append:
        given, old_names = {*names}, old.file.names()
        others = np.flatnonzero([name not in given for name in old_names])
        names = [old_names[i] for i in others] + names
        places, digests = np.r_[others, places], np.r_[old_digests[others], digests]
    # The rows wait on the disk, beside the file: the temporary folder may be in memory.
    folder = None if paths.is_remote(path) else path.parent
    with storage.blaming(path), tempfile.TemporaryFile(dir=folder) as waiting:
        for block in itertools.chain(old.blocks() if old else (), new):
            waiting.write(block.astype("<f4").tobytes())
        waiting.flush()
        size = 4 * encoder.feature_dim
        rows = (os.pread(waiting.fileno(), size, place * size) for place in places)
        features = (np.frombuffer(row, "<f4") for row in rows)
        write(path, encoder, features, names, digests, [old.file] if old else [])
    return len(names)


def changes(file: FeatureFile, dataset: Dataset, append: bool) -> list[str]:
    """What is to become of the file's rows. It refuses what looks like a loss by mistake."""
    old, path = dict(zip(file.names(), file.digests().tolist(), strict=True)), file.path
    new = dict(zip(map(str, dataset.images), dataset.digests.tolist(), strict=True))
    shared, contents = old.keys() & new.keys(), {*new.values()}
    changed = sum(old[name] not in (new[name], UNKNOWN) for name in shared)
    others = [old[name] for name in old.keys() - shared]
    moved = sum(each in contents for each in others)
    if not (append or shared or moved):
        raise UserError(
            f"{printable(path)} has none of these images, and --update would drop all its "
            "rows. To add to them, pass --append. To replace them, pass only --overwrite."
        )
    if append and changed == len(shared) > 1:
        raise UserError(
            f"{printable(path)} has other images under {changed:,} of these paths, whose rows "
            "would be lost. Move the new images to a folder of their own. If they are meant to "
            "replace those, pass --update with all the images."
        )
    notes = [f"The rows of {number_of(changed, 'changed file')} are replaced."] if changed else []
    if others:
        fate = "kept" if append else "dropped. --append would have kept them"
        notes.append(f"The rows of {number_of(len(others), 'other path')} are {fate}.")
    if append and moved:
        notes.append(f"Of those, {moved:,} are images that are now there under two paths.")
    return notes


def write(
    path: Path,
    encoder: Encoder,
    features: Iterable[np.ndarray],
    names: Sequence[str],
    digests: np.ndarray,
    sources: Sequence[FeatureFile] = (),
) -> None:
    """`features` are blocks of rows, some of which may come from the files `sources`."""
    record = encoder.record() | {"adapters": encoder.model.has_adapters}
    if any(file.record.get("is_presumed") for file in sources):  # So that later uses warn too.
        record["is_presumed"] = True
    text = f"<U{max(map(len, names))}"
    listed = (np.array(names[i : i + BLOCK], text) for i in range(0, len(names), BLOCK))
    with storage.writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = json.dumps({"format_version": formats.VERSION, **record}).encode()
        with archive.open("features.npy", "w", force_zip64=True) as stream:
            _write_array(stream, "<f4", (len(names), encoder.feature_dim), features)
        with archive.open("paths.npy", "w", force_zip64=True) as stream:
            _write_array(stream, text, (len(names),), listed)
            # Where NumPy does not look, since users' programs expect two arrays.
            stream.write(digests.astype("<u8").tobytes())


def _write_array(stream: IO[bytes], dtype: str, shape: tuple, blocks: Iterable[np.ndarray]) -> None:
    npy.write_array_header_1_0(stream, {"descr": dtype, "fortran_order": False, "shape": shape})
    for block in blocks:
        stream.write(block.astype(dtype, copy=False).tobytes())


@contextlib.contextmanager
def _member(path: Path, name: str) -> Iterator[tuple[zipfile.ZipFile, IO[bytes], tuple, np.dtype]]:
    """An array's bytes from its first row on, and its shape and type."""
    with (
        _blaming(path),
        path.open("rb") as file,
        zipfile.ZipFile(file) as archive,
        archive.open(f"{name}.npy") as stream,
    ):
        npy.read_magic(stream)
        shape, _, dtype = npy.read_array_header_1_0(stream)
        yield archive, stream, shape, dtype


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, KeyError, ValueError, AttributeError, TypeError) as error:
        raise UserError(
            f"{printable(path)} is damaged, or is not a file of features ({first_line(error)}). "
            "Restore it from a copy, or embed the images again."
        ) from error
