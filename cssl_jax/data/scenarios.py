"""Cuts a data set into a sequence of tasks."""

import collections
import dataclasses
import logging
from typing import Literal

import numpy as np

from cssl_jax.data.class_lists import PAPER_ORDER
from cssl_jax.data.dataset import Dataset
from cssl_jax.data.shuffling import Purpose, generator, share_of_each_class
from cssl_jax.errors import UserError, nearest, some
from cssl_jax.settings import Count, Fraction, Natural

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Task:
    """Indices into a data set."""

    name: str
    train: np.ndarray  # What the encoder is trained on.
    labelled: np.ndarray  # What probes learn from: `train` before any fraction is taken.
    test: np.ndarray
    held_out: bool = False


@dataclasses.dataclass(frozen=True)
class Scenario:
    kind: Literal["class", "data", "domain"] = "class"
    num_tasks: Count = 5  # Held-out ones included. Domains set their own number.
    class_order: Literal["natural", "paper", "seeded"] = "natural"
    classes: tuple[str, ...] = ()  # The user's own choice and order, in place of `class_order`.
    domains: tuple[str, ...] = ()
    skipped: Natural = 0  # So many of the first tasks are left out altogether.
    held_out: Natural = 0  # So many of the last tasks are scored but not trained.
    fraction: Fraction = 1.0

    def __post_init__(self) -> None:
        for key, names in ("classes", self.classes), ("domains", self.domains):
            if twice := [name for name, n in collections.Counter(names).items() if n > 1]:
                raise UserError(f"scenario.{key} names {some(twice)} twice. Name each once.")

    def tasks(self, dataset: Dataset, seed: int, validation: float = 0) -> list[Task]:
        """With `validation`, that share of each class's training images replaces the test set."""
        train, test = _split(dataset, validation)
        classes = self._class_order(dataset, seed)
        train, test = (each[np.isin(dataset.labels[each], classes)] for each in (train, test))
        if self.kind == "class":
            parts = self._by_class(dataset, classes, train, test)
        elif self.kind == "data":
            parts = self._at_random(seed, train, test)
        else:
            parts = _by_domain(dataset, train, test)
        if self.skipped + self.held_out >= len(parts):
            raise UserError(
                f"scenario.held_out is {self.held_out} and scenario.skipped {self.skipped}, which "
                f"leaves none of the {len(parts)} tasks to train on. Lower them."
            )

        tasks = []
        for i, (name, labelled, scored) in enumerate(parts):
            if not len(labelled):
                raise UserError(
                    f"Task {i} ({name}) has no training images in {dataset.origin}.\n"
                    "Add images, remove the empty folders, or lower scenario.num_tasks."
                )
            rng = generator(Purpose.FRACTION, seed, i)
            used = labelled[share_of_each_class(dataset.labels[labelled], self.fraction, rng)]
            tasks.append(Task(name, used, labelled, scored, i >= len(parts) - self.held_out))
        if empty := [dataset.classes[c] for c in np.setdiff1d(classes, dataset.labels[train])]:
            log.warning("These classes have no training images: %s.", some(empty))
        return tasks[self.skipped :]

    def _class_order(self, dataset: Dataset, seed: int) -> np.ndarray:
        labels = {name: label for label, name in enumerate(dataset.classes) if name}
        for name in self.classes:
            if name not in labels:
                raise UserError(
                    f"scenario.classes names {name!r}, which is no class of {dataset.origin}. "
                    f"Did you mean {nearest(name, labels)!r}?"
                )
        if self.classes:
            return np.array([labels[name] for name in self.classes])
        natural = np.array([label for label, name in enumerate(dataset.classes) if name])
        if self.kind != "class" or self.class_order == "natural":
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
    ) -> list[tuple[str, np.ndarray, np.ndarray]]:
        """Where the classes do not divide evenly, the first tasks get one more."""
        self._require_enough(len(classes), "classes")
        return [
            (
                some([dataset.classes[label] for label in group], 4),
                train[np.isin(dataset.labels[train], group)],
                test[np.isin(dataset.labels[test], group)],
            )
            for group in np.array_split(classes, self.num_tasks)
        ]

    def _at_random(
        self, seed: int, train: np.ndarray, test: np.ndarray
    ) -> list[tuple[str, np.ndarray, np.ndarray]]:
        self._require_enough(len(train), "training images")
        shares = np.array_split(
            generator(Purpose.PARTITION, seed).permutation(train), self.num_tasks
        )
        return [(f"part {i}", np.sort(share), test) for i, share in enumerate(shares)]

    def _require_enough(self, count: int, what: str) -> None:
        if self.num_tasks > count:
            raise UserError(
                f"scenario.num_tasks is {self.num_tasks}, but the data have only {count} {what}. "
                f"Set it to {count} or fewer."
            )


def _split(dataset: Dataset, validation: float) -> tuple[np.ndarray, np.ndarray]:
    train = np.flatnonzero(~dataset.is_test)
    if not validation:
        return train, np.flatnonzero(dataset.is_test)
    # No seed: runs that are compared hold the same images out.
    rng = generator(Purpose.VALIDATION)
    held = share_of_each_class(dataset.labels[train], validation, rng, spare_one=True)
    return train[~held], train[held]


def _by_domain(
    dataset: Dataset, train: np.ndarray, test: np.ndarray
) -> list[tuple[str, np.ndarray, np.ndarray]]:
    if dataset.domains is None:
        raise UserError(
            f"scenario.kind is domain, but there are no domains in {dataset.origin}.\n"
            "They need lists named <domain>_train.txt and <domain>_test.txt, as in DomainNet."
        )
    return [
        (name, train[dataset.domains[train] == i], test[dataset.domains[test] == i])
        for i, name in enumerate(dataset.domain_names)
    ]
