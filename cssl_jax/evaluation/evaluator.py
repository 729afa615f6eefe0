"""Scores one encoder on the chosen tasks, by each of the chosen methods."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import scipy

from cssl_jax.data.batch import Batch, Views
from cssl_jax.data.scenarios import Task
from cssl_jax.data.shuffling import Purpose, fraction_of_each_class, generator
from cssl_jax.evaluation.metrics import accuracy
from cssl_jax.evaluation.progress import Progress
from cssl_jax.evaluation.results import Metrics, Scores
from cssl_jax.evaluation.settings import PROBES, EvaluationSettings
from cssl_jax.features import linear, neighbours
from cssl_jax.features.encoder import Encoder, map_images
from cssl_jax.features.store import FeatureStore
from cssl_jax.models import Model

HITS = "hits"  # Among a probe's metrics: whether each test image is right, or how often.


@dataclasses.dataclass(frozen=True)
class Evaluator:
    settings: EvaluationSettings
    store: FeatureStore
    tasks: Sequence[Task]
    seed: int
    progress: Progress = dataclasses.field(default_factory=Progress)
    micro_batches: int = 1

    def score(
        self, encoder: Encoder, wanted: Mapping[str, set[int]]
    ) -> Iterator[tuple[str, Scores]]:
        """Scores the tasks `wanted` by each method, as they get ready. `head` is `with_head`."""
        if probes := [method for method in wanted if method in PROBES]:
            chosen = sorted(set.union(*(wanted[method] for method in probes)))
            yield from self._probe(encoder, probes, {i: self.tasks[i] for i in chosen}).items()
        for method, measure in ("attention", self._attention), ("finetune", self._finetune):
            if method in wanted:
                yield method, {i: measure(encoder, self.tasks[i]) for i in sorted(wanted[method])}

    def with_head(
        self, model: Model, classes: np.ndarray, task: Task, images: np.ndarray
    ) -> Metrics:
        """The accuracy and cross-entropy of a model's own head, whose outputs are `classes`.

        It chooses among the task's classes only, so that a joint run's head has no harder job.
        """
        dataset, head = self.store.dataset, jax.device_get(model.params["head"]["0"])
        own = np.isin(classes, dataset.classes_of(task.labelled))
        below = Encoder(
            model.only(*model.params.keys() - {"head"}).replace(micro_batches=1), self.store.data
        )
        logits = self._features(below, images) @ head["kernel"][:, own] + head["bias"][own]
        is_label = dataset.labels[images, None] == classes[own]
        losses = -scipy.special.log_softmax(logits, axis=1)[is_label]
        loss = round(float(losses.mean()), 5) if len(losses) else None
        return {**self._accuracies(neighbours.top_k(logits, classes[own]), images), "loss": loss}

    def _attention(self, encoder: Encoder, task: Task) -> Metrics:
        """The mean `distance` in pixels and `entropy` in nats, each [block][head] (GLAD's §4.1)."""
        store, measure = self.store, _attention_of(Views(self.store.data))
        batches = map_images(measure, encoder.model, store.loader, task.test, store.batch_size)
        blocks = jax.tree.map(lambda *parts: np.concatenate(parts).mean(0, dtype=float), *batches)
        names = "distance", "entropy"
        return {name: [block[name].round(5).tolist() for block in blocks] for name in names}

    def _finetune(self, encoder: Encoder, task: Task) -> Metrics:
        images, encoder = self._labelled(task.labelled), self._for_training(encoder)
        tuned = self.settings.finetune.train(encoder, self.store, images, self.seed, self.progress)
        return self.with_head(tuned, np.unique(self.store.dataset.labels[images]), task, task.test)

    def _probe(
        self, encoder: Encoder, methods: Sequence[str], chosen: dict[int, Task]
    ) -> dict[str, Scores]:
        if self.settings.scope == "shared" and len(self.tasks) > 1:
            labelled = np.unique(np.concatenate([task.labelled for task in self.tasks]))
            test = np.unique(np.concatenate([task.test for task in chosen.values()]))
            groups = [([(labelled, test)], chosen)]
        else:
            groups = [(task.splits(), {i: task}) for i, task in chosen.items()]

        scores: dict[str, Scores] = {method: {} for method in methods}
        for splits, scored in groups:
            found: dict[str, list[np.ndarray]] = {method: [] for method in methods}
            for labelled, test in splits:
                train = self._labelled(np.unique(labelled))
                stored, unseen = self._features(encoder, train), self._features(encoder, test)
                for method in methods:
                    found[method].append(self._classify(method, encoder, train, stored, unseen))
            test = np.concatenate([own for _, own in splits])
            order = np.argsort(test)
            for method, (i, task) in itertools.product(methods, scored.items()):
                places = order[np.searchsorted(test, task.test, sorter=order)]
                own = np.concatenate(found[method], axis=-2)[..., places, :]
                hits = own[..., 0] == self.store.dataset.labels[task.test]
                scores[method][i] = self._accuracies(own, task.test)
                scores[method][i][HITS] = np.atleast_2d(hits).mean(axis=0)
        return scores

    def _classify(
        self, method: str, encoder: Encoder, train: np.ndarray, stored: np.ndarray, test: np.ndarray
    ) -> np.ndarray:
        settings, labels = self.settings, self.store.dataset.labels[train]
        if method == "knn":
            return neighbours.knn(stored, labels, test, *settings.knn)
        if method == "five_shot":
            return neighbours.five_shot(stored, labels, test)
        if settings.protocol == "paper":
            encoder = self._for_training(encoder)
            return settings.paper.classify(
                encoder, self.store, train, test, self.seed, self.progress
            )
        units = self.store.dataset.units[train]
        return linear.classify(stored, labels, test, bool(encoder.linear_map), units)

    def _for_training(self, encoder: Encoder) -> Encoder:
        model = encoder.model.replace(micro_batches=self.micro_batches)
        return dataclasses.replace(encoder, model=model)

    def _labelled(self, images: np.ndarray) -> np.ndarray:
        rng, labels = generator(Purpose.LABELS, self.seed), self.store.dataset.labels[images]
        return images[fraction_of_each_class(labels, self.settings.label_fraction, rng)]

    def _features(self, encoder: Encoder, images: np.ndarray) -> np.ndarray:
        return self.store.features(encoder, images, self.settings.view)

    def _accuracies(self, predictions: np.ndarray, images: np.ndarray) -> Metrics:
        labels = self.store.dataset.labels[images]
        return {f"top{top}": accuracy(predictions, labels, top) for top in (1, 5)}


@functools.cache  # And with it the compiled code.
def _attention_of(views: Views) -> Any:
    def measure(model: Model, batch: Batch) -> Any:
        return jax.tree.map(lambda x: x[0], model.attention(views.centre(batch).views))

    return measure
