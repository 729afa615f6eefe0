"""The guard: a task's encoder is kept, pulled back or turned down. docs/guard.md has the rules."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cssl_jax.config.plan import Plan
from cssl_jax.data import UNLABELLED, Dataset, Task
from cssl_jax.data.shuffling import sample
from cssl_jax.data.sources import readers
from cssl_jax.errors import printable
from cssl_jax.evaluation import features, harm
from cssl_jax.evaluation.feature_cache import FeatureCache
from cssl_jax.models import Model
from cssl_jax.runs.judging import verdicts
from cssl_jax.runs.resume import States
from cssl_jax.system import paths
from cssl_jax.system.formats import Comparison, Drift
from cssl_jax.training.loop import Trainer
from cssl_jax.training.monitor import COLLAPSED
from cssl_jax.training.state import TrainState

log = logging.getLogger(__name__)

_FRACTIONS = (1.0, 0.5, 0.25)
_TASKS = 5  # So many are judged at most, and a new task costs no more than the last.
_DRIFT_IMAGES, _FEWEST_DRIFT_IMAGES = 256, 2 * harm.NEIGHBOURS + 1


class Images(NamedTuple):
    name: str
    cache: FeatureCache
    indices: np.ndarray
    labels: np.ndarray

    @property
    def can_judge(self) -> bool:
        return len(np.unique(self.labels)) > 1 and UNLABELLED not in self.labels

    def hits(self, encoder: Model) -> np.ndarray:
        return harm.hits(self.cache.features(encoder, self.indices), self.labels)


class Guard(contextlib.AbstractContextManager):
    """`cache` has the features of `dataset`, which the `tasks` index."""

    def __init__(
        self, plan: Plan, dataset: Dataset, tasks: Sequence[Task], cache: FeatureCache
    ) -> None:
        self._settings, self._dataset, self._tasks, self._cache = plan.guard, dataset, tasks, cache
        self._closing = contextlib.ExitStack()
        self._given = [self._open(plan, path) for path in plan.guard.path]

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    def judge(
        self, states: States, trainer: Trainer, trained: TrainState
    ) -> tuple[TrainState, Model] | None:
        """Records the verdict on a stage, and returns its ended state and its encoder, if kept."""
        run, stage = states.run, int(trained.task)
        start, current = run.encoder(None), run.encoder(run.encoder_tasks[stage])
        kept = [i for s in range(stage) if run.history.fraction(s) for i in run.stages[s]]
        at_hand = [self._tasks[i] for i in [*kept, *run.stages[stage]]]
        given, own = [each for each in self._given if each.can_judge], self._labelled(at_hand)
        fixed = self._fixed(at_hand)
        before = [np.stack([each.hits(start), each.hits(current)]) for each in [*given, *own]]

        attempts: list[list[Comparison]] = []
        for fraction in _FRACTIONS:
            step = trainer.train_step if fraction == 1 else trainer.train_step.weakened(fraction)
            state = trained if fraction == 1 else trained.pulled_back(current, fraction)
            state = dataclasses.replace(trainer, train_step=step).end(state, states.images[stage])
            encoder = states.encoder(trainer, state, fraction)
            if fraction == 1:
                candidate = encoder
                if _has_collapsed(fixed, current, encoder):
                    break
            pairs = zip([*given, *own], before, strict=True)
            hits = [(each.name, np.vstack([old, each.hits(encoder)])) for each, old in pairs]
            attempts.append(self._compare(hits[: len(given)], hits[len(given) :]))
            if not any(each["harmed"] for each in attempts[-1]):
                verdicts.keep(run, stage, fraction, attempts, _drift(fixed, start, encoder))
                return state, encoder
        run.write_turned_down(run.stages[stage][-1], candidate)
        verdicts.turn_down(run, stage, attempts, _drift(fixed, start, candidate))
        return None

    def _compare(
        self, given: list[tuple[str, np.ndarray]], own: list[tuple[str, np.ndarray]]
    ) -> list[Comparison]:
        """From hits [start, current, candidate]. The tasks may trade gains with each other."""
        sets = [(*each, ["current", "start"]) for each in (given if own[1:] else given + own)]
        if own[1:]:
            sets += [(*each, ["start"]) for each in own]
            together = np.hstack([hits for _, hits in own])
            sets.append((f"those {len(own)} tasks together", together, ["current", "start"]))
        found: list[Comparison] = []
        for name, (start, current, candidate), against in sets:
            old, tolerance = {"start": start, "current": current}, self._settings.tolerance
            harmed = [k for k in against if harm.is_harmed(old[k], candidate, tolerance)]
            # The current encoder may be below the start already. To refuse a better one is no help.
            if "start" in harmed and candidate.sum() >= current.sum():
                harmed.remove("start")
            found.append(
                {
                    "name": name,
                    "images": len(candidate),
                    "start": _percent(start),
                    "current": _percent(current),
                    "candidate": _percent(candidate),
                    "harmed": harmed,
                    "too_small": harm.is_too_small(old[against[0]], candidate),
                }
            )
        return found

    def _labelled(self, at_hand: Sequence[Task]) -> list[Images]:
        """Of the newest task with labels, the oldest, and a few between them."""
        tasks = [task for task in at_hand if len(self._dataset.classes_of(task.labelled)) > 1]
        places = np.linspace(0, len(tasks) - 1, min(len(tasks), _TASKS)).round().astype(int)
        count = self._settings.images // max(len(places), 1)
        found = (self._own(tasks[i], sample(tasks[i].labelled, count)) for i in places)
        return [each for each in found if each.can_judge]

    def _fixed(self, at_hand: Sequence[Task]) -> Images:
        """The same images for every task, for as long as they are there."""
        large = (task for task in at_hand if len(task.train) >= _FEWEST_DRIFT_IMAGES)
        oldest = next(large, max(at_hand, key=lambda task: len(task.train)))
        whole = self._given[0] if self._given else self._own(oldest, oldest.train)
        return whole._replace(indices=sample(whole.indices, _DRIFT_IMAGES))

    def _own(self, task: Task, indices: np.ndarray) -> Images:
        name = task.name if self._tasks[1:] or self._dataset.domain_names else verdicts.ALL_IMAGES
        return Images(name, self._cache, indices, self._dataset.labels[indices])

    def _open(self, plan: Plan, path: str) -> Images:
        data = plan.data.for_other_images("folder", path)
        dataset = readers.load(data, key="guard.path", quietly=True)
        indices = np.flatnonzero(~dataset.is_test)
        labelled = indices[dataset.labels[indices] != UNLABELLED]
        indices = sample(labelled if len(labelled) else indices, plan.guard.images)
        cache = self._closing.enter_context(FeatureCache(dataset, data, plan.evaluation.batch_size))
        name, names = paths.locate(path).name, [paths.locate(p).name for p in plan.guard.path]
        name = name if names.count(name) == 1 else path  # Such as a/val and b/val.
        images = Images(name, cache, indices, dataset.labels[indices])
        if not images.can_judge:
            words = "guard.path %s judges nothing: it needs two class folders or more."
            log.warning(words, printable(path))
        return images


def _has_collapsed(fixed: Images, current: Model, candidate: Model) -> bool:
    """Below any map, which would magnify what little is left."""
    old, new = (
        fixed.cache.features(m.only("encoder"), fixed.indices) for m in (current, candidate)
    )
    return features.spread(new) < COLLAPSED <= features.spread(old)


def _drift(fixed: Images, start: Model, encoder: Model) -> Drift | None:
    if len(fixed.indices) < _FEWEST_DRIFT_IMAGES:
        return None
    old, new = (fixed.cache.features(each, fixed.indices) for each in (start, encoder))
    return {
        "name": fixed.name,
        "images": len(old),
        "neighbours": harm.drift(old, new),
        "spread": [features.spread(old), features.spread(new)],
        "effective_rank": [features.effective_rank(old), features.effective_rank(new)],
    }


def _percent(hits: np.ndarray) -> float:
    return round(100 * float(hits.mean()), 2)
