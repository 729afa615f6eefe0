"""The guard: a task's change is kept, interpolated or rejected. docs/streams.md has the rules."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cssl_jax.config.plan import Plan
from cssl_jax.data import readers
from cssl_jax.data.dataset import UNLABELLED
from cssl_jax.data.scenarios import Task
from cssl_jax.data.shuffling import sample
from cssl_jax.errors import UserError, first_line, printable, some
from cssl_jax.evaluation import harm
from cssl_jax.features import neighbours, novelty
from cssl_jax.features.encoder import Encoder, Tensors
from cssl_jax.features.store import FeatureStore
from cssl_jax.runs.run import Run
from cssl_jax.system import formats, paths
from cssl_jax.system.formats import Comparison, Novelty
from cssl_jax.training.monitor import COLLAPSED
from cssl_jax.training.state import TrainState

log = logging.getLogger(__name__)

REJECTED, INTERPOLATED = "turned down", "pulled back"  # As a verdict's `outcome`.
_FRACTIONS = {1.0: "all", 0.5: "a half", 0.25: "a quarter"}
_TASKS = 5  # So many are judged at most, and a new task costs no more than the last.
_SAMPLED = 256  # Images, for what needs no labels.
_UNCHANGED = "was rejected, so the encoder is unchanged."


class Candidate(NamedTuple):
    """What a task would leave."""

    encoder: Encoder
    train_state: TrainState | None = None
    transform_state: Tensors | None = None


class _Images(NamedTuple):
    name: str
    store: FeatureStore
    indices: np.ndarray

    @property
    def can_judge(self) -> bool:
        labels = self.store.dataset.labels[self.indices]
        return len(np.unique(labels)) > 1 and UNLABELLED not in labels

    @property
    def units(self) -> np.ndarray:
        return self.store.dataset.units[self.indices]

    def features(self, encoder: Encoder) -> np.ndarray:
        return self.store.features(encoder, self.indices)

    def hits(self, encoder: Encoder) -> np.ndarray:
        labels = self.store.dataset.labels[self.indices]
        return harm.hits(self.features(encoder), labels, self.units)


class Guard(contextlib.AbstractContextManager):
    """`store` has the features of the data set that the `tasks` index."""

    def __init__(self, run: Run, plan: Plan, tasks: Sequence[Task], store: FeatureStore) -> None:
        self._run, self._settings, self._tasks, self._store = run, plan.guard, tasks, store
        self._closing = contextlib.ExitStack()
        self._given = [self._open(plan, path) for path in plan.guard.path]

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    def judge(self, stage: int, candidate: Callable[[float], Candidate]) -> Candidate | None:
        """Records the verdict, and returns the `candidate` of the largest harmless fraction."""
        run = self._run
        start, current = run.encoder(None), run.encoder(run.encoder_tasks[stage])
        kept = [*run.history.kept(stage), stage]
        available = [self._tasks[i] for each in kept for i in run.stages[each]]
        given = [each for each in self._given if each.can_judge]
        sets, found_new = given + self._labelled(available), self._novelty(stage, start)
        varied = self._varied(available)
        before = [(each.name, each.hits(start), each.hits(current)) for each in sets]

        whole, in_full = candidate(1.0), list[Comparison]()
        for fraction in () if _has_collapsed(varied, current, whole.encoder) else _FRACTIONS:
            tried = whole if fraction == 1 else candidate(fraction)
            pairs = zip(before, sets, strict=True)
            hits = [harm.Hits(*old, each.hits(tried.encoder), each.units) for old, each in pairs]
            found = harm.compare(hits[: len(given)], hits[len(given) :], self._settings.tolerance)
            in_full = in_full or found
            if not any(each["harmed"] for each in found):
                _keep(run, stage, fraction, in_full, found, found_new)
                return tried
        run.write_encoder(formats.TURNED_DOWN, run.stages[stage][-1], whole.encoder)
        cause, reason = "collapsed", "Its features collapsed: all images look alike to it."
        if in_full:
            cause, reason = (
                "harm",
                f"{_harm(in_full)} Keeping a half or a quarter of the update lowered it too.",
            )
        words = f"{_UNCHANGED} {reason}"
        _record(run, stage, REJECTED, words, found_new, cause=cause, sets=in_full)
        return None

    def _labelled(self, available: Sequence[Task]) -> list[_Images]:
        """Of the newest task with labels, the oldest, and a few between them."""
        tasks = [t for t in available if len(self._store.dataset.classes_of(t.labelled)) > 1]
        places = np.linspace(0, len(tasks) - 1, min(len(tasks), _TASKS)).round().astype(int)
        count = self._settings.images // max(len(places), 1)
        found = (self._own(tasks[i], sample(tasks[i].labelled, count)) for i in places)
        return [each for each in found if each.can_judge]

    def _varied(self, available: Sequence[Task]) -> _Images:
        """Images that an encoder should tell apart."""
        largest = max(available, key=lambda task: len(task.train))
        whole = self._given[0] if self._given else self._own(largest, largest.train)
        return whole._replace(indices=sample(whole.indices, _SAMPLED))

    def _novelty(self, stage: int, start: Encoder) -> Novelty | None:
        """None if the task is the first or is tiny, or an earlier one has left no centre."""
        run = self._run

        def rows(stage: int) -> np.ndarray:
            images = np.concatenate([self._tasks[i].train for i in run.stages[stage]])
            return self._store.features(start, sample(images, _SAMPLED))

        centres: list[novelty.Centre | None] = []
        for each in [*run.history.kept(stage), stage]:
            task = run.stages[each][-1]
            with contextlib.suppress(UserError, FileNotFoundError, TypeError):
                if each < stage:
                    centres.append(novelty.Centre(**run.tensors(formats.CENTRES, task)))
                    continue
            centres.append(novelty.Centre.of(own) if len(own := rows(each)) else None)
            if centres[-1]:
                run.write_tensors(formats.CENTRES, task, centres[-1]._asdict())
        if not (centres[:-1] and all(centres)) or len(own) < novelty.FEWEST_IMAGES:
            return None
        share = novelty.nearer_to_own(own, [*filter(None, centres[:-1])])
        return {"nearer_to_own": share, "is_unlike": share >= novelty.UNLIKE}

    def _own(self, task: Task, indices: np.ndarray) -> _Images:
        is_named = self._tasks[1:] or self._store.dataset.domain_names
        return _Images(task.name if is_named else "the training images", self._store, indices)

    def _open(self, plan: Plan, path: str) -> _Images:
        data = plan.data.for_other_images("folder", path)
        dataset = readers.load(data, key="guard.path", quietly=True)
        indices = dataset.distinct(np.flatnonzero(~dataset.is_test))
        labelled = indices[dataset.labels[indices] != UNLABELLED]
        indices = sample(labelled if len(labelled) else indices, plan.guard.images)
        store = self._closing.enter_context(FeatureStore(dataset, data, plan.evaluation.batch_size))
        name, names = paths.locate(path).name, [paths.locate(p).name for p in plan.guard.path]
        images = _Images(name if names.count(name) == 1 else path, store, indices)  # a/val, b/val
        if not images.can_judge:
            words = "The guard cannot use guard.path %s, which needs two class folders or more."
            log.warning(words, printable(path))
        return images


def record_divergence(run: Run, stage: int, error: Exception) -> None:
    words = _UNCHANGED if run.is_guarded else "stopped."
    words += f" {first_line(error).partition('. ')[0].removesuffix('.')}."
    words += " To try it again, roll back to before it and lower optimizer.learning_rate."
    _record(run, stage, REJECTED if run.is_guarded else "diverged", words, cause="diverged")


def record_skip(run: Run, stage: int) -> None:
    _record(run, stage, "skipped", "was skipped after a rollback.")


def _has_collapsed(images: _Images, current: Encoder, candidate: Encoder) -> bool:
    """Below any linear map, which would magnify what little is left."""
    old, new = (neighbours.spread(images.features(each.backbone)) for each in (current, candidate))
    return new < COLLAPSED <= old


def _keep(
    run: Run,
    stage: int,
    fraction: float,
    in_full: list[Comparison],
    sets: list[Comparison],
    new: Novelty | None,
) -> None:
    outcome, words, cause = "accepted", f"was accepted.{_changes(sets)}", None
    if fraction < 1:
        outcome, cause = INTERPOLATED, "harm"
        words = f"was interpolated: {_FRACTIONS[fraction]} of its update is kept. {_harm(in_full)}"
        words += _changes(sets)
    elif all(each["too_small"] for each in sets):
        outcome = "not judged"
        words = "was kept, but not judged: the guard has "
        words += "too few labelled images. Add more to" if sets else "no labelled images. See"
        words += f" guard.path.{_changes(sets)}"
    _record(run, stage, outcome, words, new, fraction=fraction, cause=cause, sets=sets)


def _record(
    run: Run, stage: int, outcome: str, words: str, new: Novelty | None = None, **more: Any
) -> None:
    task = run.stages[stage][-1]
    words = f"Task {task} ({run.stage_name(stage)}) {words}"
    if new and new["is_unlike"]:
        words += (
            f" Its images are unlike those of all earlier tasks: {new['nearer_to_own']:.0f}% are "
            "nearer to their own centroid than to any earlier task's, where up to half is usual."
        )
        log.warning(
            "Task %d (%s) is unlike all earlier tasks. If these are the wrong images, move them "
            "away, and run:\n  %s",
            *(task, printable(run.stage_name(stage)), run.rollback_command(stage)),
        )
    verdict: Any = {"task": task, "outcome": outcome, "fraction": 0.0, "cause": None}
    verdict |= {"words": words, "sets": [], "novelty": new}
    run.history.verdicts[stage] = verdict | more
    run.write_history()
    if outcome in (REJECTED, INTERPOLATED):
        log.info("Task %d is %s.", task, formats.OUTCOME_WORDS[outcome])


def _harm(sets: Sequence[Comparison]) -> str:
    whose = {"start": "the baseline's", "current": "the current encoder's"}
    falls = [
        f"on {each['name']} ({each['images']:,} images) from {whose[against]} "
        f"{each[against]:.1f}% to {each['candidate']:.1f}%"  # type: ignore[literal-required]
        for each in sets
        for against in each["harmed"][:1]
    ]
    return f"The full update lowered k-NN accuracy {some(falls, 3)}."


def _changes(sets: Sequence[Comparison]) -> str:
    counted = [each for each in sets if each["images"] >= harm.FEWEST_IMAGES]
    pairs = ", ".join("{current:.1f} → {candidate:.1f}% on {name}".format(**s) for s in counted)
    words = f" The k-NN accuracy went {pairs}." if counted else ""
    if small := ["{name} ({images:,} images)".format(**s) for s in sets if s["too_small"]]:
        words += f" A drop of {harm.VISIBLE_FALL} points cannot be ruled out on {some(small, 3)}."
    return words
