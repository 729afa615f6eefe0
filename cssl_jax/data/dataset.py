"""A data set as the rest of the library sees it, whatever it was read from."""

import dataclasses
import functools
import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import scipy
from PIL import Image

from cssl_jax.data import names
from cssl_jax.data.images import decode
from cssl_jax.data.images.pixels import NO_EXTENT, Extent, Findings, Reading, Remark
from cssl_jax.data.images.preprocessing import Canvas, Frame, Preprocessing, to_canvas
from cssl_jax.errors import printable
from cssl_jax.system import paths

log = logging.getLogger(__name__)

UNLABELLED = -1
ImageLike = str | os.PathLike | Image.Image | np.ndarray
_DECODING = threading.Lock()  # A PIL image may be listed twice, and decodes on first use.


class Source:
    """Where one image's pixels come from. `str` gives its name."""

    __slots__ = ()

    def read(self, frame: Frame, reading: Reading) -> Canvas:
        raise NotImplementedError

    def identity(self) -> str:
        """Tells it from other images, wherever the data are moved to. Runs store it."""
        return str(self)

    def digest(self) -> int:
        """The same in 64 bits. Files of features store it."""
        return int(digest([self.identity()]), 16)

    def picture(self) -> int:
        """As `digest`, but the same for a copy with other metadata."""
        return self.digest()

    def is_sequential(self) -> bool:
        """Whether reading it and its neighbours in order is far quicker."""
        return False


@dataclasses.dataclass(frozen=True, slots=True)
class File(Source):
    root: Path
    path: str
    unpack: Callable[[str], bytes] | None = None  # For an image in a shard, from its path.
    sha256: int = 0  # Its first 8 bytes, little-endian, once the file has been inspected.
    shown: int = 0  # From `Findings`.
    extent: Extent = NO_EXTENT  # Of its values, if they have more than 8 bits.

    def __str__(self) -> str:
        return str(self.root / self.path)

    def content(self) -> Path | bytes:
        return self.unpack(self.path) if self.unpack else self.root / self.path

    def read(self, frame: Frame, reading: Reading) -> Canvas:
        return decode.decode(self.content(), frame, str(self), reading)

    def identity(self) -> str:
        return str(int.from_bytes(self.sha256.to_bytes(8, "little"), "big") | 1)

    def digest(self) -> int:
        return self.sha256

    def picture(self) -> int:
        return self.shown or self.sha256

    def is_sequential(self) -> bool:
        return self.unpack is not None


@dataclasses.dataclass(frozen=True, slots=True)
class Given(Source):
    """An image that a caller passed, and that nothing has inspected."""

    name: str
    image: ImageLike
    warned: threading.Semaphore  # Shared, so that only the first to take it warns.

    def __str__(self) -> str:
        return self.name

    def read(self, frame: Frame, reading: Reading) -> Canvas:
        found = Findings()
        if isinstance(self.image, str | os.PathLike):
            file = paths.locate(self.image)
            canvas = decode.decode(file, frame, str(file), reading, found)
        else:
            with _DECODING:
                shown = decode.from_memory(self.image, self.name, reading, found)
            canvas = to_canvas(shown, frame)
        if found.remarks & Remark.DEEP and not reading.range and self.warned.acquire(False):
            log.warning("The run has no data.pixel_range, so in 16-bit images 65535 is white.")
        return canvas


@dataclasses.dataclass(frozen=True, slots=True)
class _Array(Source):
    index: int
    pixels: np.ndarray

    def __str__(self) -> str:
        return f"image {self.index}"

    def read(self, frame: Frame, reading: Reading) -> Canvas:
        if self.pixels.shape == (frame, frame, 3):
            return Canvas(self.pixels, 1.0)
        return to_canvas(Image.fromarray(self.pixels), frame)

    def identity(self) -> str:
        return hashlib.sha256(self.pixels.tobytes()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Deliveries:
    """What a stream holds besides its tasks: names, each with the reason."""

    waiting: Mapping[str, str] = dataclasses.field(default_factory=dict)
    passed_over: Mapping[str, str] = dataclasses.field(default_factory=dict)
    declined: Sequence[str] = ()  # The identities of images that the user chose to ignore.


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Training and test images under one index. Each array has a row for each image."""

    images: Sequence[Source]
    classes: tuple[str, ...]  # By label. A label that the data skip has the name "".
    labels: np.ndarray  # Or UNLABELLED.
    is_test: np.ndarray
    origin: str  # For messages, and the run's record.
    domain_names: tuple[str, ...] = ()
    domains: np.ndarray | None = None  # Indices into `domain_names`.
    groups: np.ndarray | None = None  # A uint64 hash of each image's group, or 0 for none.
    groups_copies: bool = False  # Whether copies count once. A public data set stays as published.
    reading: Reading = decode.PLAIN
    crop: Preprocessing | None = None  # If set, `read` gives its central crops for any frame.
    cached_as: str = ""  # Sets its cached images apart. Empty for data that are not cached.
    layout: str = ""
    has_split: bool = False  # Whether the files themselves set test images apart.
    notes: tuple[str, ...] = ()  # How the data were read, where there was a choice.
    faults: tuple[str, ...] = ()  # For each file that is left out, the reason.
    is_too_faulty: bool = False  # Whether those are more than a few, here or in one task's folder.
    ignored: tuple[str, ...] = ()  # The files among the images that are hidden or no images.
    deliveries: Deliveries = dataclasses.field(default_factory=Deliveries)

    @property
    def about(self) -> str:
        return f"{self.origin} (layout: {self.layout})" if self.layout else self.origin

    @property
    def pixel_range(self) -> tuple[float, ...]:
        return self.reading.range

    @property
    def task_numbers(self) -> np.ndarray:
        """The `domains`, or 0 for each image where there are none."""
        return 0 * self.labels if self.domains is None else self.domains

    @functools.cached_property
    def digests(self) -> np.ndarray:
        return np.array([image.digest() for image in self.images], np.uint64)

    @functools.cached_property
    def pictures(self) -> np.ndarray:
        return np.array([image.picture() for image in self.images], np.uint64)

    @functools.cached_property
    def units(self) -> np.ndarray:
        """A number for each image, which it shares with its copies and the rest of its group.

        Such images are not independent. So they are one unit in every split, fold and interval.
        """
        count = len(self.labels)
        keys = [self.pictures] if self.groups_copies else []
        keys += [] if self.groups is None else [self.groups]
        links = scipy.sparse.eye_array(count)
        for key in keys:
            [rows] = key.nonzero()
            ends = rows, rows[firsts(key[rows])]
            links += scipy.sparse.coo_array((np.ones(len(rows)), ends), (count, count))
        return scipy.sparse.csgraph.connected_components(links, directed=False)[1]

    def distinct(self, images: np.ndarray) -> np.ndarray:
        """Without the later copies of an image that have its label."""
        if not self.groups_copies:
            return images
        keys = self.pictures[images] ^ self.labels[images].astype(np.uint64)
        return images[firsts(keys) == np.arange(len(images))]

    @property
    def cache_key(self) -> str:
        """Changes with any image, and with how they are read."""
        if not self.cached_as:
            return ""
        return digest([self.cached_as, repr((self.reading, self.crop)), self.digests.data.hex()])

    def read(self, index: int, frame: Frame) -> Canvas:
        return self.images[index].read(self.crop.centre if self.crop else frame, self.reading)

    def name(self, index: int) -> str:
        return str(self.images[index])

    def identify(self, index: int) -> str:
        return self.images[index].identity()

    def fingerprint(self, indices: np.ndarray) -> str:
        return digest(f"{self.identify(i)} {self.labels[i]}" for i in indices.tolist())

    def classes_of(self, images: np.ndarray) -> list[int]:
        return np.setdiff1d(self.labels[images], [UNLABELLED]).tolist()

    def with_notes(self, notes: Iterable[str]) -> Self:
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def centred(self, preprocessing: Preprocessing) -> Self:
        return dataclasses.replace(self, crop=preprocessing)

    def relabelled(self, classes: Sequence[str]) -> Self:
        """With these classes in this order. The images of any others lose their labels."""
        index = {names.plain(name): label for label, name in enumerate(classes)}
        # UNLABELLED is -1, and so picks the last entry.
        table = [*(index.get(names.plain(name), UNLABELLED) for name in self.classes), UNLABELLED]
        labels = np.array(table, np.int32)[self.labels]
        return dataclasses.replace(self, classes=tuple(classes), labels=labels)

    def subset(self, kept: np.ndarray) -> Self:
        arrays = {key: getattr(self, key) for key in ("labels", "is_test", "domains", "groups")}
        rows = {key: array[kept] for key, array in arrays.items() if array is not None}
        return dataclasses.replace(self, images=[self.images[i] for i in kept.tolist()], **rows)


def unlabelled(images: Sequence[Source], reading: Reading, origin: str = "the images") -> Dataset:
    labels, is_test = np.full(len(images), UNLABELLED, np.int32), np.zeros(len(images), bool)
    return Dataset(images, (), labels, is_test, origin, reading=reading)


def from_arrays(
    classes: Sequence[str], images: np.ndarray, labels: np.ndarray, is_test: np.ndarray, origin: str
) -> Dataset:
    """A data set of uint8 images [image, height, width] or [image, height, width, 3]."""
    sources = [_Array(i, pixels) for i, pixels in enumerate(images)]
    return Dataset(sources, tuple(classes), labels.astype(np.int32), is_test, printable(origin))


def firsts(keys: np.ndarray) -> np.ndarray:
    """For each key, the place where it first appears."""
    _, places, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return places[inverse]


def digest(lines: Iterable[str]) -> str:
    total = hashlib.sha256()
    for line in lines:
        total.update(f"{line}\n".encode(errors="surrogatepass"))
    return total.hexdigest()[:16]
