"""Features of any images, from one of a run's stored encoders."""

import concurrent.futures
import dataclasses
import io
import json
import logging
import os
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jax import Array
from PIL import Image
from tqdm import tqdm

from cssl_jax import paths, storage
from cssl_jax.data import loose_images
from cssl_jax.data.loose_images import ImageLike
from cssl_jax.data.preprocessing import Preprocessing
from cssl_jax.errors import UserError
from cssl_jax.models.model import Model
from cssl_jax.stored import StoredEncoder, check_out

log = logging.getLogger(__name__)

_BATCH_SIZE = 32


class Encoder:
    """A frozen encoder with its preprocessing. `load_encoder` makes one."""

    def __init__(self, stored: StoredEncoder, adapters: bool = False) -> None:
        self._model = jax.device_put(stored.model(adapters))
        self._preprocessing = Preprocessing.of(stored.plan.data)
        self._workers, self._about = stored.plan.data.workers, stored.about

    def __repr__(self) -> str:
        return f"<cssl_jax encoder with {self._model.feature_dim} features. {self._about}>"

    def __call__(self, images: Iterable[ImageLike]) -> np.ndarray:
        """float32 [image, feature], from paths, PIL images or uint8 arrays of any sizes.

        An array is [height, width] or [height, width, channel]. An image that cannot be read
        raises a `ValueError`, so there is always a row for each.
        """
        # The rows of one colour image would pass for a stack of narrow grey ones.
        is_one_array = isinstance(images, np.ndarray) and images.shape[2:] in ((1,), (3,), (4,))
        if is_one_array or isinstance(images, str | os.PathLike | Image.Image):
            raise UserError("An encoder takes a sequence of images. For one, write [image].")
        return self._features(list(images), None)

    def _features(self, images: Sequence[ImageLike], faults: dict[int, str] | None) -> np.ndarray:
        """Given `faults`, an image that cannot be read gets an entry there in place of a row."""
        in_memory = threading.Lock()  # A PIL image may be listed twice, and decodes on first use.

        def read(i: int) -> np.ndarray | None:
            try:
                if isinstance(images[i], Image.Image):
                    with in_memory:
                        image = loose_images.shown(images[i], f"images[{i}]")
                else:
                    image = loose_images.shown(images[i], f"images[{i}]")
            except UserError as error:
                if faults is None:
                    raise
                faults[i] = str(error)
                return None
            return self._preprocessing.centre(image)

        features, count = np.empty((len(images), self._model.feature_dim), np.float32), 0
        with tqdm(None, "Embedding", len(images), leave=False, disable=None, delay=2) as bar:
            for batch in _batches(read, len(images), self._workers):
                if crops := [crop for crop in batch if crop is not None]:
                    features[count : count + len(crops)] = self._encode(crops)
                count += len(crops)
                bar.update(len(batch))
        return features[:count]

    def _encode(self, crops: list[np.ndarray]) -> np.ndarray:
        size = 1 << (len(crops) - 1).bit_length()  # Each size is compiled, so there are few.
        views = self._preprocessing.normalise(np.stack(crops + crops[:1] * (size - len(crops))))
        features = np.asarray(_forward(self._model, views))[: len(crops)]
        if not np.isfinite(features).all():
            raise UserError(
                "The encoder's features are not finite: training diverged. Use an earlier task's "
                "encoder, or start a new run with a lower optimizer.learning_rate."
            )
        return features


def load_encoder(run: str | os.PathLike, task: int | None = None) -> Encoder:
    """The encoder of the run in the directory `run`, as it was after `task`.

    By default it is the latest that is stored, with a warning if the run has not finished.
    """
    stored = StoredEncoder.choose(run, task)
    log.log(logging.WARNING if stored.is_provisional else logging.INFO, "%s", stored.about)
    return Encoder(stored)


def embed(run: Path, images: Path, out: Path, task: int | None, adapters: bool) -> str:
    """Writes the `features` and `paths` of the images to `out`, and returns what to tell."""
    stored, notes, faults = StoredEncoder.choose(run, task), list[str](), dict[int, str]()
    files = loose_images.find(paths.locate(images), notes)
    encoder = Encoder(stored, adapters)
    out = check_out(out, ".npz")
    features = encoder._features(files, faults)
    if not len(features):
        raise UserError(faults[0] if len(files) == 1 else f"No image can be read. {faults[0]}")
    kept = np.array([str(file) for i, file in enumerate(files) if i not in faults])
    preprocessing = dataclasses.asdict(encoder._preprocessing)
    record = {"task": stored.task, "adapters": adapters, "preprocessing": preprocessing}
    storage.write_bytes(out, _npz(features, kept, record))

    if faults:
        notes.append(f"Left out, as they cannot be read: {len(faults):,} of {len(files):,} files.")
        notes += [f"  {faults[i]}" for i in sorted(faults)]
    if stored.has_adapters:
        notes.append(
            "The task's adapters are attached."
            if adapters
            else "The task's adapters are not attached. To attach them, pass --adapters."
        )
    shape = f"{len(features):,} × {features.shape[1]:,}"
    return "\n".join([*notes, stored.about, f"Wrote features ({shape}) and paths to {out}"])


@jax.jit
def _forward(model: Model, views: Array) -> Array:
    with jax.default_matmul_precision("highest"):  # An accelerator's default keeps 3 digits.
        return model.apply("encoder", views[None], train=False)[0][0]


def _batches(
    read: Callable[[int], np.ndarray | None], count: int, workers: int
) -> Iterator[list[np.ndarray | None]]:
    """In order. The threads read the next batch, and no further, while one is being used."""
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        ahead = pool.map(read, range(count)[:_BATCH_SIZE])
        for start in range(_BATCH_SIZE, count + _BATCH_SIZE, _BATCH_SIZE):
            batch, ahead = ahead, pool.map(read, range(count)[start : start + _BATCH_SIZE])
            yield list(batch)


def _npz(features: np.ndarray, names: np.ndarray, record: dict) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, features=features, paths=names)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = json.dumps({"format_version": storage.FORMAT_VERSION, **record}).encode()
    return buffer.getvalue()
