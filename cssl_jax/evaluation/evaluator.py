"""Scores one encoder on the chosen tasks, by each of the chosen methods."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.special

from cssl_jax.data import Loader, Task, Views
from cssl_jax.data.shuffling import Purpose, fraction_of_each_class, generator
from cssl_jax.evaluation import features, five_shot, knn, linear
from cssl_jax.evaluation.feature_cache import FeatureCache
from cssl_jax.evaluation.metrics import accuracy, top_k
from cssl_jax.evaluation.progress import Progress
from cssl_jax.evaluation.settings import PROBES, EvaluationSettings
from cssl_jax.models import ADAPTERS, WHITENING, Model

Metrics = dict[str, Any]  # Of one task: `top1`, `top5`, `loss`, ...
HITS = "hits"  # Among a probe's metrics: whether each test image is right, or how often.
Scores = dict[int, Metrics]  # By task.


@dataclasses.dataclass(frozen=True)
class Evaluator:
    settings: EvaluationSettings
    views: Views
    loader: Loader
    tasks: Sequence[Task]
    seed: int
    cache: FeatureCache
    progress: Progress = dataclasses.field(default_factory=Progress)
    micro_batches: int = 1

    def score(self, encoder: Model, wanted: Mapping[str, set[int]]) -> Iterator[tuple[str, Scores]]:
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
        head, labels = model.params["head"]["0"], self.loader.dataset.labels[images]
        own = np.isin(classes, self.loader.dataset.classes_of(task.labelled))
        kernel, bias = np.asarray(head["kernel"])[:, own], np.asarray(head["bias"])[own]
        logits, classes = self._features(model, images) @ kernel + bias, classes[own]
        losses = -scipy.special.log_softmax(logits, axis=1)[labels[:, None] == classes]
        loss = round(float(losses.mean()), 5) if len(losses) else None
        return {**self._accuracies(top_k(logits, classes), images), "loss": loss}

    def _attention(self, encoder: Model, task: Task) -> Metrics:
        size = self.settings.batch_size
        return features.attention(encoder, self.views, self.loader, task.test, size)

    def _finetune(self, encoder: Model, task: Task) -> Metrics:
        recipe, images = self.settings.finetune, self._labelled(task.labelled)
        encoder = encoder.replace(micro_batches=self.micro_batches)
        tuned = recipe.train(
            encoder, self.views.data, self.loader, images, self.seed, self.progress
        )
        return self.with_head(tuned, np.unique(self.loader.dataset.labels[images]), task, task.test)

    def _probe(
        self, encoder: Model, methods: Sequence[str], chosen: dict[int, Task]
    ) -> dict[str, Scores]:
        if self.settings.scope == "shared":
            groups = [(self.tasks, chosen)]
        else:
            groups = [([task], {i: task}) for i, task in chosen.items()]
        scores: dict[str, Scores] = {method: {} for method in methods}
        for learned, scored in groups:
            train = self._labelled(np.unique(np.concatenate([task.labelled for task in learned])))
            test = np.unique(np.concatenate([task.test for task in scored.values()]))
            stored, unseen = self._features(encoder, train), self._features(encoder, test)
            for method in methods:
                predictions = self._classify(method, encoder, train, stored, unseen)
                for i, task in scored.items():
                    own = predictions[..., np.searchsorted(test, task.test), :]
                    hits = own[..., 0] == self.loader.dataset.labels[task.test]
                    scores[method][i] = self._accuracies(own, task.test)
                    scores[method][i][HITS] = np.atleast_2d(hits).mean(axis=0)
        return scores

    def _classify(
        self, method: str, encoder: Model, train: np.ndarray, stored: np.ndarray, unseen: np.ndarray
    ) -> np.ndarray:
        settings, labels = self.settings, self.loader.dataset.labels[train]
        if method == "knn":
            k, temperature = settings.knn_neighbors, settings.knn_temperature
            return knn.classify(stored, labels, unseen, k, temperature)
        if method == "five_shot":
            return five_shot.classify(stored, labels, unseen)
        if settings.protocol == "paper":
            encoder = encoder.replace(micro_batches=self.micro_batches)
            return settings.paper.classify(
                encoder, self.views, self.loader, train, unseen, self.seed, self.progress
            )
        return linear.classify(stored, labels, unseen, encoder.is_whitened)

    def _labelled(self, images: np.ndarray) -> np.ndarray:
        rng, labels = generator(Purpose.LABELS, self.seed), self.loader.dataset.labels[images]
        return images[fraction_of_each_class(labels, self.settings.label_fraction, rng)]

    def _features(self, encoder: Model, images: np.ndarray) -> np.ndarray:
        parts = {"encoder": True, ADAPTERS: encoder.has_adapters, WHITENING: encoder.is_whitened}
        encoder = encoder.only(*(part for part, is_there in parts.items() if is_there))
        if self.settings.pixels == "embed":
            return self.cache.features(encoder, images)
        return features.extract(encoder, self.views, self.loader, images, self.settings.batch_size)

    def _accuracies(self, predictions: np.ndarray, images: np.ndarray) -> Metrics:
        labels = self.loader.dataset.labels[images]
        return {f"top{top}": accuracy(predictions, labels, top) for top in (1, 5)}
