"""A run's directory: what it holds, and who may write to it. docs/runs.md describes the files."""

import contextlib
import dataclasses
import fcntl
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cssl_jax import events, storage
from cssl_jax.config import keys
from cssl_jax.config.plan import Plan, resolve
from cssl_jax.data import sources
from cssl_jax.data.dataset import Dataset
from cssl_jax.data.scenarios import Task
from cssl_jax.errors import UserError, some
from cssl_jax.learner import TrainState
from cssl_jax.models import torch_names, weight_files
from cssl_jax.models.heads import MLP
from cssl_jax.models.model import Model
from cssl_jax.results import Results

_CONTENTS = (
    "config.json",
    "tasks.json",
    "results.json",
    "encoders",
    "heads",
    "checkpoints",
    "tensorboard",
)
# They belong to one task, and are stored apart from the encoder.
_TASK_PARTS = ("head", "adapters")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"

    @property
    def is_run(self) -> bool:
        return (self.path / "config.json").exists()

    @property
    def has_training(self) -> bool:
        """Whether any training would be lost by starting again."""
        saved = any(entry.name.isdigit() for entry in self.checkpoints.glob("*"))
        return saved or any(self.path.glob("encoders/task-*")) or self._is_only_scored

    @property
    def _is_only_scored(self) -> bool:
        """A run without training holds scores, which may have taken as long."""
        return self.encoder_file(None).exists() and self.is_run and not self.plan().train.epochs

    @property
    def last_task(self) -> int | None:
        return max((stage[-1] for stage in self.stages()), default=None)

    @property
    def is_finished(self) -> bool:
        """Whether all training is done. Scores may still be missing."""
        return self.encoder_file(self.last_task).exists()

    def stages(self) -> list[list[int]]:
        return self.plan().stages([task["held_out"] for task in self.tasks()])

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """The system releases this lock when its process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"Another process is using {self.path}. Wait for it, or stop it."
                ) from None
            except OSError:
                pass  # Some network file systems have no locks.
            yield

    def plan(self) -> Plan:
        if not self.is_run:
            raise UserError(
                f"{self.path} is not a run: it has no config.json. Give a run's --workdir."
            )
        return resolve(storage.read_json(self.path / "config.json")["config"])

    def check_plan(self, plan: Plan) -> None:
        """Refuses a directory that holds something else, or training done with other settings."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give a directory as --workdir.")
        if not self.is_run:
            if foreign := [name for name in _CONTENTS if (self.path / name).exists()]:
                raise UserError(
                    f"{self.path} is not a run, and its {some(foreign)} would be overwritten. "
                    "Choose another --workdir."
                )
        elif (changed := keys.differences(self.plan(), plan)) and self.has_training:
            lines = [f"  {key}: {old!r} there, {new!r} now" for key, (old, new) in changed.items()]
            remedy = "Use those settings to go on with it, or another --workdir for a new run."
            raise UserError(
                "\n".join([f"{self.path} was trained with another config:", *lines, remedy])
            )

    def check_data(self, dataset: Dataset, tasks: Sequence[Task]) -> None:
        self._check_tasks(_describe(dataset, tasks), dataset.origin)

    def _check_tasks(self, found: list[dict[str, Any]], origin: str) -> None:
        stored = self.tasks()
        if stored != found:
            pairs = zip(stored, found, strict=False)
            index, (old, new) = next(
                ((i, p) for i, p in enumerate(pairs) if p[0] != p[1]), (0, ({}, {}))
            )
            counts = "{train_images} training and {test_images} test images"
            if not old:
                change = f"it has {len(stored)} tasks, and they give {len(found)}"
            elif counts.format(**old) != counts.format(**new):
                change = (
                    f"task {index} had {counts.format(**old)}, and now has {counts.format(**new)}"
                )
            else:
                change = f"task {index} has other images or classes now"
            raise UserError(
                f"The data in {origin} are not those of {self.path}: {change}.\n"
                "Restore the data, or use another --workdir for a new run. To score this run on "
                "other data, use `evaluate` with --config.evaluation.transfer.path."
            )

    def prepare(self, plan: Plan, dataset: Dataset, tasks: Sequence[Task]) -> None:
        """Makes this the directory of `plan`, keeping any training or scores that still apply."""
        self.check_plan(plan)
        described = _describe(dataset, tasks)
        started = self.encoder_file(None).exists() and not keys.differences(self.plan(), plan)
        if self.has_training or (started and self.tasks() == described):
            self._check_tasks(described, dataset.origin)
            # The run's first evaluations keep their claim to the names `linear` and `knn`.
            self._write_plan(dataclasses.replace(plan, evaluation=self.plan().evaluation))
            return
        for folder in self.tensorboard, self.path / "encoders":
            shutil.rmtree(folder, ignore_errors=True)
        self._write_plan(plan)
        record = {"origin": dataset.origin, "classes": dataset.classes, "tasks": described}
        storage.write_json(self.path / "tasks.json", record)
        self.write_results(self._no_results())

    def data(self, plan: Plan) -> tuple[Dataset, list[Task]]:
        """The run's own data, at `plan.data.path`. A stream's tasks that are gone are empty."""
        dataset = sources.load(plan.data, plan.scenario.domains)
        tasks = plan.scenario.tasks(dataset, plan.seed, self.plan().evaluation.validation)
        self.check_data(dataset, tasks)
        return dataset, tasks

    def curves(self) -> dict[str, dict[int, float]]:
        """Each logged number, by the run's step."""
        curves: dict[str, dict[int, float]] = {}
        for file in sorted(self.tensorboard.glob("events.*")):
            for step, numbers, _ in events.read(file.read_bytes()):
                for name, value in numbers.items():
                    curves.setdefault(name, {})[step] = value
        return curves

    def tasks(self) -> list[dict[str, Any]]:
        return storage.read_json(self.path / "tasks.json")["tasks"]

    def results(self) -> Results:
        """Scores can be computed again from the encoders, so the file may have been deleted."""
        file = self.path / "results.json"
        return Results(storage.read_json(file)) if file.exists() else self._no_results()

    def _no_results(self) -> Results:
        shown = ("name", "train_images", "test_images", "held_out")
        brief = [{key: task[key] for key in shown} for task in self.tasks()]
        return Results({"tasks": brief, "evaluations": {}})

    def write_results(self, results: Results) -> None:
        storage.write_json(self.path / "results.json", results.content)

    def encoder_file(self, task: int | None) -> Path:
        """The encoder as it was after a task, or before any."""
        name = "untrained" if task is None else f"task-{task}"
        return self.path / "encoders" / f"{name}.safetensors"

    def write_encoder(self, task: int | None, state: TrainState) -> None:
        model = state.model
        own = {
            f"{part}.{name}": tensor
            for part in _TASK_PARTS
            if part in model.params
            for name, tensor in torch_names.to_torch(model, part).items()
        }
        if "head" in model.params:
            own["classes"] = np.asarray(state.objective["classes"])
        if own:
            weight_files.write(self._heads_file(task), own)
        weight_files.write(self.encoder_file(task), torch_names.to_torch(model, "encoder"))

    def encoder(self, task: int | None, image_size: int) -> Model:
        module = self.plan().encoder.build(image_size)
        return weight_files.encoder_from(module, weight_files.read(self.encoder_file(task)))

    def attach(self, encoder: Model, task: int) -> tuple[Model, np.ndarray]:
        """Any of the run's encoders with one task's head and adapters, and the head's classes."""
        tensors, model = weight_files.read(self._heads_file(task)), encoder
        classes = tensors.pop("classes", np.array([]))
        if len(classes):
            model = model.add("head", MLP((model.feature_dim, len(classes))), jax.random.key(0))
        if any(name.startswith("adapters.") for name in tensors):
            model = model.with_adapters()
        for part in set(_TASK_PARTS) & model.params.keys():
            own = {n.partition(".")[2]: t for n, t in tensors.items() if n.startswith(f"{part}.")}
            model = torch_names.from_torch(model, part, own)
        return model, classes

    def _heads_file(self, task: int | None) -> Path:
        return self.path / "heads" / self.encoder_file(task).name

    def _write_plan(self, plan: Plan) -> None:
        config = plan.to_dict()
        # Absolute, so that `evaluate` finds the data from any directory.
        for section in config["data"], config["evaluation"]["transfer"]:
            section["path"] = section["path"] and str(Path(section["path"]).expanduser().resolve())
        storage.write_json(self.path / "config.json", {"config": config})


def _describe(dataset: Dataset, tasks: Sequence[Task]) -> list[dict[str, Any]]:
    return [
        {
            "name": task.name,
            "classes": dataset.classes_of(task.labelled),
            "train_images": len(task.train),
            "test_images": len(task.test),
            "held_out": task.held_out,
            "fingerprint": dataset.fingerprint(task.images),
        }
        for task in tasks
    ]
