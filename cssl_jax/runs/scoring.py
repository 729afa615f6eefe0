"""Scores a run's stored encoders, and adds what is missing to its results."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from cssl_jax.config import schema
from cssl_jax.config.plan import Plan, to_plan
from cssl_jax.data import readers
from cssl_jax.data.dataset import Dataset
from cssl_jax.data.scenarios import Scenario, Task
from cssl_jax.data.settings import DataSettings
from cssl_jax.data.shuffling import folds, sample
from cssl_jax.errors import UserError, printable, some
from cssl_jax.evaluation import metrics
from cssl_jax.evaluation.evaluator import HITS, Evaluator
from cssl_jax.evaluation.progress import Progress
from cssl_jax.evaluation.results import UNTRAINED, Scores, is_sequence
from cssl_jax.features import neighbours
from cssl_jax.features.encoder import Encoder
from cssl_jax.features.store import FeatureStore
from cssl_jax.runs import resume, stream
from cssl_jax.runs.run import Run
from cssl_jax.system import formats, hosts, paths
from cssl_jax.training.monitor import COLLAPSED, warn_of_collapse

log = logging.getLogger(__name__)

_SAMPLED = 1024  # Images, for the statistics that need no labels.


class Scorer(contextlib.AbstractContextManager):
    """The evaluations that `plan` asks for. Without a `store`, data are opened only if needed."""

    def __init__(
        self, run: Run, plan: Plan, store: FeatureStore | None = None, tasks: Sequence[Task] = ()
    ) -> None:
        self.run, self.plan, self._store, self._tasks = run, plan, store, tasks
        self._closing = contextlib.ExitStack()
        self._baseline_hits: dict[tuple[str, int], np.ndarray] = {}  # By method and task.
        check_numbers(plan, [task["held_out"] for task in run.tasks])
        self.results = run.results()
        self.names: dict[str, str] = {m: self._open(m) for m in plan.evaluation.methods}

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    def catch_up(self) -> None:
        """Adds the scores and the feature statistics that the stored encoders lack."""
        self._add_scores()
        run, plan = self.run, self.plan
        if self._store:
            self._add_statistics(self._store, self._tasks)
        elif not self.results.has_features(UNTRAINED) and not plan.evaluation.transfer:
            dataset, tasks = resume.own_data(run, to_plan(plan, evaluation=run.plan.evaluation))
            self._add_statistics(self._new_store(dataset, plan.data), tasks)

    def check_baseline(self, baseline: Run) -> None:
        """Refuses a run that plasticity cannot be measured against, before any long work."""
        run, evaluation = self.run, self.plan.evaluation
        if not baseline.plan.is_finetuning:
            strategy = baseline.plan.method_names[1]
            raise UserError(
                f"--baseline must be a finetune run, but {printable(baseline.path)} is {strategy}."
            )
        if baseline.tasks != run.tasks:
            raise UserError(
                f"{printable(baseline.path)} has other tasks than {printable(run.path)}. "
                "Choose a baseline with the same data, scenario and seed."
            )
        rows = range(len(run.stages))
        if evaluation.transfer or evaluation.tasks or evaluation.encoders != "all" or len(rows) < 2:
            raise UserError(
                "Plasticity needs all the run's own tasks, scored after each of at least two. "
                "Leave --baseline out."
            )
        theirs = baseline.results()
        for name, entry in self._with_plasticity().items():
            twin = theirs.find(entry["settings"])
            if not twin or not all(row in theirs.scored(twin, row) for row in rows):
                raise UserError(
                    f"{printable(baseline.path)} lacks the evaluation {name} after each task. "
                    "Finish that run, and evaluate it with the same flags."
                )

    def add_plasticity(self, baseline: Run) -> None:
        theirs = baseline.results()
        for entry in self._with_plasticity().values():
            if is_sequence(entry) and (twin := theirs.find(entry["settings"])):
                value = metrics.plasticity(entry["accuracy"], theirs.evaluations[twin]["accuracy"])
                entry.setdefault("plasticity", {})[str(paths.absolute(baseline.path))] = value
        self._write()

    def _with_plasticity(self) -> dict[str, formats.Evaluation]:
        """Plasticity is about accuracy on tasks still to come, which have no head yet."""
        ahead = (name for method, name in self.names.items() if method not in ("head", "attention"))
        return {name: self.results.evaluations[name] for name in ahead}

    def _new_store(self, dataset: Dataset, data: DataSettings) -> FeatureStore:
        store = FeatureStore(dataset, data, self.plan.evaluation.batch_size)
        return self._closing.enter_context(store)

    def _add_statistics(self, store: FeatureStore, tasks: Sequence[Task]) -> None:
        """Each encoder's closing loss, and how varied its features of its own task's images are."""
        run = self.run
        for row, task in enumerate(run.encoder_tasks, start=UNTRAINED):
            if self.results.has_features(row) or not run.has_encoder(task):
                continue
            own = run.stages[max(row, 0)] if run.stages else [0]
            images = sample(np.concatenate([tasks[i].train for i in own]), _SAMPLED)
            spread = rank = None
            if len(images) > 1:
                rows = store.features(run.encoder(task), images, self.plan.evaluation.view)
                spread, rank = neighbours.spread(rows), neighbours.effective_rank(rows)
                if task is not None and spread < COLLAPSED:
                    warn_of_collapse(f"after task {task}", spread)
            loss = {} if task is None else {"loss": self._closing_loss(row)}
            self.results.record_features(row, {**loss, "spread": spread, "effective_rank": rank})
            self._write()

    def _closing_loss(self, row: int) -> float | None:
        """The mean of what was logged in the last tenth of the task."""
        steps, losses = self.run.steps[: row + 1], self.run.curves().get("loss", {})
        closing = range(sum(steps) - steps[-1] // 10, sum(steps) + 1)
        return metrics.mean(loss for step, loss in losses.items() if step in closing)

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
                self._write()
                self._evaluator.progress.forget()
                if (mean := metrics.mean(each.get("top1") for each in scores.values())) is not None:
                    means[method] = mean
            for name in (name for name in short if row >= len(entries[name]["rows"])):
                self.results.record(name, row, {}, self.run.stages)  # A row of nulls.
                self._write()
            if means and (not self._recent or row + self._recent >= len(self.run.stages)):
                when = "Before training" if task is None else f"After task {task}"
                words = ", ".join(f"{method} {mean:.1f}%" for method, mean in means.items())
                log.info("%s: %s (mean over the scored tasks)", when, words)

    def _write(self) -> None:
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
        scenario, stages = self.plan.scenario, self.run.stages[: row + 1][-self._recent :]
        is_own = not self.plan.evaluation.transfer
        if row != UNTRAINED and (self._recent or (scenario.is_growing and is_own)):
            wanted = wanted & {i for own in stages for i in own}
        wanted = wanted - self.results.scored(name, row)
        if wanted and scenario.is_growing:  # Stored scores need no data, so they are opened now.
            tasks, dataset = self._evaluator.tasks, self._evaluator.store.dataset
            if len(dataset.classes_of(np.concatenate([task.labelled for task in tasks]))) < 2:
                return set()
            return {i for i in wanted if len(tasks[i].test)}
        return wanted

    @functools.cached_property
    def _scorable(self) -> set[int]:
        evaluation, scenario = self.plan.evaluation, self.plan.scenario
        resplit = evaluation.validation != self.run.plan.evaluation.validation
        if evaluation.transfer or resplit or scenario.kind == "stream":
            classes_of = self._evaluator.store.dataset.classes_of
            tasks = [(len(t.test), classes_of(t.labelled)) for t in self._evaluator.tasks]
        else:
            tasks = [(task["test_images"], task["classes"]) for task in self.run.tasks]
        pooled = {label for _, classes in tasks for label in classes}
        tested = {i for i, (count, classes) in enumerate(tasks) if count and classes}
        # Where a run is compared with its baseline, the summary says what is missing.
        if not tested and self.names and (pooled or not evaluation.compare):
            hint = "To score on a labelled set, give --config.evaluation.transfer.path."
            if pooled and evaluation.split == "test":
                hint = "Try --config.evaluation.split=validation."
            log.warning(
                "There are no labelled %s images, so nothing is scored. %s", evaluation.split, hint
            )
        shared = evaluation.scope == "shared"
        if lone := {i for i in tested if len(pooled if shared else tasks[i][1]) < 2}:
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
        encoder = self.run.encoder(task, evaluator.store.data.image_size)
        if "head" in missing:
            yield "head", {i: self._own_head(encoder, i, task) for i in sorted(missing["head"])}
        if (source := self.plan.evaluation.adapters_from) >= 0 and task is not None:
            encoder = self.run.with_adapters(encoder, self.run.stages[self._row_of(source)][-1])
        for method, scores in evaluator.score(encoder, missing):
            hits = {(method, i): own.pop(HITS) for i, own in scores.items() if HITS in own}
            if task is None:
                self._baseline_hits |= hits
            elif hits and self.plan.evaluation.compare and self.run.has_encoder(None):
                if lacking := {i for _, i in hits.keys() - self._baseline_hits.keys()}:
                    dict(self._score(None, {method: lacking}))  # They are not stored.
                for (_, i), own in hits.items():
                    units = evaluator.store.dataset.units[evaluator.tasks[i].test]
                    scores[i] |= metrics.gain(own, self._baseline_hits[method, i], units)
            yield method, scores

    def _own_head(self, encoder: Encoder, index: int, after: int | None) -> dict[str, float]:
        stored_at, task = self.run.stages[self._row_of(index)][-1], self._evaluator.tasks[index]
        model, classes = self.run.attach(encoder.model, stored_at)
        score = functools.partial(self._evaluator.with_head, model, classes, task)
        values = score(task.test)
        if stored_at == after:
            values["train_loss"] = score(task.train)["loss"]
        return values

    def _open(self, method: str) -> str:
        """An evaluation is named after its method, and after how it differs from the run's own."""
        evaluation = self.plan.evaluation
        ours = schema.flatten(dataclasses.asdict(evaluation))
        own = schema.flatten(dataclasses.asdict(self.run.plan.evaluation))
        settings = {k: v for k, v in ours.items() if k.startswith(evaluation.bearing_on(method))}
        if "tasks" in settings:  # A list, as JSON will give it back.
            settings["tasks"] = [] if evaluation.transfer else sorted(set(evaluation.tasks))
            own["tasks"] = [] if evaluation.transfer else sorted(set(own["tasks"]))
        named = settings if method == "attention" else {**settings, "pixels": evaluation.pixels}
        changes = [f"{k}={v}".replace(" ", "") for k, v in named.items() if v != own[k]]
        tasks = None
        if evaluation.transfer:
            dataset, [task] = self._evaluator.store.dataset, self._evaluator.tasks
            changes.insert(0, f"transfer={task.name}")
            settings["transfer"] = dataset.fingerprint(task.images)
            hosts.require_same(settings["transfer"], "data to transfer to")
            counts = {"train_images": len(task.labelled), "test_images": len(task.test)}
            tasks = [{"name": task.name, **counts}]
        name = f"{method}:{','.join(changes)}" if changes else method
        return self.results.open(name, {"method": method, **settings}, tasks)

    def _warn_if_guarded_by(self, path: str, task: Task) -> None:
        """The guard leaves out only a set's test images, and folds take in the others."""
        used = {each for plan in self.run.plans(self.run.plan) for each in plan.guard.path}
        if task.folds is not None and paths.absolute(path) in map(paths.absolute, used):
            log.warning(
                "The guard chose which updates to keep by these images, so their score may be too "
                "high. For a fair one, give labelled images that are not in guard.path."
            )

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        plan, store, tasks = self.plan, self._store, self._tasks
        data = dataclasses.replace(plan.data, image_size=plan.evaluation_size)
        if plan.evaluation.transfer:
            data, dataset, tasks = transfer_data(plan, data, resume.trained_images(self.run, plan))
            self._warn_if_guarded_by(plan.evaluation.transfer.path, tasks[0])
        elif store:
            dataset = store.dataset
        else:
            if plan.evaluation.validation > self.run.plan.evaluation.validation:
                log.warning(
                    "The encoder was trained on these validation images. Only the probes were not."
                )
            dataset, tasks = resume.own_data(self.run, plan)
        if not store or store.dataset is not dataset or store.data != data:
            store = self._new_store(dataset, data)
        progress = Progress(self.run.path / formats.SCORING, plan.checkpoint)
        return Evaluator(
            plan.evaluation, store, tasks, plan.seed, progress, plan.train.micro_batches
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
    plan: Plan, data: DataSettings, trained: Sequence[stream.Member], quietly: bool = False
) -> tuple[DataSettings, Dataset, list[Task]]:
    """The other data set as a single task, prepared for the encoder as its own data were.

    Where it has no split, the quick probes are cross-validated, so that every image counts. What
    the encoder was `trained` on is not scored.
    """
    evaluation, transfer = plan.evaluation, plan.evaluation.transfer
    data = data.for_other_images(transfer.name or "folder", transfer.path)
    if data.name in readers.TIGHTLY_CROPPED:
        data = dataclasses.replace(data, canvas_scale=1.0, test_crop=1.0)
    trains = evaluation.protocol == "paper" or "finetune" in evaluation.methods
    if not (trains or evaluation.validation):
        data = dataclasses.replace(data, test_fraction=0)
    domains = [transfer.domain] if transfer.domain else []
    dataset = readers.load(data, domains, key="evaluation.transfer.path", quietly=quietly)
    if not dataset.classes:
        raise UserError(
            f"evaluation.transfer.path needs labels to score with, but it names {dataset.origin}. "
            "Give a folder of class folders, or a manifest with labels."
        )
    [task] = Scenario("auto", num_tasks=1).tasks(dataset, plan.seed, evaluation.validation)
    if not (len(task.test) or data.test_fraction):
        own = folds(dataset.labels[task.labelled], dataset.units[task.labelled])
        task = dataclasses.replace(task, test=task.labelled[own >= 0], folds=own)
    seen = [*stream.known_sides(dataset, trained)] if trained else []
    is_seen = np.isin(dataset.units[task.test], seen)
    words = f"Of the test images in {dataset.origin}, the run has trained on"
    if len(is_seen) and is_seen.all():
        raise UserError(
            f"{words} all {len(is_seen):,}, or on their copies or groups, so none can be scored."
            "\nGive evaluation.transfer.path labelled images that are not among the run's data. "
            "If their groups only have the same names, rename those."
        )
    if is_seen.any() and not quietly:
        log.warning("%s %d of %d. Those are not scored.", words, is_seen.sum(), len(is_seen))
    name = "/".join([transfer.name or paths.absolute(transfer.path).name, *domains])
    return data, dataset, [dataclasses.replace(task, name=name, test=task.test[~is_seen])]
