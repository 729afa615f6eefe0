"""A data set as the rest of the library sees it, whatever it was read from."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from PIL import Image

from cssl_jax.data.batch import Canvas, Frame, to_canvas
from cssl_jax.errors import UserError, printable
from cssl_jax.fields import (
    BelowOne,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Range,
    SizeOrZero,
)

UNLABELLED = -1
READING = 2
Layout = Literal["auto", "folders", "tables", "lists", "domain_lists", "parquet", "webdataset"]

_PER_CHANNEL = Range(lambda v: len(v) in (0, 3), "a list of 3 values, or none for the model's own")
_BANDS = Range(lambda v: len(v) in (0, 1, 3, 4), "one band, three, or three and an alpha")
_BLACK_AND_WHITE = Range(
    lambda v: not v or (len(v) == 2 and v[0] < v[1]), "two values, lowest first"
)
CanvasScale = Annotated[float, Range(lambda v: 1 <= v <= 4, "between 1 and 4")]


@dataclasses.dataclass(frozen=True)
class DataSettings:
    name: str = "folder"
    path: str = ""
    download: bool = True
    labels: Literal["auto", "folders", "none"] = "auto"
    test_split: str = ""
    test_fraction: BelowOne = 0.2  # Held out where the data have no split.
    unreadable: Literal["refuse", "skip"] = "refuse"
    image_size: SizeOrZero = 224  # 0 to suit the starting model and the machine.
    canvas_scale: CanvasScale = 1.5
    test_crop: Fraction = 0.875
    mean: Annotated[tuple[float, ...], _PER_CHANNEL] = (0.485, 0.456, 0.406)
    std: Annotated[tuple[Positive, ...], _PER_CHANNEL] = (0.229, 0.224, 0.225)
    cache_dir: str = ""
    cache_gb: NonNegative = 10.0
    workers: Count = 4
    # Of a stream: names that are no tasks, the size of a folder that need not wait, and what to do
    # with images that come late.
    ignore: tuple[str, ...] = ()
    min_images: Natural = 0
    new_images: Literal["ask", "train", "ignore"] = "ask"
    # The rules that paths and pixels are read by. A run keeps those that it was stored with.
    reading: Annotated[int, Range(lambda v: 1 <= v <= READING, f"between 1 and {READING}")] = (
        READING
    )
    layout: Layout = "auto"
    companions: Literal["skip", "keep"] = "skip"  # Such as masks.
    dates: Literal["auto", "day_first", "month_first", "year_first", "none"] = "auto"
    bands: Annotated[tuple[Count, ...], _BANDS] = ()
    pixel_range: Annotated[tuple[float, ...], _BLACK_AND_WHITE] = ()  # Empty to estimate it.

    def __post_init__(self) -> None:
        if self.is_first_release and (self.bands or self.pixel_range or self.layout != "auto"):
            raise UserError(
                "This run reads its data as the first release did, which had no data.layout, "
                "data.bands or data.pixel_range. For those, start a run in another --workdir."
            )

    @property
    def is_first_release(self) -> bool:
        return self.reading == 1

    @property
    def canvas_size(self) -> int:
        return round(self.image_size * self.canvas_scale)

    def for_other_images(self, name: str, path: str) -> Self:
        """Prepared in the same way, but without the choices that were about the run's folders."""
        keys = "labels", "test_split", "test_fraction", "layout"
        usual = {key: getattr(DataSettings, key) for key in keys}
        return dataclasses.replace(self, name=name, path=path, **usual)


@dataclasses.dataclass(frozen=True)
class Deliveries:
    """What a stream holds besides its tasks: names, each with the reason."""

    waiting: Mapping[str, str] = dataclasses.field(default_factory=dict)
    passed_over: Mapping[str, str] = dataclasses.field(default_factory=dict)
    declined: Sequence[str] = ()  # The contents of images that the user chose to ignore.


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Training and test images under one index."""

    classes: tuple[str, ...]  # By label. A label that the data skip has the name "".
    labels: np.ndarray  # Or UNLABELLED.
    is_test: np.ndarray
    read: Callable[[int, Frame], Canvas]  # From an image's index.
    identify: Callable[[int], str]  # Tells an image from others, wherever the data are moved to.
    origin: str  # For messages, and the run's record.
    cache_key: str = ""  # Changes when any image does. Empty for data held in memory.
    domain_names: tuple[str, ...] = ()
    domains: np.ndarray | None = None  # For each image, an index into `domain_names`.
    name: Callable[[int], str] = "image {}".format  # For messages.
    notes: tuple[str, ...] = ()  # How the data were read, where there was a choice.
    faults: tuple[str, ...] = ()  # For each file that is left out, the reason.
    ignored: tuple[str, ...] = ()  # The files among the images that are hidden or no images.
    may_be_stream: bool = False  # Whether its top folders could also be meant as tasks.
    deliveries: Deliveries = dataclasses.field(default_factory=Deliveries)
    layout: str = ""
    groups: np.ndarray | None = None  # Images with one number stay on one side of a split.
    is_sequential: bool = False  # Whether reading in order is far quicker.
    # For images of more than 8 bits: each one's `Extent`, the range that they are read with, and
    # `read` for any range.
    extents: np.ndarray | None = None
    pixel_range: tuple[float, ...] = ()
    read_with: Callable[[tuple[float, ...], int, Frame], Canvas] | None = None

    @property
    def about(self) -> str:
        return f"{self.origin} (layout: {self.layout})" if self.layout else self.origin

    def with_range(self, pixel_range: tuple[float, ...]) -> Self:
        assert self.read_with
        return dataclasses.replace(
            self,
            read=functools.partial(self.read_with, pixel_range),
            cache_key=digest([self.cache_key, repr(pixel_range)]),
            pixel_range=pixel_range,
        )

    def fingerprint(self, indices: np.ndarray) -> str:
        return digest(f"{self.identify(i)} {self.labels[i]}" for i in indices.tolist())

    def select(self, classes: Sequence[str]) -> Self:
        """Only the named classes, labelled in that order."""
        relabelled = self.relabelled(classes)
        return relabelled.subset(np.flatnonzero(relabelled.labels != UNLABELLED))

    def without_empty_classes(self) -> Self:
        used = self.classes_of(np.arange(len(self.labels)))
        return self.relabelled([self.classes[label] for label in used])

    def relabelled(self, classes: Sequence[str]) -> Self:
        """With these classes in this order. The images of any others lose their labels."""
        index = {name: label for label, name in enumerate(classes)}
        # UNLABELLED is -1, and so picks the last entry.
        table = [*(index.get(name, UNLABELLED) for name in self.classes), UNLABELLED]
        labels = np.array(table, np.int32)[self.labels]
        return dataclasses.replace(self, classes=tuple(classes), labels=labels)

    def subset(self, kept: np.ndarray) -> Self:
        read_with = self.read_with
        return dataclasses.replace(
            self,
            labels=self.labels[kept],
            is_test=self.is_test[kept],
            read=lambda i, size: self.read(int(kept[i]), size),
            identify=lambda i: self.identify(int(kept[i])),
            name=lambda i: self.name(int(kept[i])),
            cache_key=self.cache_key and digest([self.cache_key, kept.tobytes().hex()]),
            domains=None if self.domains is None else self.domains[kept],
            groups=None if self.groups is None else self.groups[kept],
            extents=None if self.extents is None else self.extents[kept],
            read_with=read_with and (lambda ends, i, size: read_with(ends, int(kept[i]), size)),
        )

    def classes_of(self, images: np.ndarray) -> list[int]:
        return np.setdiff1d(self.labels[images], [UNLABELLED]).tolist()


def from_arrays(
    classes: Sequence[str], images: np.ndarray, labels: np.ndarray, is_test: np.ndarray, origin: str
) -> Dataset:
    """A data set of uint8 images [image, height, width] or [image, height, width, 3]."""

    def read(index: int, size: Frame) -> Canvas:
        if images.shape[1:] == (size, size, 3):
            return Canvas(images[index], 1.0)
        return to_canvas(Image.fromarray(images[index]), size)

    def identify(index: int) -> str:
        return hashlib.sha256(images[index].tobytes()).hexdigest()

    labels = labels.astype(np.int32)
    return Dataset(tuple(classes), labels, is_test, read, identify, printable(origin))


def digest(lines: Iterable[str]) -> str:
    total = hashlib.sha256()
    for line in lines:
        total.update(f"{line}\n".encode(errors="surrogatepass"))
    return total.hexdigest()[:16]
