"""A run's directory: what it holds. docs/runs.md describes the files."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from cssl_jax.config.plan import Plan, resolve
from cssl_jax.data import Dataset
from cssl_jax.data.sources import deliveries
from cssl_jax.errors import UserError, printable, quoted
from cssl_jax.models import ADAPTERS, MLP, Model
from cssl_jax.models.weights import torch_names, weight_files
from cssl_jax.runs import provenance
from cssl_jax.runs.history import History
from cssl_jax.runs.results import Results
from cssl_jax.system import formats, hosts, locks, paths, storage
from cssl_jax.system.formats import ENCODERS, HEADS, TaskRecord, weights_name
from cssl_jax.system.shared_folder import SharedFolder
from cssl_jax.training import checkpoints, metrics_log

log = logging.getLogger(__name__)


@contextlib.contextmanager
def lock(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        hosts.from_first(lambda: held.enter_context(locks.lock(path)))
        yield


@dataclasses.dataclass(frozen=True)
class Run:
    """Its config, tasks and history are read once. New tasks or a new config give another `Run`."""

    path: Path
    plan: Plan

    @classmethod
    def find(cls, path: Path) -> Self | None:
        if not (files := SharedFolder(path)).has(formats.CONFIG):
            return None
        stored = files.read_json(formats.CONFIG)
        stored["config"]["data"].setdefault("reading", 1)
        plan = resolve(stored["config"], stored.get("own_methods", {}))
        if plan.train.precision == "auto":  # The first release stored that as it was given.
            plan = plan.with_precision(provenance.precision(files) or plan.train.applied_precision)
        return cls(path, plan)

    @classmethod
    def open(cls, path: Path) -> Self:
        if run := cls.find(path):
            return run
        raise UserError(
            f"{printable(path)} is not a run: it has no config.json. Give a run's --workdir."
        )

    @classmethod
    def write(cls, path: Path, plan: Plan) -> Self:
        config, own = plan.to_dict(), plan.own_methods
        config["data"]["new_images"] = "ask"  # An answer is for the images that were asked about.
        # Absolute, so that `evaluate` finds the data from any directory.
        for section in config["data"], config["evaluation"]["transfer"]:
            section["path"] = section["path"] and str(paths.absolute(section["path"]))
        SharedFolder(path).write_json(formats.CONFIG, {"config": config, "own_methods": own})
        return cls(path, resolve(config, own))

    def with_tasks(self, dataset: Dataset, tasks: list[TaskRecord]) -> Self:
        for i, task in enumerate(tasks if self.plan.scenario.is_open_ended else ()):
            if not self.files.has(name := _members_name(task)) and np.any(dataset.domains == i):
                lines = [
                    f"{c} {label} {is_test:d}"
                    for c, label, is_test in deliveries.members(dataset, i)
                ]
                self.files.write_json(name, {"images": lines})
        record = {"origin": dataset.origin, "classes": dataset.classes, "tasks": tasks}
        self.files.write_json(formats.TASKS, record)
        return dataclasses.replace(self)

    def members(self, task: int) -> list[deliveries.Member]:
        """The images of a stream's task, if they were stored."""
        if not self.files.has(name := _members_name(self.tasks[task])):
            return []
        lines = (line.rsplit(" ", 2) for line in self.files.read_json(name)["images"])
        return [deliveries.Member(content, int(n), is_test == "1") for content, n, is_test in lines]

    @functools.cached_property
    def history(self) -> History:
        return History.read(self.files)

    @property
    def files(self) -> SharedFolder:
        return SharedFolder(self.path)

    @functools.cached_property
    def _task_file(self) -> dict[str, Any]:
        return self.files.read_json(formats.TASKS)

    @property
    def tasks(self) -> list[TaskRecord]:
        return self._task_file["tasks"]

    @property
    def classes(self) -> list[str]:
        return self._task_file["classes"]

    @functools.cached_property
    def stages(self) -> list[list[int]]:
        return self.plan.stages([task["held_out"] for task in self.tasks])

    @functools.cached_property
    def steps(self) -> list[int]:
        """Of each stage."""
        counts = (sum(self.tasks[i]["train_images"] for i in stage) for stage in self.stages)
        plans = self.history.plans(self.plan, len(self.stages))
        return [*map(Plan.steps, plans, counts, map(len, self.stages))]

    @property
    def trained_images(self) -> int:
        kept = (own for stage, own in enumerate(self.stages) if self.history.fraction(stage))
        return sum(self.tasks[i]["train_images"] for own in kept for i in own)

    @property
    def origin(self) -> str:
        """The data, in words."""
        return self._task_file["origin"]

    @property
    def encoder_tasks(self) -> list[int | None]:
        """The task under which each encoder is stored: the first, then one for each stage."""
        return [None, *(stage[-1] for stage in self.stages)]

    @property
    def encoder_names(self) -> list[str]:
        """The words for each of those."""
        after = ["trained jointly" if s[1:] else f"after task {s[0]}" for s in self.stages]
        return ["pretrained" if self.plan.encoder.init_from else "untrained", *after]

    def has_training(self) -> bool:
        """Whether starting again would lose training, or the scores of a run that has none."""
        saved = hosts.from_first(lambda: checkpoints.numbers(self.path / formats.CHECKPOINTS))
        trained = any(name.startswith("task-") for name in self.files.names(ENCODERS))
        trained = trained or bool(self.history.rollbacks)
        return bool(saved) or trained or (not self.plan.train.epochs and self.has_encoder(None))

    def is_finished(self) -> bool:
        """Whether all training is done. Scores may still be missing."""
        return self.has_encoder(self.encoder_tasks[-1])

    def trained_stages(self) -> int:
        """Up to the last stored encoder. Earlier ones may have been deleted."""
        stored, tasks = self.files.names(ENCODERS), enumerate(self.encoder_tasks)
        count = max((n for n, task in tasks if weights_name(task) in stored), default=0)
        rollback = self.history.unfinished_rollback
        return min(count, rollback["kept"]) if rollback else count

    def current_copy(self) -> int | None:
        """The task whose file has the current encoder. A task that was not kept stores a copy."""
        trained = self.trained_stages()
        same = self.encoder_tasks[self.history.last_kept(trained) + 1 : trained + 1]
        return next(filter(self.has_encoder, same), same[0])

    def begun_stages(self) -> int:
        """Their tasks and keys are fixed."""
        begun = [*(at.task for at in self.positions()), *self.history.skipped]
        return max(self.trained_stages(), 1 + max(begun, default=-1))

    def rollback_command(self, kept: int) -> str:
        to = self.encoder_tasks[kept] if kept else "start"
        return f"cssl-jax rollback {quoted(self.path)} --to={to}"

    def positions(self) -> list[checkpoints.Position]:
        found = hosts.from_first(lambda: checkpoints.positions(self.path / formats.CHECKPOINTS))
        return [checkpoints.Position(*at) for at in found]

    def curves(self) -> dict[str, dict[int, float]]:
        """Each logged metric, by the run's step."""
        found: dict[str, dict[int, float]] = {}
        last = sum(self.steps)  # Later ones were rolled back.
        for row in hosts.from_first(lambda: metrics_log.read(self.path)):
            for name in (name for name in row if name != "step" and row["step"] <= last):
                found.setdefault(name, {})[row["step"]] = row[name]
        return found

    def results(self) -> Results:
        """Scores can be computed again from the encoders, so the file may be gone or damaged."""
        results = Results()
        try:
            if self.files.has(formats.RESULTS):
                results = Results(self.files.read_json(formats.RESULTS))
        except storage.DamagedError:
            log.warning("%s is damaged. `train` scores the run again.", self.path / formats.RESULTS)
        results.set_tasks(self.tasks)
        return results

    def write_results(self, results: Results) -> None:
        self.files.remove(formats.REPORT)  # It shows the results so far.
        results.set_history(self.history.verdicts, self.history.changes)
        self.files.write_json(formats.RESULTS, results.content)

    def has_encoder(self, task: int | None) -> bool:
        return self.files.has(f"{ENCODERS}/{weights_name(task)}")

    def write_encoder(self, task: int | None, model: Model, own: dict[str, Any]) -> None:
        """With `own`, the arrays that belong to that task alone."""
        if own:
            self.files.write(f"{HEADS}/{weights_name(task)}", weight_files.to_bytes(own))
        encoder = weight_files.tensors_of(model)
        self.files.write(f"{ENCODERS}/{weights_name(task)}", weight_files.to_bytes(encoder))

    def write_turned_down(self, task: int, model: Model) -> None:
        content = weight_files.to_bytes(weight_files.tensors_of(model))
        self.files.write(f"{formats.TURNED_DOWN}/{weights_name(task)}", content)

    def encoder(
        self, task: int | None, image_size: int | None = None, folder: str = ENCODERS
    ) -> Model:
        """The one that was current after a task."""
        module = self.plan.encoder.build(image_size or self.plan.data.image_size)
        return weight_files.encoder_from(module, self._tensors(folder, task))

    def attach(self, encoder: Model, task: int, folder: str = HEADS) -> tuple[Model, np.ndarray]:
        """Any of the run's encoders with one task's head and adapters, and the head's classes."""
        tensors, model = self._tensors(folder, task), encoder
        classes = tensors.pop("classes", np.array([]))
        if len(classes):
            model = model.add("head", MLP((model.feature_dim, len(classes))), jax.random.key(0))
        if any(name.startswith(f"{ADAPTERS}.") for name in tensors):
            model = model.with_adapters()
        for part in model.params.keys() - encoder.params.keys():
            own = {n.partition(".")[2]: t for n, t in tensors.items() if n.startswith(f"{part}.")}
            model = torch_names.from_torch(model, part, own)
        return model, classes

    def _tensors(self, folder: str, task: int | None) -> dict[str, np.ndarray]:
        name = f"{folder}/{weights_name(task)}"
        return weight_files.from_bytes(self.files.read(name), self.path / name)


def _members_name(task: TaskRecord) -> str:
    return f"{formats.MEMBERS}/{task['fingerprint']}.json"
