"""Scores one encoder on every task, by each of the chosen methods."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np

from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Task
from cssl_jax.data.shuffling import Purpose, generator, share_of_each_class
from cssl_jax.data.views import Views
from cssl_jax.errors import UserError
from cssl_jax.evaluation import features, knn, linear
from cssl_jax.evaluation.paper_probe import PaperProbe
from cssl_jax.evaluation.ranking import accuracy
from cssl_jax.models.model import Model
from cssl_jax.settings import Count, Fraction, Positive, Range

Share = Annotated[float, Range(lambda v: 0 < v < 1, "above 0 and below 1")]
SizeOrZero = Annotated[int, Range(lambda v: v == 0 or 4 <= v <= 1024, "0, or between 4 and 1024")]


@dataclasses.dataclass(frozen=True)
class Transfer:
    """Another data set to score on, in place of the run's tasks."""

    name: str = ""
    path: str = ""
    domain: str = ""
    image_size: SizeOrZero = 0  # 0 for the run's own.

    def __bool__(self) -> bool:
        return bool(self.name or self.path)

    def __post_init__(self) -> None:
        if not self and (self.domain or self.image_size):
            raise UserError("Name the data to transfer to: set evaluation.transfer.name or .path.")


@dataclasses.dataclass(frozen=True)
class EvaluationSettings:
    methods: tuple[Literal["linear", "knn"], ...] = ("linear", "knn")
    encoders: Literal["all", "last"] = "all"
    split: Literal["test", "validation"] = "test"
    validation_fraction: Share = 0.2
    scope: Literal["shared", "per_task"] = "shared"
    label_fraction: Fraction = 1.0
    protocol: Literal["fast", "paper"] = "fast"
    paper: PaperProbe = dataclasses.field(default_factory=PaperProbe)
    knn_neighbors: Count = 20
    knn_temperature: Positive = 0.07
    transfer: Transfer = dataclasses.field(default_factory=Transfer)
    batch_size: Count = 256

    @property
    def validation(self) -> float:
        return self.validation_fraction if self.split == "validation" else 0

    @property
    def starts_with_all_images(self) -> bool:
        """Whether scoring the untrained encoder reads every image of the run."""
        whole = self.label_fraction == 1 and self.scope == "shared" and not self.transfer
        return bool(self.methods) and self.encoders == "all" and whole


class Scores(NamedTuple):
    """Accuracies in percent, one for each task."""

    top1: list[float | None]
    top5: list[float | None]


@dataclasses.dataclass(frozen=True)
class Evaluator:
    settings: EvaluationSettings
    views: Views
    loader: Loader
    tasks: Sequence[Task]
    seed: int

    def score(self, encoder: Model, methods: Sequence[str]) -> dict[str, Scores]:
        labels = self.loader.dataset.labels
        scores = {method: Scores([], []) for method in methods}
        for tasks in [self.tasks] if self.settings.scope == "shared" else [[t] for t in self.tasks]:
            train = self._labelled(np.unique(np.concatenate([task.labelled for task in tasks])))
            test = np.unique(np.concatenate([task.test for task in tasks]))
            for method, guesses in self._classify(encoder, methods, train, test):
                for task in tasks:
                    own = guesses[np.searchsorted(test, task.test)]
                    scores[method].top1.append(accuracy(own, labels[task.test], top=1))
                    scores[method].top5.append(accuracy(own, labels[task.test], top=5))
        return scores

    def _labelled(self, images: np.ndarray) -> np.ndarray:
        rng, labels = generator(Purpose.LABELS, self.seed), self.loader.dataset.labels[images]
        return images[share_of_each_class(labels, self.settings.label_fraction, rng)]

    def _classify(
        self, encoder: Model, methods: Sequence[str], train: np.ndarray, test: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray]]:
        settings, views, loader = self.settings, self.views, self.loader
        if not len(test):
            yield from ((method, np.empty((0, 5))) for method in methods)
            return
        labels = loader.dataset.labels[train]
        stored, unseen = (
            features.extract(encoder, views, loader, images, settings.batch_size)
            for images in (train, test)
        )
        for method in methods:
            if method == "knn":
                k, temperature = settings.knn_neighbors, settings.knn_temperature
                yield method, knn.classify(stored, labels, unseen, k, temperature)
            elif settings.protocol == "paper":
                yield (
                    method,
                    settings.paper.classify(encoder, views, loader, train, unseen, self.seed),
                )
            else:
                yield method, linear.classify(stored, labels, unseen)
