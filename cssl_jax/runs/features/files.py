"""Files of features, read and written a block of rows at a time. See docs/features.md."""

import contextlib
import dataclasses
import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.lib import format as npy

from cssl_jax.errors import UserError, first_line, printable
from cssl_jax.system import formats, storage

BLOCK = 8192


@dataclasses.dataclass(frozen=True)
class FeatureFile:
    path: Path
    record: dict[str, Any]  # Of its encoder. The first release's has no fingerprint.
    shape: tuple[int, ...]

    @classmethod
    def open(cls, path: Path) -> Self:
        if not path.is_file():
            raise UserError(f"{printable(path)} is no file. Give one that `cssl-jax embed` wrote.")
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

    def names(self) -> list[str]:
        return [name for block in self.blocks("paths") for name in block.tolist()]

    def paths_at(self, rows: np.ndarray) -> dict[int, str]:
        found, wanted = dict[int, str](), np.unique(rows)
        for i, block in enumerate(self.blocks("paths")):
            found |= {int(row): str(block[row % BLOCK]) for row in wanted[wanted // BLOCK == i]}
        return found

    def checksums(self) -> np.ndarray:
        """Of each row's image file, or 0 where that is not known."""
        with _member(self.path, "paths") as (_, stream, shape, dtype):
            stream.seek(stream.tell() + shape[0] * dtype.itemsize)
            return np.frombuffer(stream.read() or bytes(8 * shape[0]), "<u8")


def write(
    path: Path,
    record: dict[str, Any],
    features: Iterable[np.ndarray],
    size: int,
    names: Sequence[str],
    checksums: np.ndarray,
) -> None:
    """`features` are blocks of rows with `size` columns."""
    text = f"<U{max(map(len, names))}"
    listed = (np.array(names[i : i + BLOCK], text) for i in range(0, len(names), BLOCK))
    with storage.writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = json.dumps({"format_version": formats.VERSION, **record}).encode()
        with archive.open("features.npy", "w", force_zip64=True) as stream:
            _write_array(stream, "<f4", (len(names), size), features)
        with archive.open("paths.npy", "w", force_zip64=True) as stream:
            _write_array(stream, text, (len(names),), listed)
            # Where NumPy does not look, since users' programs expect two arrays.
            stream.write(checksums.astype("<u8").tobytes())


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
            f"{printable(path)} is damaged, or is no file of features ({first_line(error)}). "
            "Restore it from a copy, or embed the images again."
        ) from error
