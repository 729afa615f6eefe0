"""Features of the very pixels that `embed` sees, each computed once for given weights.

They are kept by the image's content, below any whitening map. So a fit, its scores, later tasks and
other runs share them. Like the canvases they may be deleted, and failing to keep them is no error.
"""

import contextlib
import dataclasses
import functools
import hashlib
import sqlite3
from typing import Any

import jax
import numpy as np

from cssl_jax.data import Augment, Dataset, DataSettings, Loader, Views
from cssl_jax.data.dataset import digest
from cssl_jax.data.images import cache
from cssl_jax.data.images.pixels import Reading
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.evaluation import features
from cssl_jax.models import WHITENING, Model
from cssl_jax.ops import parallel
from cssl_jax.system import formats, hosts

_VERSION = 1  # Raise it when the same weights and pixels come to give other features.
_PAGE_BYTES = 4096


class FeatureCache(contextlib.AbstractContextManager):
    def __init__(self, dataset: Dataset, data: DataSettings, batch_size: int) -> None:
        self._dataset, self._data, self._batch_size = dataset, data, batch_size
        self._whole = dataclasses.replace(data, canvas_scale=1.0, test_crop=1.0)
        self._closing = contextlib.ExitStack()
        self._stores: dict[str, sqlite3.Connection] = {}
        self._latest: tuple[Any, sqlite3.Connection] | None = None  # Hashing weights is slow.

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    def features(self, encoder: Model, images: np.ndarray) -> np.ndarray:
        """float32 [image, feature], after the encoder's whitening map, if it has one."""
        if encoder.is_whitened:
            layer = encoder.params[WHITENING]
            rows = self.features(encoder.only(*encoder.params.keys() - {WHITENING}), images)
            return features.finite(rows @ np.asarray(layer["kernel"]) + np.asarray(layer["bias"]))
        store, names = self._store(encoder), [self._dataset.identify(i) for i in images.tolist()]
        rows = np.empty((len(images), encoder.feature_dim), np.float32)
        missing: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            if len(known := _look_up(store, name)) == rows[place].nbytes:
                rows[place] = np.frombuffer(known, np.float32)
            else:
                missing.setdefault(name, []).append(place)
        firsts, pending = images[[places[0] for places in missing.values()]], iter(missing.items())
        for [batch] in self.compute(encoder, firsts):
            done = list(zip(features.finite(batch).astype(np.float32), pending, strict=False))
            for row, (_, places) in done:
                rows[places] = row
            with contextlib.suppress(sqlite3.Error), store:
                new = [(name, row.tobytes()) for row, (name, _) in done]
                store.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", new)
        return rows

    def count_missing(self, encoder: Model, images: np.ndarray) -> int:
        store = self._store(encoder)
        return sum(not _look_up(store, self._dataset.identify(i)) for i in images.tolist())

    def compute(self, encoder: Model, images: np.ndarray) -> Any:
        """Each batch's features [1, image, feature], whether they are known or not."""
        views, measure = Views(self._whole, Augment()), features.exact_features
        return features.map_images(measure, encoder, views, self._loader, images, self._batch_size)

    @functools.cached_property
    def _loader(self) -> Loader:
        """Its canvases are `embed`'s crops, of which the central view is all."""
        dataset, preprocessing = self._dataset, Preprocessing.of(self._data)
        cropped = dataclasses.replace(
            dataset,
            read=lambda i, size: dataset.read(i, preprocessing.centre),
            cache_key=dataset.cache_key and digest([dataset.cache_key, str(preprocessing.resize)]),
        )
        return self._closing.enter_context(Loader(cropped, self._whole))

    def _store(self, encoder: Model) -> sqlite3.Connection:
        if not self._latest or self._latest[0] is not encoder.params["encoder"]:
            if (key := self._key(encoder)) not in self._stores:
                self._stores[key] = self._closing.enter_context(contextlib.closing(self._open(key)))
            self._latest = (
                None if encoder.has_adapters else encoder.params["encoder"],
                self._stores[key],
            )
        return self._latest[1]

    def _key(self, encoder: Model) -> str:
        """Of all that bears on a feature's last bit, so that a resumed run ends as any other."""
        module = encoder.modules["encoder"]
        shape = {k: v for k, v in vars(module).items() if k in formats.UNSEEN_IN_WEIGHTS}
        devices = len(parallel.devices()), parallel.devices()[0].device_kind
        versions = _VERSION, jax.__version__, cache.DECODER_VERSION
        pixels = Reading.of(self._data), self._dataset.pixel_range, Preprocessing.of(self._data)
        conditions = shape, pixels, self._batch_size, devices, versions
        total = hashlib.sha256(repr(conditions).encode())
        for leaf in jax.tree.leaves(encoder):
            total.update(np.ascontiguousarray(leaf).data)
        return total.hexdigest()[:32]

    def _open(self, key: str) -> sqlite3.Connection:
        file, cap = cache.directory(self._data) / f"{key}.features", int(self._data.cache_gb * 1e9)
        if cap and not hosts.are_several():  # Hosts compute together, so must lack the same.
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
    store = sqlite3.connect(name)
    store.execute(f"PRAGMA max_page_count = {max(cap // _PAGE_BYTES, 8)}")
    store.execute("CREATE TABLE IF NOT EXISTS features (image TEXT PRIMARY KEY, row BLOB)")
    return store


def _look_up(store: sqlite3.Connection, name: str) -> bytes:
    with contextlib.suppress(sqlite3.Error):
        for [row] in store.execute("SELECT row FROM features WHERE image = ?", [name]).fetchall():
            return row
    return b""
