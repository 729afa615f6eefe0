"""Scores a run's stored encoders, and adds what is missing to its results."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from cssl_jax.config import keys
from cssl_jax.config.plan import Plan
from cssl_jax.data import Dataset, DataSettings, Loader, Scenario, Task, Views
from cssl_jax.data.sources import readers
from cssl_jax.errors import UserError, some
from cssl_jax.evaluation import features, metrics
from cssl_jax.evaluation.evaluator import HITS, Evaluator, Scores
from cssl_jax.evaluation.feature_cache import FeatureCache
from cssl_jax.evaluation.progress import Progress
from cssl_jax.models import Model
from cssl_jax.runs import resume_checks
from cssl_jax.runs.directory import Run
from cssl_jax.runs.judging import feature_statistics
from cssl_jax.runs.results import UNTRAINED
from cssl_jax.system import formats, hosts, paths

log = logging.getLogger(__name__)


class Scorer(contextlib.AbstractContextManager):
    """The evaluations that `plan` asks for. Without a `loader`, data are opened only if needed."""

    def __init__(
        self, run: Run, plan: Plan, loader: Loader | None = None, tasks: Sequence[Task] = ()
    ) -> None:
        self.run, self.plan, self._loader, self._tasks = run, plan, loader, tasks
        self._closing = contextlib.ExitStack()
        self._start_hits: dict[tuple[str, int], np.ndarray] = {}  # By method and task.
        check_numbers(plan, [task["held_out"] for task in run.tasks])
        self.results = run.results()
        self.names: dict[str, str] = {m: self._open(m) for m in plan.evaluation.methods}

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    def catch_up(self) -> None:
        """Adds the scores and the feature statistics that the stored encoders lack."""
        self._add_scores()
        run, plan = self.run, self.plan
        if self._loader:
            feature_statistics.add(run, self.results, self._tasks, self.features)
        elif not self.results.has_features(UNTRAINED) and not plan.evaluation.transfer:
            dataset, tasks = resume_checks.own_data(run, plan.with_evaluation(run.plan.evaluation))
            with Loader(dataset, plan.data) as loader, self._new_cache(loader, plan.data) as cache:
                features = functools.partial(self._own_features, loader, cache)
                feature_statistics.add(run, self.results, tasks, features)

    @functools.cached_property
    def cache(self) -> FeatureCache:
        """Of the run's own images, which a single pass shares with the scores."""
        assert self._loader
        return self._closing.enter_context(self._new_cache(self._loader, self.plan.data))

    def features(self, encoder: Model, images: np.ndarray) -> np.ndarray:
        """Of the run's own images, as its scores see them."""
        assert self._loader
        return self._own_features(self._loader, self.cache, encoder, images)

    def _own_features(
        self, loader: Loader, cache: FeatureCache, encoder: Model, images: np.ndarray
    ) -> np.ndarray:
        plan, size = self.run.plan, self.plan.evaluation.batch_size
        if plan.evaluation.pixels == "embed":
            return cache.features(encoder, images)
        return features.extract(encoder, plan.centre_views, loader, images, size)

    def _new_cache(self, loader: Loader, data: DataSettings) -> FeatureCache:
        return FeatureCache(loader.dataset, data, self.plan.evaluation.batch_size)

    def _add_scores(self) -> None:
        for row in self._rows():
            task = self.run.encoder_tasks[row + 1]
            missing = {method: self._missing(method, row) for method in self.names}
            missing = {method: tasks for method, tasks in missing.items() if tasks}
            entries = self.results.evaluations
            short = [name for name in self.names.values() if row >= len(entries[name]["rows"])]
            if not (missing or short) or not self.run.has_encoder(task):
                continue
            means = {}
            for method, scores in self._score(task, missing) if missing else ():
                self.results.record(self.names[method], row, scores, self.run.stages)
                self.write()
                self._evaluator.progress.forget()
                if (mean := metrics.mean(each.get("top1") for each in scores.values())) is not None:
                    means[method] = mean
            for name in (name for name in short if row >= len(entries[name]["rows"])):
                self.results.record(name, row, {}, self.run.stages)  # A row of nulls.
                self.write()
            if means and (not self._recent or row + self._recent >= len(self.run.stages)):
                when = "Before training" if task is None else f"After task {task}"
                words = ", ".join(f"{method} {mean:.1f}%" for method, mean in means.items())
                log.info("%s: %s (mean over the scored tasks)", when, words)

    def write(self) -> None:
        self.run.write_results(self.results)

    def latest_means(self) -> dict[str, float]:
        """The mean accuracies of the latest encoder, by the names of their curves."""
        row, entries = self.run.trained_stages() - 1, self.results.evaluations
        lines = {name: entries[name]["accuracy"][row : row + 1] for name in self.names.values()}
        means = {name: metrics.mean(line[0]) for name, line in lines.items() if line}
        return {f"accuracy/{name}": mean for name, mean in means.items() if mean is not None}

    @property
    def _recent(self) -> int:
        evaluation = self.plan.evaluation
        return 0 if evaluation.transfer or evaluation.tasks else evaluation.recent_tasks

    def _rows(self) -> list[int]:
        evaluation, rows = self.plan.evaluation, list(range(UNTRAINED, len(self.run.stages)))
        chosen = {"all": rows, "first_and_last": rows[1:2] + rows[-1:], "last": rows[-1:]}
        first = UNTRAINED if (source := evaluation.adapters_from) < 0 else self._row_of(source)
        return [row for row in chosen[evaluation.encoders] if row >= first]

    def _row_of(self, task: int) -> int:
        """The row that trains a task. For one that is never trained, a row past the last."""
        stages = self.run.stages
        return next((row for row, stage in enumerate(stages) if task in stage), len(stages))

    def _missing(self, method: str, row: int) -> set[int]:
        name, wanted = self.names[method], self._scorable
        if method == "head":
            wanted = {i for i in wanted if self._row_of(i) <= row}
        elif chosen := self.results.evaluations[name]["settings"]["tasks"]:
            wanted = wanted & set(chosen)
        if self._recent and row != UNTRAINED:
            wanted = wanted & {
                i for own in self.run.stages[: row + 1][-self._recent :] for i in own
            }
        return wanted - self.results.scored(name, row)

    @functools.cached_property
    def _scorable(self) -> set[int]:
        evaluation, scenario = self.plan.evaluation, self.plan.scenario
        resplit = evaluation.validation != self.run.plan.evaluation.validation
        if evaluation.transfer or resplit or scenario.is_open_ended:
            classes_of = self._evaluator.loader.dataset.classes_of
            tasks = [(len(t.test), classes_of(t.labelled)) for t in self._evaluator.tasks]
        else:
            tasks = [(task["test_images"], task["classes"]) for task in self.run.tasks]
        pooled = {label for _, classes in tasks for label in classes}
        tested = {i for i, (count, classes) in enumerate(tasks) if count and classes}
        if not tested and self.names:
            hint = "To score on a labelled set, give --config.evaluation.transfer.path."
            if pooled and evaluation.split == "test":
                hint = "Try --config.evaluation.split=validation."
            log.warning(
                "There are no labelled %s images, so nothing is scored. %s", evaluation.split, hint
            )
        shared = evaluation.scope == "shared"
        fewest = 2
        if self.plan.data.is_first_release and not evaluation.compare:
            fewest = 1 if evaluation.transfer else scenario.min_classes
        if lone := {i for i in tested if len(pooled if shared else tasks[i][1]) < fewest}:
            log.warning(
                "Task %s is not scored: a classifier would have only one class to choose from. See "
                "evaluation.scope and evaluation.transfer.path.",
                some(sorted(lone)),
            )
        return tested - lone

    def _score(
        self, task: int | None, missing: dict[str, set[int]]
    ) -> Iterator[tuple[str, Scores]]:
        """The scores of the encoder after `task`, by the methods and on the tasks in `missing`."""
        evaluator = self._evaluator
        encoder = self.run.encoder(task, evaluator.views.data.image_size)
        if "head" in missing:
            yield "head", {i: self._own_head(encoder, i, task) for i in sorted(missing["head"])}
        if (source := self.plan.evaluation.adapters_from) >= 0 and task is not None:
            encoder, _ = self.run.attach(encoder, self.run.stages[self._row_of(source)][-1])
        for method, scores in evaluator.score(encoder, missing):
            hits = {(method, i): own.pop(HITS) for i, own in scores.items() if HITS in own}
            if task is None:
                self._start_hits |= hits
            elif hits and self.plan.evaluation.compare and self.run.has_encoder(None):
                if lacking := {i for _, i in hits.keys() - self._start_hits.keys()}:
                    dict(self._score(None, {method: lacking}))  # They are not stored.
                for key, own in hits.items():
                    scores[key[1]] |= metrics.gain(own, self._start_hits[key])
            yield method, scores

    def _own_head(self, encoder: Model, index: int, after: int | None) -> dict[str, float]:
        stored_at, task = self.run.stages[self._row_of(index)][-1], self._evaluator.tasks[index]
        model, classes = self.run.attach(encoder.only("encoder"), stored_at)
        score = functools.partial(self._evaluator.with_head, model, classes, task)
        values = score(task.test)
        if stored_at == after:
            values["train_loss"] = score(task.train)["loss"]
        return values

    def _open(self, method: str) -> str:
        """An evaluation is named after its method, and after how it differs from the run's own."""
        evaluation = self.plan.evaluation
        ours = keys.flatten(dataclasses.asdict(evaluation))
        own = keys.flatten(dataclasses.asdict(self.run.plan.evaluation))
        settings = {k: v for k, v in ours.items() if k.startswith(evaluation.bearing_on(method))}
        if "tasks" in settings:  # A list, as JSON will give it back.
            settings["tasks"] = [] if evaluation.transfer else sorted(set(evaluation.tasks))
            own["tasks"] = [] if evaluation.transfer else sorted(set(own["tasks"]))
        changes = [f"{k}={v}".replace(" ", "") for k, v in settings.items() if v != own[k]]
        if own["pixels"] != ours["pixels"] == "canvas" and method != "attention":
            changes.append("pixels=canvas")  # The first release stored no such setting.
        tasks = None
        if evaluation.transfer:
            dataset, [task] = self._evaluator.loader.dataset, self._evaluator.tasks
            changes.insert(0, f"transfer={task.name}")
            settings["transfer"] = dataset.fingerprint(task.images)
            hosts.require_same(settings["transfer"], "data to transfer to")
            counts = {"train_images": len(task.labelled), "test_images": len(task.test)}
            tasks = [{"name": task.name, **counts}]
        name = f"{method}:{','.join(changes)}" if changes else method
        return self.results.open(name, {"method": method, **settings}, tasks)

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        plan, loader = self.plan, self._loader
        data = dataclasses.replace(plan.data, image_size=plan.evaluation_size)
        if plan.evaluation.transfer:
            data, dataset, tasks = transfer_data(plan, data)
        elif loader:
            dataset, tasks = loader.dataset, list(self._tasks)
        else:
            if plan.evaluation.validation > self.run.plan.evaluation.validation:
                log.warning(
                    "The encoder was trained on these validation images. Only the probes were not."
                )
            dataset, tasks = resume_checks.own_data(self.run, plan)
        if loader is None or loader.dataset is not dataset or data != plan.data:
            loader = self._closing.enter_context(Loader(dataset, data))
            cache = self._closing.enter_context(self._new_cache(loader, data))
        else:
            cache = self.cache
        views = Views(data, plan.augment)
        progress = Progress(self.run.path / formats.SCORING, plan.checkpoint)
        return Evaluator(
            plan.evaluation,
            views,
            loader,
            tasks,
            plan.seed,
            cache,
            progress,
            plan.train.micro_batches,
        )


def check_numbers(plan: Plan, held_out: Sequence[bool]) -> None:
    """Of the tasks that the evaluation names."""
    evaluation, count = plan.evaluation, len(held_out)
    if max(evaluation.tasks, default=0) >= count:
        raise UserError(
            f"evaluation.tasks names task {max(evaluation.tasks)}, but the tasks are 0 to "
            f"{count - 1}. Choose among those, or leave it empty for all."
        )
    source = evaluation.adapters_from
    if source >= 0 and not any(source in stage for stage in plan.stages(held_out)):
        raise UserError(f"evaluation.adapters_from is {source}. Name a task that is trained.")


def transfer_data(
    plan: Plan, data: DataSettings, quietly: bool = False
) -> tuple[DataSettings, Dataset, list[Task]]:
    """The other data set as a single task, prepared for the encoder as its own data were."""
    transfer = plan.evaluation.transfer
    data = data.for_other_images(transfer.name or "folder", transfer.path)
    if data.name in readers.TIGHTLY_CROPPED:
        data = dataclasses.replace(data, canvas_scale=1.0, test_crop=1.0)
    domains = [transfer.domain] if transfer.domain else []
    dataset = readers.load(data, domains, key="evaluation.transfer.path", quietly=quietly)
    if not dataset.classes:
        raise UserError(
            f"evaluation.transfer.path needs labels to score with, but it names {dataset.origin}. "
            "Give a folder of class folders, or a manifest with labels."
        )
    [task] = Scenario("auto", num_tasks=1).tasks(dataset, plan.seed, plan.evaluation.validation)
    name = "/".join([transfer.name or paths.absolute(transfer.path).name, *domains])
    return data, dataset, [dataclasses.replace(task, name=name)]
