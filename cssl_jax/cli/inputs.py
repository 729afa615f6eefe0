"""The images that a command is given: any folders, shards, manifests, images or stored features."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from cssl_jax.data import cache, readers
from cssl_jax.data.dataset import Dataset
from cssl_jax.data.manifest import Manifest
from cssl_jax.data.shuffling import sample
from cssl_jax.features.encoder import Encoder, batch_size
from cssl_jax.features.index import Converted, FeatureFile
from cssl_jax.features.store import FeatureStore
from cssl_jax.runs.run import Run
from cssl_jax.system import paths, process


@dataclasses.dataclass(frozen=True)
class Images:
    """Those that can be read. Their features are computed or converted a block at a time."""

    encoder: Encoder
    parts: list[Converted | Dataset]
    names: list[str]
    digests: np.ndarray
    notes: list[str]

    def blocks(self, places: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """The features of all, or of those at the sorted `places`."""
        places = np.arange(len(self.names)) if places is None else places
        for part in self.parts:
            size = len(part.labels) if isinstance(part, Dataset) else part.file.shape[0]
            own, places = places[places < size], places[places >= size] - size
            if len(own) and isinstance(part, Converted):
                yield from part.blocks(own)
            elif len(own) and isinstance(part, Dataset):
                yield from blocks_of(part.subset(own), self.encoder)

    def sample(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The places and features of at most `count`, chosen by content and not by name."""
        order = sample(np.arange(len(self.names)), len(self.names))  # Old files have no digests.
        places = np.sort(order[np.argsort(self.digests[order], kind="stable")[:count]])
        return places, np.concatenate([*self.blocks(places)])


@dataclasses.dataclass(frozen=True)
class Listing:
    """What the paths name. That is quick to find, as no image is opened."""

    encoder: Encoder  # With the pixel range of the stored features, if it had none.
    parts: list[Converted | list[Manifest]]

    @classmethod
    def of(cls, run: Run, encoder: Encoder, given: Sequence[str | Path]) -> Self:
        parts: list[Converted | list[Manifest]] = []
        for are_stored, own in itertools.groupby(
            dict.fromkeys(map(paths.locate, given)), is_stored
        ):
            if not are_stored:
                parts.append(readers.find_all([*own], encoder.data))
                continue
            for path in own:
                converted, encoder = run.converted(FeatureFile.open(path), encoder)
                parts.append(converted)
        return cls(encoder, parts)

    def names(self) -> Iterator[str]:
        for part in self.parts:
            if isinstance(part, Converted):
                yield from part.file.names()
            else:
                yield from (str(each.root / row.path) for each in part for row in each.rows)

    def read(self, encoder: Encoder, skip_unreadable: bool, most: int | None = None) -> Images:
        """`most` spares the work of checking images that come after so many."""
        parts, names, digests, notes = list[Converted | Dataset](), list[str](), [], list[str]()
        for part in self.parts:
            if isinstance(part, Converted):
                parts.append(part)
                names += part.file.names()
                digests.append(part.file.digests())
                continue
            dataset = readers.images([m.first(most) for m in part], encoder.data, skip_unreadable)
            if dataset.pixel_range != encoder.data.pixel_range:
                encoder = encoder.with_data(pixel_range=dataset.pixel_range)
            parts.append(dataset)
            names += map(str, dataset.images)
            digests.append(dataset.digests)
            notes += dataset.notes
        return Images(encoder, parts, names[:most], np.concatenate(digests)[:most], notes)


def is_stored(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and not path.is_dir()


def blocks_of(dataset: Dataset, encoder: Encoder) -> Iterator[np.ndarray]:
    with FeatureStore(dataset, encoder.data, batch_size(len(dataset.labels))) as store:
        yield from store.blocks(encoder, np.arange(len(dataset.labels)))


def open_run(path: str) -> Run:
    """Also sets the process up to work beside the run's training, and to compile only once."""
    process.share_accelerator()
    run = Run.open(paths.locate(path))
    if run.plan.data.cache_gb:
        process.keep_compiled_code(cache.directory(run.plan.data))
    return run


def range_note(run: Run, encoder: Encoder) -> list[str]:
    """If the encoder has a file's range of pixels, which was estimated from its images alone."""
    if encoder.data.pixel_range in ((), run.plan.data.pixel_range):
        return []
    black, white = encoder.data.pixel_range
    return [
        f"Images of more than 8 bits are read like the stored ones, so {black:g} is black and "
        f"{white:g} white. Values outside that range are clipped. To widen it, embed all the "
        "images again."
    ]
