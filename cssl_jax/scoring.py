"""Scores a run's stored encoders, and adds what is missing to its results."""

import contextlib
import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any, Self

import numpy as np

from cssl_jax.config import keys
from cssl_jax.config.plan import Plan
from cssl_jax.data import scenarios, sources
from cssl_jax.data.dataset import Dataset, DataSettings
from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Scenario, Task
from cssl_jax.data.views import Views
from cssl_jax.errors import UserError
from cssl_jax.evaluation import metrics
from cssl_jax.evaluation.evaluator import EvaluationSettings, Evaluator
from cssl_jax.results import UNTRAINED, is_sequence
from cssl_jax.run_directory import RunDirectory

log = logging.getLogger(__name__)


class Scorer:
    """The evaluations that `plan` asks for. Without a `loader`, data are opened only if needed."""

    def __init__(self, run: RunDirectory, plan: Plan, loader: Loader | None = None) -> None:
        self._run, self._plan, self._loader = run, plan, loader
        self._closing = contextlib.ExitStack()
        self._stages = scenarios.stages([task["held_out"] for task in run.tasks()], plan.joint)
        self.results = run.results()
        self.names: dict[str, str] = {m: self._open(m) for m in plan.evaluation.methods}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._closing.close()

    def catch_up(self) -> dict[str, float]:
        """Scores the stored encoders that lack a score. Returns the last new mean accuracies."""
        means: dict[str, float] = {}
        rows = range(UNTRAINED, len(self._stages))
        for row in rows if self._plan.evaluation.encoders == "all" else rows[-1:]:
            task = None if row == UNTRAINED else self._stages[row][-1]
            methods = [m for m, name in self.names.items() if not self.results.has(name, row)]
            if not methods or not self._run.encoder_file(task).exists():
                continue
            means = {}
            for method, scores in self._evaluator.score(self._run.encoder(task), methods).items():
                self.results.record(self.names[method], row, scores, self._stages)
                if (mean := metrics.mean(scores.top1)) is not None:
                    means[method] = mean
            self._run.write_results(self.results)
            when = "Before training" if task is None else f"After task {task}"
            words = ", ".join(f"{method} {mean:.1f}%" for method, mean in means.items())
            log.info(
                "%s: %s", when, f"{words} (mean over all tasks)" if means else "no test images"
            )
        return {f"accuracy/{self.names[method]}": mean for method, mean in means.items()}

    def check_baseline(self, baseline: RunDirectory) -> None:
        if (strategy := baseline.plan().strategy_name) != "finetune":
            raise UserError(
                f"--baseline must be a finetune run, but {baseline.path} is {strategy}."
            )
        if baseline.tasks() != self._run.tasks():
            raise UserError(
                f"{baseline.path} has other tasks than {self._run.path}. "
                "Choose a baseline with the same data, scenario and seed."
            )
        if (
            self._plan.evaluation.transfer
            or self._plan.evaluation.encoders == "last"
            or len(self._stages) < 2
        ):
            raise UserError(
                "Plasticity needs the run's own tasks, scored after each of at least two. "
                "Leave --baseline out."
            )
        theirs = baseline.results()
        for name in self.names.values():
            twin = theirs.find(self.results.evaluations[name]["settings"])
            if not twin or not all(theirs.has(twin, row) for row in range(len(self._stages))):
                raise UserError(
                    f"{baseline.path} lacks the evaluation {name} after each task. "
                    "Finish that run, and evaluate it with the same flags."
                )

    def add_plasticity(self, baseline: RunDirectory) -> None:
        theirs = baseline.results()
        for entry in (self.results.evaluations[name] for name in self.names.values()):
            if is_sequence(entry) and (twin := theirs.find(entry["settings"])):
                value = metrics.plasticity(entry["accuracy"], theirs.evaluations[twin]["accuracy"])
                entry.setdefault("plasticity", {})[str(baseline.path.resolve())] = value
        self._run.write_results(self.results)

    def _open(self, method: str) -> str:
        """An evaluation is named after its method, and after how it differs from the run's own."""
        evaluation = self._plan.evaluation
        settings = _bearing_on(method, evaluation)
        own = keys.flatten(dataclasses.asdict(self._run.plan().evaluation))
        changes = [f"{key}={value}" for key, value in settings.items() if value != own[key]]
        tasks = None
        if transfer := evaluation.transfer:
            dataset, [task] = self._evaluator.loader.dataset, self._evaluator.tasks
            size = self._evaluator.views.data.image_size
            changes.insert(0, f"transfer={task.name}" + f"@{size}px" * bool(transfer.image_size))
            images = np.concatenate([task.labelled, task.test])
            settings["transfer"] = {"fingerprint": dataset.fingerprint(images), "image_size": size}
            tasks = [
                {
                    "name": task.name,
                    "train_images": len(task.labelled),
                    "test_images": len(task.test),
                }
            ]
        name = f"{method}:{','.join(changes)}" if changes else method
        return self.results.open(name, {"method": method, **settings}, tasks)

    @functools.cached_property
    def _evaluator(self) -> Evaluator:
        plan, loader = self._plan, self._loader
        if plan.evaluation.transfer:
            data, dataset, tasks = _transfer_data(plan)
        else:
            data, dataset = plan.data, loader.dataset if loader else self._own_data()
            tasks = plan.scenario.tasks(dataset, plan.seed, plan.evaluation.validation)
        if loader is None or loader.dataset is not dataset:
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


def _bearing_on(method: str, evaluation: EvaluationSettings) -> dict[str, Any]:
    """The settings that can change a method's scores, apart from transfer."""
    wanted = ["split", "scope", "label_fraction"]
    if evaluation.split == "validation":
        wanted.append("validation_fraction")
    if method == "knn":
        wanted.append("knn_")
    else:
        wanted += ["protocol", "paper."] if evaluation.protocol == "paper" else ["protocol"]
    flat = keys.flatten(dataclasses.asdict(evaluation))
    return {key: value for key, value in flat.items() if key.startswith(tuple(wanted))}


def _transfer_data(plan: Plan) -> tuple[DataSettings, Dataset, list[Task]]:
    """The other data set as a single task, prepared for the encoder as its own data were."""
    transfer = plan.evaluation.transfer
    data = dataclasses.replace(
        plan.data,
        name=transfer.name or "folder",
        path=transfer.path,
        image_size=transfer.image_size or plan.data.image_size,
    )
    if data.name in sources.TIGHTLY_CROPPED:
        data = dataclasses.replace(data, canvas_scale=1.0, test_crop=1.0)
    domains = [transfer.domain] if transfer.domain else []
    dataset = sources.load(data, domains, key="evaluation.transfer.path")
    [task] = Scenario(num_tasks=1).tasks(dataset, plan.seed, plan.evaluation.validation)
    name = "/".join([transfer.name or Path(transfer.path).resolve().name, *domains])
    return data, dataset, [dataclasses.replace(task, name=name)]
