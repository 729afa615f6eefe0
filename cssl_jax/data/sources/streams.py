"""Tasks that arrive over time, a folder each. The earlier ones' folders may be gone."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from cssl_jax.data.dataset import UNLABELLED, Dataset, DataSettings, digest
from cssl_jax.data.sources import folders
from cssl_jax.data.sources.listing import natural
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import UserError, some

_NO_TASK = "No image that can be read is there, so it adds no task."


@dataclasses.dataclass(frozen=True)
class Past:
    """What a run has fixed: the tasks that it has begun, and the indices of its classes."""

    tasks: Sequence[str] = ()
    classes: Sequence[str] = ()


def read(top: Folder, settings: DataSettings) -> Dataset:
    """Each folder as a domain. It is read on its own, so its split depends on no other."""
    train = folders.train_folder(top, settings)
    if train or top.images():
        held = train.prefix if train else f"images of no task ({some(top.images(), 3)})"
        raise UserError(
            f"{top.path} holds {held}, but a stream has only a folder for each task.\n"
            "Move them into a task's folder, or use --config=adapt or configs/folder.py."
        )
    parts, told = {}, collections.defaultdict(list)
    for name, folder in folders.by_name(top.folders()).items():
        if folder.has_images:
            parts[name] = folders.read(folder.as_root(), settings, is_task=True)
        has_images = name in parts and len(parts[name].labels)
        for note in parts[name].notes if has_images else [_NO_TASK]:
            told[note].append(name)
    return dataclasses.replace(
        _joined(list(parts.values()), f"the task folders of {top.path}", list(parts)),
        notes=tuple(f"{some(tasks, 3)}: {note}" for note, tasks in told.items()),
        ignored=tuple(top.others()),
    )


def continued(dataset: Dataset, past: Past) -> Dataset:
    """With the past's tasks first, empty where they are gone, and new classes after the past's."""
    assert dataset.domains is not None
    filled, own = np.unique(dataset.domains, return_inverse=True)
    present = [dataset.domain_names[i] for i in filled]
    new = [name for name in present if name not in past.tasks]
    if past.tasks and (early := [n for n in new if natural(n) < natural(past.tasks[-1])]):
        raise UserError(
            f"The new task {early[0]} sorts before {past.tasks[-1]}, which the run has reached.\n"
            "Tasks are trained in the order of their names. Rename it so that it sorts last."
        )
    names = [*past.tasks, *new]
    if not names:
        fault = f"\n{dataset.faults[0]}" if dataset.faults else ""
        raise UserError(
            f"There are no usable images in {dataset.origin}. Add a folder for each task.{fault}"
        )
    domains = np.array([names.index(name) for name in present], np.int32)[own]
    in_order = dataset.labels[np.lexsort((dataset.labels, domains))].tolist()
    met = (dataset.classes[label] for label in dict.fromkeys(in_order) if label != UNLABELLED)
    relabelled = dataset.relabelled(list(dict.fromkeys([*past.classes, *met])))
    return dataclasses.replace(relabelled, domain_names=tuple(names), domains=domains)


def _joined(parts: Sequence[Dataset], origin: str, names: Sequence[str]) -> Dataset:
    classes = tuple(dict.fromkeys(name for part in parts for name in part.classes))
    labels = [part.relabelled(classes).labels for part in parts]
    counts = [len(part.labels) for part in parts]
    starts = [0, *itertools.accumulate(counts)]

    def find(index: int) -> tuple[Dataset, int]:
        task = bisect.bisect_right(starts, index) - 1
        return parts[task], index - starts[task]

    return Dataset(
        classes=classes,
        labels=np.concatenate([np.zeros(0, np.int32), *labels]),
        is_test=np.concatenate([np.zeros(0, bool), *(part.is_test for part in parts)]),
        read=lambda i, size: (found := find(i))[0].read(found[1], size),
        identify=lambda i: (found := find(i))[0].identify(found[1]),
        name=lambda i: (found := find(i))[0].name(found[1]),
        origin=origin,
        cache_key=digest(part.cache_key for part in parts),
        domain_names=tuple(names),
        domains=np.repeat(np.arange(len(parts), dtype=np.int32), counts),
        faults=tuple(fault for part in parts for fault in part.faults),
        are_files=True,
    )
