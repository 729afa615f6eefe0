"""Features by the encoder's fingerprint and the image's digest, so that each is computed once.

They are the backbone's joined features, below any linear map. So a fit, its scores, the guard,
later tasks and every command share them. They may be deleted at any time, and failing to keep
them is no error.
"""

import contextlib
import dataclasses
import functools
import sqlite3
import time
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from cssl_jax.data import cache
from cssl_jax.data.augment.recipe import Augment
from cssl_jax.data.batch import Views
from cssl_jax.data.dataset import Dataset, digest
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.data.loader import Loader
from cssl_jax.data.settings import DataSettings
from cssl_jax.features.encoder import Encoder, Forward, finite, map_images
from cssl_jax.ops import parallel
from cssl_jax.system import console, hosts

_VERSION = 3  # Raise it when the same weights and pixels come to give other features.
_PAGE_BYTES = 4096
_BATCHES_PER_BLOCK = 32


@dataclasses.dataclass(frozen=True)
class View:
    """Which pixels of an image the encoder sees. `Forward` describes the kinds."""

    kind: str = "crop"
    augment: Augment = dataclasses.field(default_factory=Augment)
    seed: int = 0


CROP = View()  # The pixels of `embed`.
CENTRE = View("centre")  # Cut from training's cached image. These features are not stored.


class FeatureStore(contextlib.AbstractContextManager):
    """The features of a data set's images. It reads them through `loader`, or one of its own."""

    def __init__(
        self, dataset: Dataset, data: DataSettings, batch_size: int, loader: Loader | None = None
    ) -> None:
        self.dataset, self.data, self.batch_size = dataset, data, batch_size
        self.computed = 0  # How many rows were not in the store.
        self._loader, self._closing = loader, contextlib.ExitStack()
        self._tables: dict[str, sqlite3.Connection] = {}

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    @property
    def loader(self) -> Loader:
        self._loader = self._loader or self._closing.enter_context(Loader(self.dataset, self.data))
        return self._loader

    def features(self, encoder: Encoder, images: np.ndarray, view: View = CROP) -> np.ndarray:
        """float32 [image, feature]."""
        rows, done = np.empty((len(images), encoder.feature_dim), np.float32), 0
        for block in self.blocks(encoder, images, view):
            rows[done : done + len(block)] = block
            done += len(block)
        return rows

    def blocks(
        self, encoder: Encoder, images: np.ndarray, view: View = CROP
    ) -> Iterator[np.ndarray]:
        """The features in order, a bounded number at a time."""
        size = _BATCHES_PER_BLOCK * self.batch_size
        parts = [images[start : start + size] for start in range(0, len(images), size)]
        return (encoder.transform(rows) for [rows] in self.joined(encoder, parts, [view]))

    def joined(
        self, encoder: Encoder, parts: Sequence[np.ndarray], views: Sequence[View]
    ) -> Iterator[np.ndarray]:
        """The backbone's joined features [view, image, feature] of each part's images."""
        total = len(views) * sum(map(len, parts))
        with contextlib.closing(console.ProgressBar("Computing features", total)) as bar:
            for part in parts:
                yield finite(np.stack([self._rows(encoder.backbone, part, v, bar) for v in views]))

    def missing(self, encoder: Encoder, images: np.ndarray, view: View = CROP) -> np.ndarray:
        table = self._table(encoder.backbone, view)
        return images[[not _look_up(table, self.dataset.identify(i)) for i in images.tolist()]]

    def seconds_per_image(self, encoder: Encoder, images: np.ndarray) -> float:
        """Of the last of three batches, since compiling and reading ahead slow the others.

        Their features are kept.
        """
        count, encoder = 3 * self._batch_size(len(images)), encoder.backbone
        chosen = np.resize(np.concatenate([self.missing(encoder, images), images]), count)
        times = [time.perf_counter() for _ in self._stored(encoder, chosen, CROP)]
        return (times[-1] - times[-2]) / self._batch_size(count)

    def compute(self, encoder: Encoder, images: np.ndarray, view: View) -> Iterator[np.ndarray]:
        """The joined features of each batch, whether they are stored or not."""
        forward = Forward(Views(self.data, view.augment, count=1), view.kind)
        loader = self._crops if view.kind == "crop" else self.loader
        size = self._batch_size(len(images))
        return map_images(forward, (encoder.model, view.seed), loader, images, size)

    def _batch_size(self, images: int) -> int:
        """Repeats fill a batch, so a few images get a smaller one. Each size is compiled."""
        return self.batch_size if 4 * images > 3 * self.batch_size else -(-self.batch_size // 4)

    def _stored(self, encoder: Encoder, images: np.ndarray, view: View) -> Iterator[np.ndarray]:
        """As `compute`, and keeps each batch."""
        table = None if view == CENTRE else self._table(encoder, view)
        for batch in self.compute(encoder, images, view):
            own, images = np.split(images, [len(batch)])
            if table:
                rows = zip(map(self.dataset.identify, own.tolist()), map(bytes, batch), strict=True)
                # Another batch size rounds otherwise, so a sound row stays as it is.
                new = [(name, row) for name, row in rows if len(_look_up(table, name)) != len(row)]
                with contextlib.suppress(sqlite3.Error), table:
                    table.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", new)
            yield batch

    def _rows(
        self, encoder: Encoder, images: np.ndarray, view: View, bar: console.ProgressBar
    ) -> np.ndarray:
        rows = np.empty((len(images), sum(encoder.model.joined_widths)), np.float32)
        table = None if view == CENTRE else self._table(encoder, view)
        names = [self.dataset.identify(i) for i in images.tolist()] if table else []
        is_missing = np.ones(len(images), bool)
        for place, name in enumerate(names):
            if table and len(stored := _look_up(table, name)) == rows[place].nbytes:
                rows[place], is_missing[place] = np.frombuffer(stored, np.float32), False
        missing = np.flatnonzero(is_missing)
        self.computed += len(missing)
        bar.skip(len(images) - len(missing))
        for batch in self._stored(encoder, images[missing], view) if len(missing) else ():
            places, missing = np.split(missing, [len(batch)])
            rows[places] = batch
            bar.advance(len(batch))
        return rows

    @functools.cached_property
    def _crops(self) -> Loader:
        return self._closing.enter_context(Loader.of_crops(self.dataset, self.data))

    def _table(self, encoder: Encoder, view: View) -> sqlite3.Connection:
        side = self.data.canvas_size if view.kind == "random" else 0
        pixels = view, side, Preprocessing.of(self.data), self.dataset.pixel_range
        software = _VERSION, cache.DECODER_VERSION, jax.__version__
        hardware = parallel.devices()[0].device_kind
        key = digest([encoder.fingerprint, repr(pixels), repr(software), hardware])
        if key not in self._tables:
            self._tables[key] = self._closing.enter_context(contextlib.closing(self._open(key)))
        return self._tables[key]

    def _open(self, key: str) -> sqlite3.Connection:
        file, cap = cache.directory(self.data) / f"{key}.features", int(self.data.cache_gb * 1e9)
        if cap and not hosts.are_several():  # Hosts compute together, so must lack the same rows.
            with contextlib.suppress(OSError, sqlite3.Error):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch(0o600)
                cache.evict(file, down_to=cap)
                try:
                    return _connect(str(file), cap)
                except sqlite3.OperationalError:  # It is busy, or the disk is full.
                    raise
                except sqlite3.DatabaseError:
                    file.unlink()
                    return _connect(str(file), cap)
        return _connect("", 2**40)  # A temporary file.


def _connect(name: str, cap: int) -> sqlite3.Connection:
    table = sqlite3.connect(name)
    table.execute(f"PRAGMA max_page_count = {max(cap // _PAGE_BYTES, 8)}")
    table.execute("CREATE TABLE IF NOT EXISTS features (image TEXT PRIMARY KEY, row BLOB)")
    return table


def _look_up(table: sqlite3.Connection, name: str) -> bytes:
    with contextlib.suppress(sqlite3.Error):
        for [row] in table.execute("SELECT row FROM features WHERE image = ?", [name]).fetchall():
            return row
    return b""
