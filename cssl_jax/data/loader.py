"""Batches of canvases, read ahead by Grain's threads.

A training batch is a function of (seed, task, step), so resuming needs no state of the loader.
Each host reads only its shard of a batch.
"""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Generator, Iterator

import grain
import numpy as np

from cssl_jax.data.batch import Batch
from cssl_jax.data.dataset import Dataset, DataSettings
from cssl_jax.data.images.cache import CanvasCache
from cssl_jax.data.shuffling import Purpose, generator
from cssl_jax.ops import parallel
from cssl_jax.system import console

_FEATURES_AHEAD = 8  # Steps. Those that are not yet known then fill whole batches.


def steps_per_epoch(images: int, batch_size: int, single_pass: bool = False) -> int:
    """An epoch's last partial batch is dropped. A task smaller than a batch repeats its images."""
    return max(1, math.ceil(images / batch_size) if single_pass else images // batch_size)


class Loader(contextlib.AbstractContextManager):
    def __init__(
        self, dataset: Dataset, settings: DataSettings, most_used: np.ndarray | None = None
    ) -> None:
        self.dataset = dataset
        self._workers = settings.workers
        self._cache = CanvasCache(dataset, settings, most_used)

    def __exit__(self, *error: object) -> None:
        self._cache.close()

    def shuffled(
        self, images: np.ndarray, batch_size: int, seeds: tuple[int, ...], steps: range
    ) -> Generator[Batch]:
        """The batches of the given steps, with the images in a new order in each epoch."""
        per_epoch = steps_per_epoch(len(images), batch_size)

        @functools.lru_cache(maxsize=2)
        def epoch_order(epoch: int) -> np.ndarray:
            order = generator(Purpose.BATCHES, *seeds, epoch).permutation(images)
            return np.resize(order, (per_epoch, batch_size))

        return self._stream(steps, lambda step: epoch_order(step // per_epoch)[step % per_epoch])

    def in_order(self, images: np.ndarray, batch_size: int) -> Iterator[Batch]:
        """Each image in turn. The last batch is filled up with repeats."""
        starts = range(0, len(images), batch_size)
        batches = self._stream(starts, lambda i: np.resize(images[i : i + batch_size], batch_size))
        return console.track(batches, "Reading", len(starts))

    def single_pass(
        self,
        images: np.ndarray,
        batch_size: int,
        steps: range,
        features: Callable[[np.ndarray], np.ndarray],
    ) -> Generator[Batch]:
        """These steps of a pass that counts each image once, with the `features` of each."""
        places = np.arange(steps.stop * batch_size).reshape(-1, batch_size)
        chosen = images[np.minimum(places, len(images) - 1)]
        with contextlib.closing(self._stream(steps, lambda step: chosen[step])) as batches:
            for step, batch in zip(steps, batches, strict=True):
                if not (ahead := (step - steps.start) % _FEATURES_AHEAD):
                    coming = chosen[step : step + _FEATURES_AHEAD]
                    known = features(coming.ravel()).reshape(*coming.shape, -1)
                own = parallel.host_shard(np.arange(batch_size))
                names = (self.dataset.identify(i).encode() for i in chosen[step, own].tolist())
                yield batch.replace(
                    features=known[ahead, own],
                    contents=np.array([*map(zlib.crc32, names)], np.uint32),
                    counted=places[step, own] < len(images),
                )

    def batch(self, indices: np.ndarray) -> Batch:
        canvases, aspects = zip(*map(self._cache.read, indices.tolist()), strict=True)
        labels = self.dataset.labels[indices]
        return Batch(np.stack(canvases), np.array(aspects, np.float32), labels)

    def _stream(self, steps: range, choose: Callable[[int], np.ndarray]) -> Generator[Batch]:
        if not steps:
            return
        # Threads suffice: Pillow and the cache do their work without the interpreter's lock.
        options = grain.ReadOptions(self._workers, prefetch_buffer_size=self._workers)
        source = grain.MapDataset.range(steps.start, steps.stop, steps.step)
        batches = source.map(lambda step: self.batch(parallel.host_shard(choose(step))))
        with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
            yield from iterator
