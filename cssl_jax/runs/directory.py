"""A run's directory: what it holds. docs/runs.md describes the files."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from cssl_jax.config.plan import Plan, resolve
from cssl_jax.data import Dataset
from cssl_jax.errors import UserError
from cssl_jax.models import ADAPTERS, MLP, Model
from cssl_jax.models.weights import torch_names, weight_files
from cssl_jax.runs import provenance
from cssl_jax.runs.results import Results
from cssl_jax.system import formats, hosts, locks, paths
from cssl_jax.system.formats import ENCODERS, HEADS, TaskRecord, weights_name
from cssl_jax.system.shared_folder import SharedFolder
from cssl_jax.training import checkpoints, metrics_log


@contextlib.contextmanager
def lock(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        hosts.from_first(lambda: held.enter_context(locks.lock(path)))
        yield


@dataclasses.dataclass(frozen=True)
class Run:
    """Its config and its tasks are read once. Writing either gives another `Run`."""

    path: Path
    plan: Plan

    @classmethod
    def find(cls, path: Path) -> Self | None:
        if not (files := SharedFolder(path)).has(formats.CONFIG):
            return None
        stored = files.read_json(formats.CONFIG)
        plan = resolve(stored["config"], stored.get("own_methods", {}))
        if plan.train.precision == "auto":  # The first release stored that as it was given.
            plan = plan.with_precision(provenance.precision(files) or plan.train.applied_precision)
        return cls(path, plan)

    @classmethod
    def open(cls, path: Path) -> Self:
        if run := cls.find(path):
            return run
        raise UserError(f"{path} is not a run: it has no config.json. Give a run's --workdir.")

    @classmethod
    def write(cls, path: Path, plan: Plan) -> Self:
        config, own = plan.to_dict(), plan.own_methods
        # Absolute, so that `evaluate` finds the data from any directory.
        for section in config["data"], config["evaluation"]["transfer"]:
            section["path"] = section["path"] and str(paths.absolute(section["path"]))
        SharedFolder(path).write_json(formats.CONFIG, {"config": config, "own_methods": own})
        return cls(path, resolve(config, own))

    def with_tasks(self, dataset: Dataset, tasks: list[TaskRecord]) -> Self:
        record = {"origin": dataset.origin, "classes": dataset.classes, "tasks": tasks}
        self.files.write_json(formats.TASKS, record)
        return dataclasses.replace(self)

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

    @property
    def steps(self) -> list[int]:
        """Of each stage."""
        counts = (sum(self.tasks[i]["train_images"] for i in stage) for stage in self.stages)
        return [self.plan.steps(count) for count in counts]

    @property
    def trained_images(self) -> int:
        return sum(self.tasks[i]["train_images"] for stage in self.stages for i in stage)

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
        return bool(saved) or trained or (not self.plan.train.epochs and self.has_encoder(None))

    def is_finished(self) -> bool:
        """Whether all training is done. Scores may still be missing."""
        return self.has_encoder(self.encoder_tasks[-1])

    def trained_stages(self) -> int:
        """Up to the last stored encoder. Earlier ones may have been deleted."""
        stored, tasks = self.files.names(ENCODERS), enumerate(self.encoder_tasks)
        return max((n for n, task in tasks if weights_name(task) in stored), default=0)

    def positions(self) -> list[checkpoints.Position]:
        found = hosts.from_first(lambda: checkpoints.positions(self.path / formats.CHECKPOINTS))
        return [checkpoints.Position(*at) for at in found]

    def curves(self) -> dict[str, dict[int, float]]:
        """Each logged metric, by the run's step."""
        found: dict[str, dict[int, float]] = {}
        for row in hosts.from_first(lambda: metrics_log.read(self.path)):
            for name in (name for name in row if name != "step"):
                found.setdefault(name, {})[row["step"]] = row[name]
        return found

    def results(self) -> Results:
        """Scores can be computed again from the encoders, so the file may have been deleted."""
        has_file = self.files.has(formats.RESULTS)
        results = Results(self.files.read_json(formats.RESULTS) if has_file else None)
        results.set_tasks(self.tasks)
        return results

    def write_results(self, results: Results) -> None:
        self.files.remove(formats.REPORT)  # It shows the results so far.
        self.files.write_json(formats.RESULTS, results.content)

    def has_encoder(self, task: int | None) -> bool:
        return self.files.has(f"{ENCODERS}/{weights_name(task)}")

    def write_encoder(self, task: int | None, model: Model, own: dict[str, Any]) -> None:
        """With `own`, the arrays that belong to that task alone."""
        if own:
            self.files.write(f"{HEADS}/{weights_name(task)}", weight_files.to_bytes(own))
        encoder = weight_files.tensors_of(model)
        self.files.write(f"{ENCODERS}/{weights_name(task)}", weight_files.to_bytes(encoder))

    def encoder(self, task: int | None, image_size: int | None = None) -> Model:
        module = self.plan.encoder.build(image_size or self.plan.data.image_size)
        return weight_files.encoder_from(module, self._tensors(ENCODERS, task))

    def attach(self, encoder: Model, task: int) -> tuple[Model, np.ndarray]:
        """Any of the run's encoders with one task's head and adapters, and the head's classes."""
        tensors, model = self._tensors(HEADS, task), encoder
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
