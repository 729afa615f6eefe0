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
    name: str = "folder"
    path: str = ""
    download: bool = True
    labels: Literal["auto", "folders", "none"] = "auto"
    test_split: str = ""
    test_fraction: BelowOne = 0.2  # Held out where the data have no split.
    # Whether copies fall on one side of a split. A stored run keeps the split that it began with.
    groups_copies: Annotated[bool, CONSTANT] = True
    unreadable: Literal["refuse", "skip", "skip_all"] = "refuse"  # `skip` takes only a few.
    image_size: SizeOrZero = 224  # 0 to suit the starting model and the machine.
    canvas_scale: CanvasScale = 1.5
    test_crop: Fraction = 0.875
    fit: Literal["crop", "stretch"] = "crop"  # How an image becomes square.
    cropping: Literal["model", "own"] = "model"  # Whose, where a pretrained model has those two.
    interpolation: Literal["auto", "bicubic", "bilinear"] = "auto"  # The model's, or else bicubic.
    mean: Annotated[tuple[float, ...], _PER_CHANNEL] = (0.485, 0.456, 0.406)
    std: Annotated[tuple[Positive, ...], _PER_CHANNEL] = (0.229, 0.224, 0.225)
    normalisation: Literal["model", "own"] = "model"  # Whose, where a pretrained model has one.
    cache_dir: str = ""
    cache_gb: NonNegative = 10.0
    workers: Count = 4
    # Of a stream: names that are no tasks, and the size of a folder that need not wait.
    ignore: tuple[str, ...] = ()
    min_images: Natural = 0
    # `train` also takes a path that has none of the run's tasks. `ignore` declines late images.
    new_images: Literal["ask", "train", "ignore"] = "ask"
    layout: str = "auto"  # Or a name in layouts/registry.py.
    companions: Literal["skip", "keep"] = "skip"  # Such as masks.
    dates: Literal["auto", "day_first", "month_first", "year_first", "none"] = "auto"
    bands: Annotated[tuple[Count, ...], _BANDS] = ()
    pixel_range: Annotated[tuple[float, ...], _BLACK_AND_WHITE] = ()  # Empty to estimate it.
    clip: bool = False  # Whether a stream takes a task whose values lie far outside that range.

    @property
    def canvas_size(self) -> int:
        return round(self.image_size * self.canvas_scale)

    def for_other_images(self, name: str, path: str) -> Self:
        """Prepared in the same way, but without the choices that were about the run's folders."""
        keys = "labels", "test_split", "test_fraction", "groups_copies", "layout"
        usual = {key: getattr(DataSettings, key) for key in keys}
        return dataclasses.replace(self, name=name, path=path, **usual)
