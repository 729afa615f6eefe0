"""Scores a run's stored encoders, and adds what is missing to its results."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np

from cssl_jax.config import keys
from cssl_jax.config.plan import Plan
from cssl_jax.data import sources
from cssl_jax.data.dataset import Dataset, DataSettings
from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Scenario, Task
from cssl_jax.data.views import Views
from cssl_jax.errors import UserError
from cssl_jax.evaluation import metrics
from cssl_jax.evaluation.evaluator import Evaluator, Scores
from cssl_jax.models.model import Model
from cssl_jax.results import UNTRAINED
from cssl_jax.run_directory import RunDirectory

log = logging.getLogger(__name__)


class Scorer:
    """The evaluations that `plan` asks for. Without a `loader`, data are opened only if needed."""

    def __init__(self, run: RunDirectory, plan: Plan, loader: Loader | None = None) -> None:
        self._run, self._plan, self._loader = run, plan, loader
        self._closing = contextlib.ExitStack()
        self._stages = run.stages()
        self._check_numbers()
        self.results = run.results()
        self.names: dict[str, str] = {m: self._open(m) for m in plan.evaluation.methods}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    def catch_up(self) -> dict[str, float]:
        """Scores the stored encoders that lack a score. Returns the last new mean accuracies."""
        means: dict[str, float] = {}
        for row in self._rows():
            task = None if row == UNTRAINED else self._stages[row][-1]
            missing = {method: self._missing(method, row) for method in self.names}
            missing = {method: tasks for method, tasks in missing.items() if tasks}
            if not missing or not self._run.encoder_file(task).exists():
                continue
            means = {}
            for method, scores in self._score(task, missing):
                self.results.record(self.names[method], row, scores, self._stages)
                self._run.write_results(self.results)
                if (mean := metrics.mean(each.get("top1") for each in scores.values())) is not None:
                    means[method] = mean
            if means:
                when = "Before training" if task is None else f"After task {task}"
                words = ", ".join(f"{method} {mean:.1f}%" for method, mean in means.items())
                log.info("%s: %s (mean over the scored tasks)", when, words)
        return {f"accuracy/{self.names[method]}": mean for method, mean in means.items()}

    def _rows(self) -> list[int]:
        evaluation, rows = self._plan.evaluation, list(range(UNTRAINED, len(self._stages)))
        chosen = {"all": rows, "first_and_last": rows[1:2] + rows[-1:], "last": rows[-1:]}
        if evaluation.adapters_from < 0:
            return chosen[evaluation.encoders]
        return [
            r for r in chosen[evaluation.encoders] if r >= self._row_of(evaluation.adapters_from)
        ]

    def _row_of(self, task: int) -> int:
        """The row that trains a task. For one that is never trained, a row past the last."""
        return next((r for r, stage in enumerate(self._stages) if task in stage), len(self._stages))

    def _missing(self, method: str, row: int) -> set[int]:
        name, wanted = self.names[method], self._scorable
        if method == "head":
            wanted = {i for i in wanted if self._row_of(i) <= row}
        elif chosen := self.results.evaluations[name]["settings"]["tasks"]:
            wanted = wanted & set(chosen)
        return wanted - self.results.scored(name, row)

    @functools.cached_property
    def _scorable(self) -> set[int]:
        evaluation = self._plan.evaluation
        if evaluation.transfer or evaluation.validation != self._run.plan().evaluation.validation:
            counts = [len(task.test) for task in self._evaluator.tasks]
        else:
            counts = [task["test_images"] for task in self._run.tasks()]
        if not any(counts):
            hint = " Try --config.evaluation.split=validation." * (evaluation.split == "test")
            log.warning("There are no %s images, so nothing is scored.%s", evaluation.split, hint)
        return {i for i, count in enumerate(counts) if count}

    def _score(
        self, task: int | None, missing: dict[str, set[int]]
    ) -> Iterator[tuple[str, Scores]]:
        """The scores of the encoder after `task`, by the methods and on the tasks in `missing`."""
        evaluator = self._evaluator
        encoder = self._run.encoder(task, evaluator.views.data.image_size)
        if "head" in missing:
            yield "head", {i: self._own_head(encoder, i, task) for i in sorted(missing["head"])}
        if (source := self._plan.evaluation.adapters_from) >= 0:
            encoder, _ = self._run.attach(encoder, self._stages[self._row_of(source)][-1])
        yield from evaluator.score(encoder, missing)

    def _own_head(self, encoder: Model, index: int, after: int | None) -> dict[str, float]:
        stored_at, task = self._stages[self._row_of(index)][-1], self._evaluator.tasks[index]
        model, classes = self._run.attach(encoder, stored_at)
        score = functools.partial(self._evaluator.with_head, model, classes, task)
        figures = score(task.test)
        if stored_at == after:
            figures["train_loss"] = score(task.train)["loss"]
        return figures

    def _check_numbers(self) -> None:
        evaluation, count = self._plan.evaluation, len(self._run.tasks())
        if max(evaluation.tasks, default=0) >= count:
            raise UserError(
                f"evaluation.tasks names task {max(evaluation.tasks)}, but the tasks are 0 to "
                f"{count - 1}. Choose among those, or leave it empty for all."
            )
        if (source := evaluation.adapters_from) >= 0 and self._row_of(source) == len(self._stages):
            raise UserError(f"evaluation.adapters_from is {source}. Name a task that is trained.")

    def _open(self, method: str) -> str:
        """An evaluation is named after its method, and after how it differs from the run's own."""
        evaluation = self._plan.evaluation
        ours, own = (
            keys.flatten(dataclasses.asdict(each))
            for each in (evaluation, self._run.plan().evaluation)
        )
        settings = {k: v for k, v in ours.items() if k.startswith(evaluation.bearing_on(method))}
        if "tasks" in settings:  # A list, as JSON will give it back.
            settings["tasks"] = [] if evaluation.transfer else sorted(set(evaluation.tasks))
            own["tasks"] = [] if evaluation.transfer else sorted(set(own["tasks"]))
        changes = [f"{k}={v}".replace(" ", "") for k, v in settings.items() if v != own[k]]
        tasks = None
        if evaluation.transfer:
            dataset, [task] = self._evaluator.loader.dataset, self._evaluator.tasks
            changes.insert(0, f"transfer={task.name}")
            settings["transfer"] = dataset.fingerprint(np.concatenate([task.labelled, task.test]))
            counts = {"train_images": len(task.labelled), "test_images": len(task.test)}
            tasks = [{"name": task.name, **counts}]
        name = f"{method}:{','.join(changes)}" if changes else method
        return self.results.open(name, {"method": method, **settings}, tasks)

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        plan, loader = self._plan, self._loader
        data = dataclasses.replace(plan.data, image_size=plan.evaluation_size)
        if plan.evaluation.transfer:
            data, dataset, tasks = _transfer_data(plan, data)
        else:
            dataset = loader.dataset if loader else self._own_data()
            tasks = plan.scenario.tasks(dataset, plan.seed, plan.evaluation.validation)
        if loader is None or loader.dataset is not dataset or data != plan.data:
            loader = self._closing.enter_context(Loader(dataset, data))
        return Evaluator(plan.evaluation, Views(data, plan.augment), loader, tasks, plan.seed)

    def _own_data(self) -> Dataset:
        plan, trained = self._plan, self._run.plan().evaluation
        dataset = sources.load(plan.data, plan.scenario.domains)
        self._run.check_data(dataset, plan.scenario.tasks(dataset, plan.seed, trained.validation))
        if plan.evaluation.validation > trained.validation:
            log.warning(
                "The encoder was trained on these validation images. Only the probes were not."
            )
        return dataset


def _transfer_data(plan: Plan, data: DataSettings) -> tuple[DataSettings, Dataset, list[Task]]:
    """The other data set as a single task, prepared for the encoder as its own data were."""
    transfer = plan.evaluation.transfer
    data = dataclasses.replace(data, name=transfer.name or "folder", path=transfer.path)
    if data.name in sources.TIGHTLY_CROPPED:
        data = dataclasses.replace(data, canvas_scale=1.0, test_crop=1.0)
    domains = [transfer.domain] if transfer.domain else []
    dataset = sources.load(data, domains, key="evaluation.transfer.path")
    [task] = Scenario(num_tasks=1).tasks(dataset, plan.seed, plan.evaluation.validation)
    name = "/".join([transfer.name or Path(transfer.path).resolve().name, *domains])
    return data, dataset, [dataclasses.replace(task, name=name)]
