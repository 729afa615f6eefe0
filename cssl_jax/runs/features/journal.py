"""Rows that wait on the disk until their file is written. A stopped `embed` leaves them there."""

import contextlib
import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cssl_jax.data.sources.loose_images import Packed
from cssl_jax.errors import UserError
from cssl_jax.runs.features.embedding import Embedder
from cssl_jax.runs.features.files import BLOCK
from cssl_jax.system import paths

UNKNOWN = 0  # In place of a checksum: such a row is never reused.


def checksum(file: Path | Packed) -> int:
    with contextlib.suppress(OSError, ValueError, UserError):  # Decoding names the fault.
        if isinstance(file, Packed):
            return int.from_bytes(hashlib.sha256(file.content()).digest()[:8], "little")
        if file.is_file():
            with file.open("rb") as stream:
                return int.from_bytes(hashlib.file_digest(stream, "sha256").digest()[:8], "little")
    return UNKNOWN


class Journal(contextlib.AbstractContextManager):
    """Each command has its own file, so that two may work at once."""

    def __init__(self, out: Path, embedder: Embedder) -> None:
        self._folder = Path(tempfile.gettempdir()) if paths.is_remote(out) else out.parent
        name = os.fsencode(out if paths.is_remote(out) else out.name)
        self._prefix = f".embed-{hashlib.sha256(name).hexdigest()[:8]}"
        self._same = f"{self._prefix}-{embedder.fingerprint}"
        size = embedder.model.feature_dim
        self._type = np.dtype([("checksum", "<u8"), ("features", "<f4", (size,))])
        self._path = self._folder / f"{self._same}-{secrets.token_hex(4)}.rows"
        self._file, self._count = self._path.open("a+b"), 0
        self.places: dict[int, int] = {}  # By the image's checksum.

    def __exit__(self, kind: type | None, *error: object) -> None:
        self._file.close()
        if not self._count:
            self._path.unlink(missing_ok=True)

    def resume(self) -> None:
        """Takes over the rows that stopped commands have left of the same encoder."""
        for other in {*self._folder.glob(f"{self._same}-*.rows")} - {self._path}:
            with other.open("rb") as stream:
                while len(content := stream.read(BLOCK * self._type.itemsize)):
                    rows = np.frombuffer(content, self._type, len(content) // self._type.itemsize)
                    self.add(rows["checksum"], rows["features"])
            other.unlink(missing_ok=True)

    def add(self, checksums: np.ndarray, features: np.ndarray) -> np.ndarray:
        """The rows' places."""
        rows = np.empty(len(features), self._type)
        rows["checksum"], rows["features"] = checksums, features
        self._file.write(rows.tobytes())
        self._file.flush()
        places = self._count + np.arange(len(rows))
        self._count += len(rows)
        self.places.update(zip(checksums.tolist(), places.tolist(), strict=True))
        self.places.pop(UNKNOWN, None)
        return places

    def blocks(self, places: np.ndarray) -> Iterator[np.ndarray]:
        size, file = self._type.itemsize, self._file.fileno()
        for start in range(0, len(places), BLOCK):
            rows = (os.pread(file, size, at * size) for at in places[start : start + BLOCK])
            yield np.frombuffer(b"".join(rows), self._type)["features"]

    def discard(self) -> None:
        """With all that any command has left for the same file."""
        for file in self._folder.glob(f"{self._prefix}-*.rows"):
            file.unlink(missing_ok=True)
