"""Decoded images on disk, so that each photo is decoded once and not in every epoch.

The cache never changes a pixel, and may be deleted at any time. A failure to write it is no error.
"""

import contextlib
import fcntl
import io
import logging
import os
import shutil
import struct
import threading
import zlib
from pathlib import Path

import numpy as np

from cssl_jax.data.dataset import Dataset, digest
from cssl_jax.data.images.preprocessing import Canvas
from cssl_jax.data.settings import DataSettings
from cssl_jax.system import storage

log = logging.getLogger(__name__)

DECODER_VERSION = 6  # To be raised when `decode` gives other pixels.
_HEADER = struct.Struct("<fI")  # The aspect ratio, and a checksum that exposes a torn record.


def directory(settings: DataSettings) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "cssl-jax"
    return Path(settings.cache_dir or default).expanduser()


def recall(key: str, settings: DataSettings) -> np.ndarray | None:
    """The array that `remember` stored, if it is still there."""
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.load(directory(settings) / f"{key}-v{DECODER_VERSION}.npy")
    return None


def remember(key: str, array: np.ndarray, settings: DataSettings) -> None:
    """Stores a small array that is slow to compute, such as all the labels of a TFDS split."""
    if settings.cache_gb:
        content = io.BytesIO()
        np.save(content, array)
        with contextlib.suppress(OSError):
            file = directory(settings) / f"{key}-v{DECODER_VERSION}.npy"
            storage.write_bytes(file, content.getvalue())


class CanvasCache:
    """One sparse file with a slot for as many images as the cap allows, those in `first` foremost.

    Slots are read and written by offset and not mapped, so resident memory stays flat.
    """

    def __init__(
        self, dataset: Dataset, settings: DataSettings, first: np.ndarray | None = None
    ) -> None:
        self._dataset, self._size = dataset, settings.canvas_size
        self._slot = _HEADER.size + 3 * self._size**2
        self._file, self.capacity = -1, 0
        self._filling, self._unfilled = threading.Lock(), iter(range(len(dataset.labels)))
        self._places, key = np.arange(len(dataset.labels)), dataset.cache_key
        if key and settings.cache_gb:
            # Where all fit they keep their order, so that runs with other tasks share the file.
            if first is not None and len(self._places) * self._slot > settings.cache_gb * 1e9:
                later = ~np.isin(self._places, first)
                self._places = np.argsort(np.argsort(later, kind="stable"))
                key = digest([key, np.packbits(later).tobytes().hex()])
            name = f"{key}-{self._size}-v{DECODER_VERSION}.canvases"
            try:
                self._open(directory(settings) / name, int(settings.cache_gb * 1e9))
            except OSError as error:
                log.warning("Images are not cached (%s). See data.cache_dir.", error)

    def read(self, index: int) -> Canvas:
        if self._places[index] >= self.capacity:
            return self._dataset.read(index, self._size)
        if self._dataset.images[index].is_sequential() and not self._stored(index):
            with self._filling:
                for each in (i for i in self._unfilled if self._places[i] < self.capacity):
                    if not self._stored(each):
                        self._decoded(each)
        return self._stored(index) or self._decoded(index)

    def _stored(self, index: int) -> Canvas | None:
        record = os.pread(self._file, self._slot, int(self._places[index]) * self._slot)
        if len(record) == self._slot:
            aspect, checksum = _HEADER.unpack_from(record)
            pixels = memoryview(record)[_HEADER.size :]
            if aspect > 0 and zlib.crc32(pixels) == checksum:
                return Canvas(np.frombuffer(pixels, np.uint8).reshape(self._size, -1, 3), aspect)
        return None

    def _decoded(self, index: int) -> Canvas:
        canvas = self._dataset.read(index, self._size)
        content = canvas.pixels.tobytes()
        with contextlib.suppress(OSError):
            header = _HEADER.pack(canvas.aspect, zlib.crc32(content))
            os.pwrite(self._file, header + content, int(self._places[index]) * self._slot)
        return canvas

    def close(self) -> None:
        self.capacity = 0
        if self._file >= 0:
            os.close(self._file)
            self._file = -1

    def _open(self, path: Path, cap: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(self._file, fcntl.LOCK_SH)  # Keeps other runs from evicting it.
        images = len(self._dataset.labels)
        others = evict(path, down_to=cap - min(cap, images * self._slot))
        # Half of the free disk at most: checkpoints matter more.
        disk = os.fstat(self._file).st_blocks * 512 + shutil.disk_usage(path.parent).free // 2
        capacity = min(images, max(0, min(cap - others, disk)) // self._slot)
        os.ftruncate(self._file, capacity * self._slot)
        os.utime(self._file)
        self.capacity = capacity
        if capacity < images:
            share, needed = f"{capacity:,} of {images:,}", images * self._slot / 1e9
            log.info(
                "Only %s images fit in the cache, so reading is slower. To cache all, raise "
                "data.cache_gb above %.1f.",
                share,
                needed,
            )


def evict(keep: Path, down_to: int) -> int:
    """Deletes idle caches, the longest unused first. Returns the bytes that the rest claim."""
    files = [*keep.parent.glob("*.canvases"), *keep.parent.glob("*.features")]
    others = {file: file.stat() for file in files if file != keep}
    total = sum(status.st_size for status in others.values())
    for file in sorted(others, key=lambda file: others[file].st_mtime):
        if total > down_to:
            with contextlib.suppress(OSError), file.open("rb") as stream:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                file.unlink()
                total -= others[file].st_size
    return total
