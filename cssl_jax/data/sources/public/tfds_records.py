"""Reads data sets that TFDS has prepared as ArrayRecords. This needs no TensorFlow."""

import functools
import json
import resource
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cssl_jax.data.batch import Canvas, Frame
from cssl_jax.data.dataset import Dataset, DataSettings, digest
from cssl_jax.data.images import cache
from cssl_jax.data.images.decode import decode
from cssl_jax.data.images.pixels import Reading
from cssl_jax.data.sources.listing import natural
from cssl_jax.data.sources.public.tfds_prepare import SUBFOLDER
from cssl_jax.errors import UserError, printable
from cssl_jax.system import paths


def find(name: str, root: Path) -> Path | None:
    """The newest version of `name` with random access, in the TFDS directory `root`."""
    pattern = f"{name.replace(':', '/')}/{'' if ':' in name else '*.*.*/'}dataset_info.json"
    files = [file for folder in (root, root / SUBFOLDER) for file in folder.glob(pattern)]
    usable = [
        f.parent for f in files if json.loads(f.read_bytes()).get("fileFormat") == "array_record"
    ]
    return max(usable, key=lambda folder: natural(folder.name), default=None)


def read(folders: Sequence[Path], settings: DataSettings, domains: Sequence[str] = ()) -> Dataset:
    """One prepared data set, or one for each of the `domains`."""
    import tensorflow_datasets as tfds  # Slow to import.
    from array_record.python.array_record_data_source import ArrayRecordDataSource

    # ImageNet has 1,088 shards, and a process may usually open 1,024 files.
    most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 4096)
    opened = functools.lru_cache(most)(ArrayRecordDataSource)
    raw = {"image": tfds.decode.SkipDecoding()}
    builders = [tfds.builder_from_directory(folder) for folder in folders]
    splits = [_Split(each, name, raw, opened) for each in builders for name in _split_names(each)]
    labels = [cache.remember(split.key, split.labels, settings) for split in splits]
    split_of = np.repeat(np.arange(len(splits)), [len(each) for each in labels])
    index_in_split = np.concatenate([np.arange(len(each)) for each in labels])
    return Dataset(
        classes=tuple(builders[0].info.features["label"].names),
        labels=np.concatenate(labels),
        is_test=split_of % 2 == 1,
        read=lambda i, size: splits[split_of[i]].read(int(index_in_split[i]), size),
        identify=lambda i: f"{splits[split_of[i]].name} {index_in_split[i]}",
        origin=f"TFDS's {builders[0].info.name} in {printable(folders[0].parent)}",
        cache_key=digest(split.key for split in splits),
        domain_names=tuple(domains),
        domains=split_of // 2 if domains else None,
    )


def _split_names(builder: Any) -> tuple[str, str]:
    info = builder.info
    # Where there are both, the test split is often the one whose labels are kept secret.
    test = next((name for name in ("validation", "test") if name in info.splits), None)
    features = info.features.keys() if hasattr(info.features, "keys") else ()
    if "train" not in info.splits or test is None or not {"image", "label"} <= set(features):
        raise UserError(
            f"{info.name} cannot be used: it needs the features image and label, a train split, "
            "and a validation or test split."
        )
    return "train", test


class _Split:
    def __init__(
        self, builder: Any, split: str, decoders: dict[str, Any], opened: Callable
    ) -> None:
        self.name = f"{builder.info.full_name} {split}"
        info_file = paths.absolute(builder.data_dir) / "dataset_info.json"
        self.key = digest([split, str(info_file), str(paths.size_and_time(info_file))])
        self._parse = functools.partial(
            builder.info.features.deserialize_example_np, decoders=decoders
        )
        self._shards, self._opened = builder.info.splits[split].file_instructions, opened
        self._starts = np.cumsum([0, *(shard.take for shard in self._shards)])
        self._lock = threading.Lock()  # One reader is not safe across threads.

    def labels(self) -> np.ndarray:
        chunks = (
            self._opened(shard).__getitems__(range(shard.take)[start : start + 1024])
            for shard in self._shards
            for start in range(0, shard.take, 1024)
        )
        labels = np.array([self._parse(each)["label"] for c in chunks for each in c], np.int32)
        if labels.min() < 0:
            raise UserError(f"TFDS's {self.name} has no labels. Choose another data set.")
        return labels

    def read(self, index: int, size: Frame) -> Canvas:
        shard = np.searchsorted(self._starts, index, "right") - 1
        with self._lock:
            record = self._opened(self._shards[shard])[index - self._starts[shard]]
            content = self._parse(record)["image"]
        return decode(
            content, size, f"{index} of TFDS's {self.name}", Reading(is_first_release=True)
        )
