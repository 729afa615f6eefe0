"""The keys under `data` in a config."""

import dataclasses
from typing import Annotated, Literal, Self

from cssl_jax.fields import (
    CONSTANT,
    BelowOne,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Range,
    SizeOrZero,
)

_PER_CHANNEL = Range(lambda v: len(v) in (0, 3), "a list of 3 values, or none for the model's own")
_BANDS = Range(lambda v: len(v) in (0, 1, 3, 4), "one band, three, or three and an alpha")
_BLACK_AND_WHITE = Range(
    lambda v: not v or (len(v) == 2 and v[0] < v[1]), "two values, lowest first"
)
CanvasScale = Annotated[float, Range(lambda v: 1 <= v <= 4, "between 1 and 4")]


@dataclasses.dataclass(frozen=True)
class DataSettings:
    name: str = "folder"  # A public data set's name, or `folder`.
    path: str = ""  # Where the images are.
    download: bool = True  # Whether data and models may be downloaded.
    labels: Literal["auto", "folders", "none"] = "auto"  # Whether subfolders are classes.
    test_split: str = ""  # The split to score, such as `val`.
    test_fraction: BelowOne = 0.2  # The fraction held out if there is no split.
    # Whether copies fall on one side of a split. A stored run keeps the split that it began with.
    groups_copies: Annotated[bool, CONSTANT] = True
    # `skip` tolerates a few unreadable files.
    unreadable: Literal["refuse", "skip", "skip_all"] = "refuse"
    image_size: SizeOrZero = 224  # The side in pixels. 0 follows the pretrained model.
    canvas_scale: CanvasScale = 1.5  # A cached image's side, relative to `image_size`.
    test_crop: Fraction = 0.875  # The fraction of the shorter side that is scored.
    fit: Literal["crop", "stretch"] = "crop"  # How an image is made square.
    # Whether the pretrained model sets `fit` and `test_crop`.
    cropping: Literal["model", "own"] = "model"
    # `auto` follows the pretrained model.
    interpolation: Literal["auto", "bicubic", "bilinear"] = "auto"
    # The normalisation's mean.
    mean: Annotated[tuple[float, ...], _PER_CHANNEL] = (0.485, 0.456, 0.406)
    # The normalisation's standard deviation.
    std: Annotated[tuple[Positive, ...], _PER_CHANNEL] = (0.229, 0.224, 0.225)
    # Whether the pretrained model sets `mean` and `std`.
    normalisation: Literal["model", "own"] = "model"
    cache_dir: str = ""  # Empty means `~/.cache/cssl-jax`.
    cache_gb: NonNegative = 10.0  # The cache's size limit.
    workers: Count = 4  # Threads that read images.
    ignore: tuple[str, ...] = ()  # Name patterns in a stream that are not tasks.
    min_images: Natural = 0  # A smaller delivery waits.
    # With `train`, a stream accepts a new `path`. With `ignore`, it declines late images.
    new_images: Literal["ask", "train", "ignore"] = "ask"
    layout: str = "auto"  # Forces a layout, such as `tables`.
    companions: Literal["skip", "keep"] = "skip"  # Whether segmentation masks are read.
    # How folder names write dates.
    dates: Literal["auto", "day_first", "month_first", "year_first", "none"] = "auto"
    bands: Annotated[tuple[Count, ...], _BANDS] = ()  # The bands to read, counted from 1.
    # Black and white, above 8 bits. Empty estimates them.
    pixel_range: Annotated[tuple[float, ...], _BLACK_AND_WHITE] = ()
    clip: bool = False  # Whether a stream accepts values far outside `pixel_range`.

    @property
    def canvas_size(self) -> int:
        return round(self.image_size * self.canvas_scale)

    def for_other_images(self, name: str, path: str) -> Self:
        """Prepared in the same way, but without the choices that were about the run's folders."""
        keys = "labels", "test_split", "test_fraction", "groups_copies", "layout"
        usual = {key: getattr(DataSettings, key) for key in keys}
        return dataclasses.replace(self, name=name, path=path, **usual)
