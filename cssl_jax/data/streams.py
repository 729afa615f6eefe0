"""Tasks that arrive over time, a folder each. The earlier ones' folders may be gone."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cssl_jax.data import folders
from cssl_jax.data.dataset import UNLABELLED, Dataset, DataSettings, digest
from cssl_jax.data.files import composed, natural
from cssl_jax.data.walking import Folder
from cssl_jax.errors import UserError, some


@dataclasses.dataclass(frozen=True)
class Past:
    """What a run has fixed: the tasks that it has begun, and the indices of its classes."""

    tasks: Sequence[str] = ()
    classes: Sequence[str] = ()


def read(root: Path, settings: DataSettings) -> Dataset:
    """Each folder as a domain. It is read on its own, so its split depends on no other."""
    top = Folder(root)
    if folders.has_split(root) or top.images():
        held = f"images of no task ({some(top.images(), 3)})" if top.images() else "train/"
        raise UserError(
            f"{root} holds {held}, but a stream has only a folder for each task.\n"
            "Move them into a task's folder, or use --config=configs/folder.py."
        )
    filled = [folder for folder in top.folders() if folder.has_images()]
    parts = [folders.read(folder.path, settings) for folder in filled]
    names = [composed(folder.name) for folder in filled]
    told = collections.defaultdict(list)
    for name, part in zip(names, parts, strict=True):
        for note in part.notes:
            told[note].append(name)
    for folder in top.folders():
        if folder not in filled:
            told["No image that can be read is there yet, so it is no task."].append(folder.name)
    notes = tuple(f"{some(tasks, 3)}: {note}" for note, tasks in told.items())
    return dataclasses.replace(_joined(parts, f"the task folders of {root}", names), notes=notes)


def continued(dataset: Dataset, past: Past) -> Dataset:
    """With the past's tasks first, empty where they are gone, and new classes after the past's."""
    assert dataset.domains is not None
    new = [name for name in dataset.domain_names if name not in past.tasks]
    if past.tasks and (early := [n for n in new if natural(n) < natural(past.tasks[-1])]):
        raise UserError(
            f"The new task {early[0]} sorts before {past.tasks[-1]}, which the run has reached.\n"
            "Tasks are trained in the order of their names. Rename it so that it sorts last."
        )
    names = [*past.tasks, *new]
    if not names:
        raise UserError(f"There are no images in {dataset.origin}. Add a folder for each task.")
    domains = np.array([names.index(name) for name in dataset.domain_names], np.int32)
    domains = domains[dataset.domains]
    in_order = dataset.labels[np.lexsort((dataset.labels, domains))].tolist()
    met = (dataset.classes[label] for label in dict.fromkeys(in_order) if label != UNLABELLED)
    classes = tuple(dict.fromkeys([*past.classes, *met]))
    return dataclasses.replace(
        dataset,
        classes=classes,
        labels=_relabelled(dataset, classes),
        domain_names=tuple(names),
        domains=domains,
    )


def _joined(parts: Sequence[Dataset], origin: str, names: Sequence[str]) -> Dataset:
    classes = tuple(dict.fromkeys(name for part in parts for name in part.classes))
    counts = [len(part.labels) for part in parts]
    starts = [0, *itertools.accumulate(counts)]

    def find(index: int) -> tuple[Dataset, int]:
        task = bisect.bisect_right(starts, index) - 1
        return parts[task], index - starts[task]

    return Dataset(
        classes=classes,
        labels=np.concatenate([np.zeros(0, np.int32), *(_relabelled(p, classes) for p in parts)]),
        is_test=np.concatenate([np.zeros(0, bool), *(part.is_test for part in parts)]),
        read=lambda i, size: (found := find(i))[0].read(found[1], size),
        identify=lambda i: (found := find(i))[0].identify(found[1]),
        name=lambda i: (found := find(i))[0].name(found[1]),
        origin=origin,
        cache_key=digest(part.cache_key for part in parts),
        domain_names=tuple(names),
        domains=np.repeat(np.arange(len(parts), dtype=np.int32), counts),
        faults=tuple(fault for part in parts for fault in part.faults),
    )


def _relabelled(dataset: Dataset, classes: Sequence[str]) -> np.ndarray:
    index = {name: label for label, name in enumerate(classes)}
    # UNLABELLED is -1, and so picks the last entry.
    table = [*(index.get(name, UNLABELLED) for name in dataset.classes), UNLABELLED]
    return np.array(table, np.int32)[dataset.labels]
