"""A run's directory: what it holds. docs/runs.md describes the files."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from cssl_jax import checkpoints, events, hosts, locks, paths, task_list
from cssl_jax.config.plan import Plan, resolve
from cssl_jax.data import sources
from cssl_jax.data.dataset import Dataset
from cssl_jax.data.scenarios import Task
from cssl_jax.data.streams import Past
from cssl_jax.errors import UserError
from cssl_jax.learner import TrainState
from cssl_jax.models import torch_names, weight_files
from cssl_jax.models.heads import MLP
from cssl_jax.models.model import Model
from cssl_jax.results import Results
from cssl_jax.shared_folder import SharedFolder

REPORT = "report.html"
_MADE_ANEW = ("encoders", "heads", "tensorboard", "provenance.json", REPORT)
CONTENTS = ("config.json", "tasks.json", "results.json", "checkpoints", *_MADE_ANEW)
# They belong to one task, and are stored apart from the encoder.
_TASK_PARTS = ("head", "adapters")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = SharedFolder(path)
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"

    @property
    def is_run(self) -> bool:
        return self.files.has("config.json")

    @property
    def has_training(self) -> bool:
        """Whether any training would be lost by starting again."""
        saved = hosts.from_first(lambda: bool(checkpoints.numbers(self.checkpoints)))
        trained = any(name.startswith("task-") for name in self.files.names("encoders"))
        return saved or trained or self._is_only_scored

    @property
    def _is_only_scored(self) -> bool:
        """A run without training holds scores, which may have taken as long."""
        return self.has_encoder(None) and self.is_run and not self.plan().train.epochs

    @property
    def last_task(self) -> int | None:
        return max((stage[-1] for stage in self.stages()), default=None)

    @property
    def is_finished(self) -> bool:
        """Whether all training is done. Scores may still be missing."""
        return self.has_encoder(self.last_task)

    def stages(self) -> list[list[int]]:
        return self.plan().stages([task["held_out"] for task in self.tasks()])

    def steps(self) -> list[int]:
        """Of each stage."""
        train, counts = self.plan().train, [task["train_images"] for task in self.tasks()]
        return [train.steps(sum(counts[i] for i in stage)) for stage in self.stages()]

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            hosts.from_first(lambda: held.enter_context(locks.lock(self.path)))
            yield

    def plan(self) -> Plan:
        if not self.is_run:
            raise UserError(
                f"{self.path} is not a run: it has no config.json. Give a run's --workdir."
            )
        stored = self.files.read_json("config.json")
        return resolve(stored["config"], stored.get("own_methods", {}))

    def start_anew(self, plan: Plan, dataset: Dataset, tasks: list[task_list.Record]) -> None:
        for name in _MADE_ANEW:
            self.files.remove(name)
        self.write_plan(plan)
        self.write_tasks(dataset, tasks)
        self.write_results(self._no_results())

    def data(self, plan: Plan) -> tuple[Dataset, list[Task]]:
        """The run's own data at `plan.data.path`, with the validation images that `plan` asks for.

        A stream's task is empty where it is gone, or has changed before its training ended.
        """
        record, past = self.files.read_json("tasks.json"), None
        stored, trained = record["tasks"], self.plan().evaluation.validation
        if plan.scenario.kind == "stream":
            past = Past([task["name"] for task in stored], record["classes"])
        dataset = sources.load(plan.data, plan.scenario.domains, past)
        tasks = plan.scenario.tasks(dataset, plan.seed, plan.evaluation.validation)
        found = task_list.describe(dataset, plan.scenario.tasks(dataset, plan.seed, trained))
        if not past:
            self.refuse(task_list.change(stored, found), dataset)
            return dataset, tasks
        fixed = sum(map(len, self.stages()[: self.trained_stages()]))
        found = task_list.with_the_gone(stored, found, fixed)
        self.refuse(task_list.change(stored[:fixed], found[:fixed]), dataset)
        none = np.zeros(0, int)
        return dataset, [
            task if old == new else Task(task.name, none, none, none)
            for task, old, new in zip(tasks, stored, found, strict=False)
        ]

    def refuse(self, change: str | None, dataset: Dataset, remedy: str = "") -> None:
        """Raises if there is a `change` between the data and the run's record of them."""
        remedy = remedy or (
            "Restore the data, or use another --workdir for a new run. To score this run on other "
            "data, use `evaluate` with --config.evaluation.transfer.path."
        )
        if change:
            raise UserError(
                f"The data in {dataset.origin} are not those of {self.path}: {change}.\n{remedy}"
            )

    def trained_stages(self) -> int:
        """Up to the last stored encoder. Earlier ones may have been deleted."""
        stored, stages = self.files.names("encoders"), enumerate(self.stages(), start=1)
        return max((n for n, stage in stages if _file_name(stage[-1]) in stored), default=0)

    def positions(self) -> list[checkpoints.Position]:
        found = hosts.from_first(
            lambda: [dataclasses.astuple(at) for at in checkpoints.positions(self.checkpoints)]
        )
        return [checkpoints.Position(*at) for at in found]

    def forget_from(self, row: int, results: Results) -> None:
        """Removes what came of the stages from `row` on, which are about to be trained again."""
        stages = self.stages()
        if max(self.trained_stages(), results.rows) > row:
            for stage in reversed(stages[row:]):
                self.files.remove(f"encoders/{_file_name(stage[-1])}")
            results.forget_from(row, stages)
            self.write_results(results)

    def curves(self) -> dict[str, dict[int, float]]:
        """Each logged number, by the run's step."""
        return events.curves(hosts.from_first(lambda: events.read_all(self.tensorboard)))

    def tasks(self) -> list[task_list.Record]:
        return self.files.read_json("tasks.json")["tasks"]

    def results(self) -> Results:
        """Scores can be computed again from the encoders, so the file may have been deleted."""
        if not self.files.has("results.json"):
            return self._no_results()
        results, tasks = (
            Results(self.files.read_json("results.json")),
            task_list.brief(self.tasks()),
        )
        results.set_tasks(tasks, task_list.agreeing(results.content["tasks"], tasks))
        return results

    def _no_results(self) -> Results:
        return Results({"tasks": task_list.brief(self.tasks()), "evaluations": {}})

    def write_results(self, results: Results) -> None:
        self.files.remove(REPORT)  # It shows the results so far.
        self.files.write_json("results.json", results.content)

    def encoder_file(self, task: int | None) -> Path:
        """The encoder as it was after a task, or before any."""
        return self.path / "encoders" / _file_name(task)

    def has_encoder(self, task: int | None) -> bool:
        return self.files.has(f"encoders/{_file_name(task)}")

    def write_encoder(self, task: int | None, state: TrainState) -> None:
        model, name = state.model, _file_name(task)
        own = {
            f"{part}.{name}": tensor
            for part in _TASK_PARTS
            if part in model.params
            for name, tensor in torch_names.to_torch(model, part).items()
        }
        if "head" in model.params and "classes" in (state.objective or {}):
            own["classes"] = np.asarray(state.objective["classes"])
        if own:
            self.files.write(f"heads/{name}", weight_files.to_bytes(own))
        encoder = torch_names.to_torch(model, "encoder")
        self.files.write(f"encoders/{name}", weight_files.to_bytes(encoder))

    def encoder(self, task: int | None, image_size: int) -> Model:
        module = self.plan().encoder.build(image_size)
        return weight_files.encoder_from(module, self._tensors("encoders", task))

    def attach(self, encoder: Model, task: int) -> tuple[Model, np.ndarray]:
        """Any of the run's encoders with one task's head and adapters, and the head's classes."""
        tensors, model = self._tensors("heads", task), encoder
        classes = tensors.pop("classes", np.array([]))
        if len(classes):
            model = model.add("head", MLP((model.feature_dim, len(classes))), jax.random.key(0))
        if any(name.startswith("adapters.") for name in tensors):
            model = model.with_adapters()
        for part in set(_TASK_PARTS) & model.params.keys():
            own = {n.partition(".")[2]: t for n, t in tensors.items() if n.startswith(f"{part}.")}
            model = torch_names.from_torch(model, part, own)
        return model, classes

    def _tensors(self, folder: str, task: int | None) -> dict[str, np.ndarray]:
        name = f"{folder}/{_file_name(task)}"
        return weight_files.from_bytes(self.files.read(name), self.path / name)

    def write_tasks(self, dataset: Dataset, tasks: list[task_list.Record]) -> None:
        record = {"origin": dataset.origin, "classes": dataset.classes, "tasks": tasks}
        self.files.write_json("tasks.json", record)

    def write_plan(self, plan: Plan) -> None:
        config = plan.to_dict()
        # Absolute, so that `evaluate` finds the data from any directory.
        for section in config["data"], config["evaluation"]["transfer"]:
            section["path"] = section["path"] and str(paths.absolute(section["path"]))
        self.files.write_json("config.json", {"config": config, "own_methods": plan.own_methods})


def _file_name(task: int | None) -> str:
    return "untrained.safetensors" if task is None else f"task-{task}.safetensors"
