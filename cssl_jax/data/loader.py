"""Batches of canvases, read ahead by Grain's threads.

A training batch is a function of (seed, task, step), so resuming needs no state of the loader.
Each host reads only its shard of a batch.
"""

import contextlib
import dataclasses
import functools
import zlib
from collections.abc import Callable, Generator
from typing import Self

import numpy as np

from cssl_jax.data.batch import Batch
from cssl_jax.data.cache import CanvasCache
from cssl_jax.data.dataset import Dataset
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.data.settings import DataSettings
from cssl_jax.data.shuffling import Purpose, generator
from cssl_jax.ops import parallel


def steps_per_epoch(images: int, batch_size: int) -> int:
    """An epoch's last partial batch is dropped. A task smaller than a batch repeats its images."""
    return max(1, images // batch_size)


class Loader(contextlib.AbstractContextManager):
    def __init__(
        self,
        dataset: Dataset,
        settings: DataSettings,
        most_used: np.ndarray | None = None,
        is_shared: bool = True,
    ) -> None:
        """Unless it `is_shared` among the hosts, this host reads all of each batch."""
        self.dataset, self.is_shared = dataset, is_shared
        self._workers = settings.workers
        self._cache = CanvasCache(dataset, settings, most_used)

    @classmethod
    def of_crops(cls, dataset: Dataset, settings: DataSettings, is_shared: bool = True) -> Self:
        """Its images are the central crops that `embed` sees."""
        unscaled = dataclasses.replace(settings, canvas_scale=1.0)
        return cls(dataset.centred(Preprocessing.of(settings)), unscaled, is_shared=is_shared)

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

        def batch(step: int) -> Batch:
            return self.batch(self.shard(epoch_order(step // per_epoch)[step % per_epoch]))

        return self._stream(steps, batch)

    def in_order(self, images: np.ndarray, batch_size: int, first: int = 0) -> Generator[Batch]:
        """Each image in turn, from the batch `first` on. Repeats fill the last batch."""

        def batch(start: int) -> Batch:
            places = self.shard(np.arange(start, start + batch_size))
            own = images[np.minimum(places, len(images) - 1)]
            hashes = [zlib.crc32(self.dataset.identify(i).encode()) for i in own.tolist()]
            contents = np.array(hashes, np.uint32)
            return self.batch(own).replace(contents=contents, counted=places < len(images))

        return self._stream(range(first * batch_size, len(images), batch_size), batch)

    def shard(self, batch: np.ndarray) -> np.ndarray:
        """This host's part of a global batch."""
        return parallel.host_shard(batch) if self.is_shared else batch

    def batch(self, indices: np.ndarray) -> Batch:
        canvases, aspects = zip(*map(self._cache.read, indices.tolist()), strict=True)
        labels = self.dataset.labels[indices]
        return Batch(np.stack(canvases), np.array(aspects, np.float32), labels)

    def _stream(self, steps: range, batch: Callable[[int], Batch]) -> Generator[Batch]:
        if not steps:
            return
        import grain  # Slow to import, and stored features need no image.

        # Threads suffice: Pillow and the cache do their work without the interpreter's lock.
        options = grain.ReadOptions(self._workers, prefetch_buffer_size=self._workers)
        batches = grain.MapDataset.range(steps.start, steps.stop, steps.step).map(batch)
        with contextlib.closing(iter(batches.to_iter_dataset(options))) as iterator:
            yield from iterator
