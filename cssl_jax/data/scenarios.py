"""Cuts a data set into a sequence of tasks."""

import collections
import dataclasses
import logging
from pathlib import PurePath
from typing import Literal, NamedTuple

import numpy as np

from cssl_jax.data.dataset import UNLABELLED, Dataset, firsts
from cssl_jax.data.shuffling import Purpose, fraction_of_each_class, generator, held_out
from cssl_jax.errors import UserError, listed, nearest, printable, some
from cssl_jax.fields import Fraction, Natural

log = logging.getLogger(__name__)

# The order in which CaSSLe and AugNeg take 100 classes under their default seed.
_PAPER_ORDER = """
    11 22 39 23 42 30 78 81 64 20 29 79 15 69 86 63 55 53 73 68
    89 67 58 97 96 92 37 14 75 51 54  7  3  6 50 40 45  4 83 98
    27 12  8 99 60 87 28  5 84 34 82 16 72 49 59 31 71 35 66 76
    61 17 36 62 13  2 38 94 80 19 25 18  0  1 46 74 85 91 52 77
    21 33 32 88 93 70 44 47 26 57 90 95 48 65 43 10  9 56 24 41
"""
PAPER_ORDER = tuple(map(int, _PAPER_ORDER.split()))
_USUAL_TASKS = 5
_KINDS = {"class": "some of the classes", "data": "a random part", "domain": "one of the domains"}
Part = tuple[str, np.ndarray, np.ndarray]  # A task's name, training images and test images.


@dataclasses.dataclass(frozen=True)
class Task:
    """Indices into a data set."""

    name: str
    train: np.ndarray  # What the encoder is trained on.
    labelled: np.ndarray  # What probes learn from, also where `train` is only a fraction.
    test: np.ndarray
    held_out: bool = False
    folds: np.ndarray | None = None  # Of each labelled image, where the test images are among them.

    def splits(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """What a probe learns from, and what it then scores."""
        if self.folds is None:
            return [(self.labelled, self.test)]
        folds = np.unique(self.folds[np.isin(self.labelled, self.test)])
        parts = (self.labelled[self.folds == fold] for fold in folds)
        return [(np.setdiff1d(self.labelled, p), np.intersect1d(self.test, p)) for p in parts]

    @property
    def images(self) -> np.ndarray:
        return np.concatenate([np.union1d(self.train, self.labelled), self.test])


class Data(NamedTuple):
    dataset: Dataset
    tasks: list[Task]


@dataclasses.dataclass(frozen=True)
class Scenario:
    # How the data are cut into tasks.
    kind: Literal["class", "data", "domain", "stream", "auto"] = "class"
    num_tasks: Natural = _USUAL_TASKS  # The number of tasks. 0 chooses it from the data.
    class_order: Literal["natural", "paper", "seeded"] = "natural"  # The order of the classes.
    classes: tuple[str, ...] = ()  # Your own choice and order of classes.
    domains: tuple[str, ...] = ()  # Your own choice and order of domains.
    skipped: Natural = 0  # How many first tasks are left out.
    held_out: Natural = 0  # How many last tasks are only scored.
    fraction: Fraction = 1.0  # The fraction of each class to train on.
    grows: bool = False  # Whether added images become further tasks.

    def __post_init__(self) -> None:
        for key, names in ("classes", self.classes), ("domains", self.domains):
            if twice := [name for name, n in collections.Counter(names).items() if n > 1]:
                raise UserError(f"scenario.{key} names {some(twice)} twice. Name each once.")
        if (fixed := self._choices) and self.kind == "stream":
            raise UserError(f"A stream trains on all its folders. Leave scenario.{fixed[0]} unset.")

    @property
    def _choices(self) -> list[str]:
        return [key for key in ("classes", "domains", "skipped", "held_out") if getattr(self, key)]

    @property
    def is_growing(self) -> bool:
        return self.grows and (self.kind, self.num_tasks) == ("auto", 1) and not self._choices

    @property
    def is_open_ended(self) -> bool:
        """Whether tasks may be added to a run, and the images of its earlier ones be gone."""
        return self.kind == "stream" or self.is_growing

    def kind_for(self, dataset: Dataset) -> str:
        """`auto` is the data's own tasks, or else classes, or else random parts."""
        if self.is_open_ended:
            return "stream"
        if self.kind != "auto":
            return self.kind
        if dataset.domain_names and self.num_tasks in (0, len(dataset.domain_names)):
            return "domain"
        return "class" if self.classes or UNLABELLED not in dataset.labels else "data"

    def describe(self, dataset: Dataset) -> str:
        """What a task is, and how to choose otherwise where that was left open."""
        kind = self.kind_for(dataset)
        if self.is_growing and len(dataset.domain_names) > 1:
            return "Images that were added after a `train` form a task of their own."
        if self.kind == "stream":
            other = " If the folders are classes, use --config=adapt or folder."
            return f"The tasks arrive as a stream.{'' if dataset.classes else other}"
        if self.num_tasks == 1:
            other = " If each subfolder is a task, use --config=adapt_stream or stream."
            first, last = (PurePath(str(dataset.images[i])).parent for i in (0, -1))
            may_be_stream = first != last and dataset.layout == "folders" and not dataset.has_split
            return f"All the images are one task.{other if may_be_stream else ''}"
        choice = " --config.scenario.kind and .num_tasks choose otherwise."
        return f"Each task is {_KINDS[kind]}.{choice if self.kind == 'auto' else ''}"

    def tasks(self, dataset: Dataset, seed: int, validation: float = 0) -> list[Task]:
        """With `validation`, that fraction of the training images replaces the test set."""
        kind, classes = self.kind_for(dataset), self._class_order(dataset, seed)
        train, test = _split(dataset, validation, by_domain=kind == "stream")
        if self.classes:
            train, test = (each[np.isin(dataset.labels[each], classes)] for each in (train, test))
        if kind == "class":
            parts = self._by_class(dataset, classes, train, test)
        elif kind == "data":
            parts = self._at_random(seed, train, test)
        else:
            parts = _by_domain(dataset, train, test)
        if self.skipped + self.held_out >= len(parts):
            raise UserError(
                f"scenario.held_out is {self.held_out} and scenario.skipped {self.skipped}, which "
                f"leaves none of the {len(parts)} tasks to train on. Lower them."
            )

        tasks = []
        for i, (name, images, scored) in enumerate(parts):
            if not len(images) and (kind != "stream" or len(scored)):  # A stream's may be gone.
                raise UserError(
                    f"Task {i} ({printable(name)}) has no training images in {dataset.origin}.\n"
                    "Add images, remove the empty folders, or lower scenario.num_tasks."
                )
            rng = generator(Purpose.FRACTION, seed, i)
            used = images[fraction_of_each_class(dataset.labels[images], self.fraction, rng)]
            labelled = dataset.distinct(images[dataset.labels[images] != UNLABELLED])
            scored = dataset.distinct(scored)
            tasks.append(Task(name, used, labelled, scored, i >= len(parts) - self.held_out))
        expected = dataset.labels[test] if kind == "stream" else classes
        if empty := [dataset.classes[c] for c in np.setdiff1d(expected, dataset.labels[train])]:
            log.warning("These classes have no training images: %s.", some(empty))
        return tasks[self.skipped :]

    def _class_order(self, dataset: Dataset, seed: int) -> np.ndarray:
        labels = {name: label for label, name in enumerate(dataset.classes) if name}
        for name in self.classes:
            if name not in labels:
                raise UserError(
                    f"scenario.classes names {name!r}, which is not a class of {dataset.origin}. "
                    f"Did you mean {nearest(name, labels)!r}?"
                )
        if self.classes:
            return np.array([labels[name] for name in self.classes])
        natural = np.array([label for label, name in enumerate(dataset.classes) if name], int)
        if self.kind_for(dataset) != "class" or self.class_order == "natural":
            return natural
        if self.class_order == "seeded":
            return generator(Purpose.CLASS_ORDER, seed).permutation(natural)
        if len(natural) != len(PAPER_ORDER):
            raise UserError(
                f"The papers' class order is for 100 classes, and the data have {len(natural)}. "
                "Set scenario.class_order to natural or seeded."
            )
        return natural[list(PAPER_ORDER)]

    def _by_class(
        self, dataset: Dataset, classes: np.ndarray, train: np.ndarray, test: np.ndarray
    ) -> list[Part]:
        """Where the classes do not divide evenly, the first tasks get one more."""
        if UNLABELLED in dataset.labels[train]:
            raise UserError(
                f"scenario.kind is class, but there are images without a label in {dataset.origin}."
                "\nPass --config.scenario.kind=data, which cuts tasks at random."
            )
        parts = []
        for group in np.array_split(classes, self._count(len(classes), "classes")):
            name = listed([dataset.classes[label] for label in group], 4)
            is_own = np.isin(dataset.labels, group)
            parts.append((name, train[is_own[train]], test[is_own[test]]))
        return parts

    def _at_random(self, seed: int, train: np.ndarray, test: np.ndarray) -> list[Part]:
        shuffled = generator(Purpose.PARTITION, seed).permutation(train)
        parts = np.array_split(shuffled, self._count(len(train), "training images"))
        return [(f"part {i}", np.sort(part), test) for i, part in enumerate(parts)]

    def _count(self, count: int, what: str) -> int:
        if self.num_tasks > count:
            raise UserError(
                f"scenario.num_tasks is {self.num_tasks}, but the data have only {count} {what}. "
                f"Set it to {count} or fewer."
            )
        return self.num_tasks or max(1, min(_USUAL_TASKS, count))


def _split(dataset: Dataset, validation: float, by_domain: bool) -> tuple[np.ndarray, np.ndarray]:
    train = np.flatnonzero(~dataset.is_test)
    if not validation:
        return train, np.flatnonzero(dataset.is_test)
    held, labelled = np.zeros(len(train), bool), dataset.labels[train] != UNLABELLED
    groups = dataset.task_numbers[train] * by_domain
    for group in np.unique(groups):
        own = labelled & (groups == group)
        rng = generator(Purpose.VALIDATION)  # No seed: runs that are compared hold the same out.
        held[own] = held_out(dataset.labels[train[own]], dataset.units[train[own]], validation, rng)
    if dataset.groups_copies:  # Also across tasks, and for copies without a label.
        order = np.lexsort((~labelled, groups))
        held[order] = held[order][firsts(dataset.units[train[order]])]
    return train[~held], train[held & labelled]


def _by_domain(dataset: Dataset, train: np.ndarray, test: np.ndarray) -> list[Part]:
    if dataset.domains is None:
        raise UserError(
            f"scenario.kind is domain, but there are no domains in {dataset.origin}.\n"
            "They need a manifest's column task, or DomainNet's lists. For a folder per domain, "
            "name the folders in order, as in --config.scenario.domains=A,B,C."
        )
    return [
        (name, train[dataset.domains[train] == i], test[dataset.domains[test] == i])
        for i, name in enumerate(dataset.domain_names)
    ]
