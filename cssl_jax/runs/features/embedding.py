"""An encoder with the way that it reads images, and its features of them."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax import Array
from PIL import Image

from cssl_jax.data import DataSettings
from cssl_jax.data.images import pixels
from cssl_jax.data.images.pixels import Findings, Reading, Remark
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.data.sources import loose_images
from cssl_jax.data.sources.loose_images import ImageLike
from cssl_jax.errors import UserError
from cssl_jax.evaluation.features import finite
from cssl_jax.models import ADAPTERS, Model
from cssl_jax.models.weights import torch_names, weight_files
from cssl_jax.ops import parallel
from cssl_jax.runs.encoders import StoredEncoder
from cssl_jax.system import console, formats

log = logging.getLogger(__name__)

T = TypeVar("T")
_BATCH_SIZE = 32  # On each device.


class Survey:
    """What reading some files has found, by their places. One that fails gets no row."""

    def __init__(self, files: Sequence[ImageLike]) -> None:
        self.files, self.faults = files, dict[int, str]()
        self.remarks, self.extents = np.zeros(len(files), int), np.full((len(files), 3), np.nan)

    def readable(self) -> np.ndarray:
        if len(self.faults) == len(self.files):
            raise UserError(("No image can be read. " if self.files[1:] else "") + self.faults[0])
        return np.setdiff1d(np.arange(len(self.files)), [*self.faults])

    def notes(self) -> list[str]:
        notes = pixels.told(self.remarks, lambda i: str(self.files[i]))
        if self.faults:
            counts = f"{len(self.faults):,} of {len(self.files):,}"
            notes.append(f"Left out, as they cannot be read: {counts} files.")
        return notes + [f"  {self.faults[i]}" for i in sorted(self.faults)]


@dataclasses.dataclass(frozen=True)
class Embedder:
    model: Model
    data: DataSettings
    task: int | None
    is_presumed: bool = False  # As the maker of a file that could not be tested.

    @classmethod
    def of(cls, stored: StoredEncoder, adapters: bool = False) -> Self:
        return cls(stored.model(adapters), stored.run.plan.data, stored.task)

    def with_data(self, **changes: Any) -> Self:
        return dataclasses.replace(self, data=dataclasses.replace(self.data, **changes))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of all that decides the features. Users' files hold it, so it can never change."""
        module, tensors = self.model.modules["encoder"], weight_files.tensors_of(self.model)
        if self.model.has_adapters:
            tensors |= torch_names.to_torch(self.model, ADAPTERS)
        shape = [getattr(module, key, None) for key in formats.UNSEEN_IN_WEIGHTS]
        steps, reading = Preprocessing.of(self.data), Reading.of(self.data)
        numbers = [[steps.resize, steps.crop], steps.mean, steps.std, reading.bands, reading.range]
        total = hashlib.sha256(json.dumps([shape, [[*map(float, n)] for n in numbers]]).encode())
        for name in sorted(tensors):
            total.update(name.encode() + tensors[name].astype("<f4").tobytes())
        return total.hexdigest()[:32]

    def as_stored(self) -> dict[str, Any]:
        """What a file of features or an export says of its encoder."""
        preprocessing = Preprocessing.of(self.data).as_stored()
        record = {"task": self.task, "fingerprint": self.fingerprint}
        return record | {"preprocessing": preprocessing} | Reading.of(self.data).as_stored()

    def batches(
        self, images: Sequence[ImageLike], places: Sequence[int], survey: Survey | None
    ) -> Iterator[tuple[list[int], np.ndarray, list[Findings]]]:
        """The places that have rows, the rows, and the findings. Without `survey`, faults raise."""
        preprocessing, reading = Preprocessing.of(self.data), Reading.of(self.data)
        in_memory = threading.Lock()  # A PIL image may be listed twice, and decodes on first use.

        def read(i: int) -> tuple[int, np.ndarray, Findings] | None:
            found = Findings(is_survey=bool(survey) and not reading.range)
            try:
                with in_memory if isinstance(images[i], Image.Image) else contextlib.nullcontext():
                    image = loose_images.shown(images[i], f"images[{i}]", reading, found)
            except UserError as error:
                if not survey:
                    raise
                survey.faults[i] = str(error)
                return None
            if survey:
                survey.remarks[i], survey.extents[i] = found.remarks, found.extent
            return i, preprocessing.centre(image), found

        devices = parallel.own_devices()
        # Each size is compiled, so there are few, and one for all of a call's batches.
        size = len(devices) * min(
            1 << ((len(places) - 1) // len(devices)).bit_length(), _BATCH_SIZE
        )
        for batch in read_ahead(read, places, self.data.workers, "Embedding", len(devices)):
            if not (read_well := [each for each in batch if each]):
                continue
            kept, crops, found = map(list, zip(*read_well, strict=True))
            views = preprocessing.normalise(np.stack(crops + crops[:1] * (size - len(crops))))
            rows = parallel.each_part(_features, devices)(self._on_devices, views)
            yield kept, finite(rows)[: len(crops)].astype(np.float32), found

    def with_range_of(self, survey: Survey, notes: list[str]) -> Self | None:
        """The one to read the files with again, if they have more than 8 bits and no range."""
        if self.data.pixel_range or not (ends := pixels.estimate(survey.extents, whole_bits=True)):
            return None
        notes.append(
            f"The run has no data.pixel_range, so in these images of more than 8 bits "
            f"{ends[0]:g} is black and {ends[1]:g} white. Other images may get another range."
        )
        return self.with_data(pixel_range=ends)

    def in_memory(self, files: Sequence[ImageLike], notes: list[str]) -> tuple[list, np.ndarray]:
        """The files that can be read, and their features."""
        survey, rows = Survey(files), np.empty((len(files), self.model.feature_dim), np.float32)
        for kept, features, _ in self.batches(files, range(len(files)), survey):
            rows[kept] = features
        if again := self.with_range_of(survey, notes):
            return again.in_memory(files, notes)
        readable = survey.readable()
        notes += survey.notes()
        return [files[i] for i in readable], rows[readable] if survey.faults else rows

    @functools.cached_property
    def _on_devices(self) -> Model:
        return parallel.replicate(self.model)


class Encoder:
    """A frozen encoder with its preprocessing. `load_encoder` makes one."""

    def __init__(self, stored: StoredEncoder) -> None:
        self._embedder, self._about = Embedder.of(stored), stored.about

    def __repr__(self) -> str:
        size = self._embedder.model.feature_dim
        return f"<cssl_jax encoder with {size} features. {self._about}>"

    def __call__(self, images: Iterable[ImageLike]) -> np.ndarray:
        """float32 [image, feature], from paths, PIL images or uint8 arrays of any sizes.

        An array is [height, width] or [height, width, channel], and may have more bits or bands
        if the run's images had. An image that cannot be read raises a `ValueError`, so there is
        always a row for each.
        """
        # The rows of one colour image would pass for a stack of narrow grey ones.
        is_one_array = isinstance(images, np.ndarray) and images.shape[2:] in ((1,), (3,), (4,))
        if is_one_array or isinstance(images, str | os.PathLike | Image.Image):
            raise UserError("An encoder takes a sequence of images. For one, write [image].")
        listed, embedder, is_deep = list(images), self._embedder, False
        features = np.empty((len(listed), embedder.model.feature_dim), np.float32)
        for places, rows, found in embedder.batches(listed, range(len(listed)), None):
            features[places] = rows
            is_deep |= any(each.remarks & Remark.DEEP for each in found)
        if is_deep and not embedder.data.pixel_range:
            log.warning("The run has no data.pixel_range, so in 16-bit images 65535 is white.")
        return features


def _features(model: Model, views: Array) -> Array:
    with jax.default_matmul_precision("highest"):  # An accelerator's default keeps 3 digits.
        return model.features(views[None])[0]


def read_ahead(
    read: Callable[[int], T], places: Sequence[int], workers: int, title: str, devices: int = 1
) -> Iterator[list[T]]:
    """In order. The threads read the next batch, and no further, while one is being used."""
    size = _BATCH_SIZE * devices
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        ahead, starts = pool.map(read, places[:size]), range(size, len(places) + size, size)
        for start in console.track(starts, title, math.ceil(len(places) / size)):
            batch, ahead = ahead, pool.map(read, places[start : start + size])
            yield list(batch)
