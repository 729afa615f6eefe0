"""Taking an encoder out of a run: which one is meant, and its features of any images."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import jax
import numpy as np
from jax import Array
from PIL import Image

from cssl_jax.data import DataSettings
from cssl_jax.data.images.pixels import Findings, Reading, Remark
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.data.sources import loose_images
from cssl_jax.data.sources.loose_images import ImageLike
from cssl_jax.errors import UserError, printable, some
from cssl_jax.evaluation.features import finite
from cssl_jax.models import Model
from cssl_jax.runs.directory import Run
from cssl_jax.system import console, formats, paths

log = logging.getLogger(__name__)

_BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class StoredEncoder:
    run: Run
    task: int | None  # None for the encoder from before any training.
    is_provisional: bool  # The latest was asked for, and a later one is still to come.
    is_current: bool = False  # As asked for. Then a task that was turned down gives what it kept.

    @classmethod
    def choose(cls, path: str | os.PathLike, task: int | str | None) -> Self:
        """The encoder after `task`, that at the "start", or by default the current one."""
        run = Run.open(paths.locate(path))
        stored = [*filter(run.has_encoder, run.encoder_tasks[: run.trained_stages() + 1])]
        if not stored:
            raise UserError(f"{printable(run.path)} has no encoder yet. Train it first.")
        if task is None:
            return cls(run, run.current_copy(), stored[-1] != run.encoder_tasks[-1], True)
        if task == "start" and None in stored:
            return cls(run, None, False)
        if task in stored:
            return cls(run, next(each for each in stored if each == task), False)
        if trained := [each for each in stored if each is not None]:
            remedy = f"It has those after task {some(trained, 100)}. Choose one, start, or no task."
        else:
            remedy = "It has only its starting one. For that, name no task."
        if run.plan.strategy.merges_tasks:
            remedy = f"A {run.plan.strategy_name} run has one, under its last task. {remedy}"
        raise UserError(f"{printable(run.path)} has no encoder after task {task!r}. {remedy}")

    @property
    def about(self) -> str:
        """One line, with none of the user's text."""
        when = "before any training in this run" if self.task is None else f"after task {self.task}"
        if self.is_turned_down:
            when += ". The guard turned it down"
        elif self.is_provisional:
            when += ". That is the latest so far: the run has not finished"
        return f"The encoder is {self.run.plan.encoder.name}, as it was {when}."

    @property
    def is_turned_down(self) -> bool:
        """Whether it is a candidate that never became current. One that diverged is not stored."""
        verdict = self.run.history.verdicts.get(self.run.encoder_tasks.index(self.task) - 1)
        if self.is_current or not verdict:
            return False
        return not verdict["fraction"] and verdict["cause"] in ("harm", "collapsed")

    @property
    def has_adapters(self) -> bool:
        return self.run.plan.has_adapters and self.task is not None and not self.is_turned_down

    def model(self, adapters: bool = False) -> Model:
        if adapters and not self.has_adapters:
            raise UserError("Only a trained task of a glad run has adapters. Leave out --adapters.")
        folder = formats.TURNED_DOWN if self.is_turned_down else formats.ENCODERS
        model = self.run.encoder(self.task, folder=folder)
        return self.run.attach(model, self.task)[0] if adapters and self.task is not None else model


class Encoder:
    """A frozen encoder with its preprocessing. `load_encoder` makes one."""

    def __init__(self, stored: StoredEncoder) -> None:
        self._model = jax.device_put(stored.model())
        self._data, self._about = stored.run.plan.data, stored.about

    def __repr__(self) -> str:
        return f"<cssl_jax encoder with {self._model.feature_dim} features. {self._about}>"

    def __call__(self, images: Iterable[ImageLike]) -> np.ndarray:
        """float32 [image, feature], from paths, PIL images or uint8 arrays of any sizes.

        An array is [height, width] or [height, width, channel], and may have more bits or bands
        if the run's images had. An image that cannot be read
        raises a `ValueError`, so there is always a row for each.
        """
        # The rows of one colour image would pass for a stack of narrow grey ones.
        is_one_array = isinstance(images, np.ndarray) and images.shape[2:] in ((1,), (3,), (4,))
        if is_one_array or isinstance(images, str | os.PathLike | Image.Image):
            raise UserError("An encoder takes a sequence of images. For one, write [image].")
        features, found = encode(self._model, self._data, list(images), None)
        if not self._data.pixel_range and any(each.remarks & Remark.DEEP for each in found):
            log.warning("The run has no data.pixel_range, so in 16-bit images 65535 is white.")
        return features


def encode(
    model: Model, data: DataSettings, images: Sequence[ImageLike], faults: dict[int, str] | None
) -> tuple[np.ndarray, list[Findings]]:
    """Given `faults`, an image that cannot be read gets an entry there in place of a row.

    Images of more than 8 bits are then measured too, if `data` has no range for them.
    """
    preprocessing, reading = Preprocessing.of(data), Reading.of(data)
    found = [Findings(is_survey=faults is not None and not reading.range) for _ in images]
    in_memory = threading.Lock()  # A PIL image may be listed twice, and decodes on first use.

    def read(i: int) -> np.ndarray | None:
        try:
            with in_memory if isinstance(images[i], Image.Image) else contextlib.nullcontext():
                image = loose_images.shown(images[i], f"images[{i}]", reading, found[i])
        except UserError as error:
            if faults is None:
                raise
            faults[i] = str(error)
            return None
        return preprocessing.centre(image)

    features, count = np.empty((len(images), model.feature_dim), np.float32), 0
    batches = _batches(read, len(images), data.workers)
    for batch in console.track(batches, "Embedding", math.ceil(len(images) / _BATCH_SIZE)):
        if crops := [crop for crop in batch if crop is not None]:
            size = 1 << (len(crops) - 1).bit_length()  # Each size is compiled, so there are few.
            views = preprocessing.normalise(np.stack(crops + crops[:1] * (size - len(crops))))
            features[count : count + len(crops)] = finite(_forward(model, views))[: len(crops)]
        count += len(crops)
    return features[:count], found


@jax.jit
def _forward(model: Model, views: Array) -> Array:
    with jax.default_matmul_precision("highest"):  # An accelerator's default keeps 3 digits.
        return model.features(views[None])[0]


def _batches(
    read: Callable[[int], np.ndarray | None], count: int, workers: int
) -> Iterator[list[np.ndarray | None]]:
    """In order. The threads read the next batch, and no further, while one is being used."""
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        ahead = pool.map(read, range(count)[:_BATCH_SIZE])
        for start in range(_BATCH_SIZE, count + _BATCH_SIZE, _BATCH_SIZE):
            batch, ahead = ahead, pool.map(read, range(count)[start : start + _BATCH_SIZE])
            yield list(batch)
