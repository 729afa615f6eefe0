"""The contents of `results.json`. docs/reference.md describes the format."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from cssl_jax.evaluation import metrics
from cssl_jax.system import formats
from cssl_jax.system.formats import Evaluation, TaskRecord, Verdict

UNTRAINED = -1  # In place of a row's index.
Metrics = dict[str, Any]  # Of one task: `top1`, `top5`, `loss`, ...
Scores = dict[int, Metrics]  # By task.


class Results:
    """Evaluations by name, and what was measured without labels."""

    def __init__(self, content: dict[str, Any] | None = None) -> None:
        self.content = content or {"tasks": [], "evaluations": {}}
        self.evaluations: dict[str, Evaluation] = self.content["evaluations"]

    def as_stored(self) -> dict[str, Any]:
        return {"format_version": formats.VERSION, **self.content}

    @property
    def rows(self) -> int:
        lengths = [len(entry["accuracy"]) for entry in self.evaluations.values()]
        return max([len(self.features) - 1, *lengths])

    @property
    def features(self) -> list[dict[str, float | None]]:
        """The statistics of the first encoder and of each later one so far. Some may be empty."""
        stored = self.content.get("features") or {"untrained": None, "trained": []}
        return [each or {} for each in (stored["untrained"], *stored["trained"])]

    def has_features(self, row: int) -> bool:
        return bool(self.features[0]) if row == UNTRAINED else row + 1 < len(self.features)

    def record_features(self, row: int, values: dict[str, float | None]) -> None:
        features = self.content.setdefault("features", {"untrained": None, "trained": []})
        if row == UNTRAINED:
            features["untrained"] = values
        else:
            features["trained"] += [None] * (row - len(features["trained"])) + [values]

    def set_tasks(self, records: Sequence[TaskRecord], kept: int | None = None) -> None:
        """The tasks as they are now. Only the first `kept`, or those that agree, keep scores."""
        shown = ("name", "train_images", "test_images", "held_out")
        tasks = [{key: value for key, value in task.items() if key in shown} for task in records]
        kept = agreeing(self.content["tasks"], tasks) if kept is None else kept
        self.content["tasks"] = tasks
        for entry in (each for each in self.evaluations.values() if "tasks" not in each):
            for untrained, trained in _tables(entry).values():
                for line in untrained, *trained:
                    line[kept:] = [None] * (len(tasks) - kept)

    def forget_tasks(self, relabelled: Sequence[int], available: Sequence[int]) -> None:
        """Removes the scores that the labels of some tasks bear on, so that they are made again."""
        for entry in (each for each in self.evaluations.values() if "tasks" not in each):
            tasks = available if entry["settings"].get("scope") == "shared" else relabelled
            for untrained, trained in _tables(entry).values():
                for line in untrained, *trained:
                    line[:] = [None if i in tasks else value for i, value in enumerate(line)]

    def forget_baseline(self, tasks: Sequence[int]) -> None:
        """Of probes that all tasks share, which a new task's labels change."""
        for entry in self.evaluations.values():
            if "tasks" not in entry and entry["settings"].get("scope") == "shared":
                for line, _ in _tables(entry).values():
                    line[:] = [None if i in tasks else value for i, value in enumerate(line)]

    def set_history(self, verdicts: Mapping[int, Verdict], changes: Mapping[int, Any]) -> None:
        listed = [{"from_task": stage, "keys": keys} for stage, keys in changes.items()]
        for key, values in ("verdicts", [*verdicts.values()]), ("changes", listed):
            self.content.pop(key, None)
            self.content |= {key: values} if values else {}

    def forget_from(self, row: int, stages: Sequence[Sequence[int]]) -> None:
        del self.content.get("features", {}).get("trained", [])[row:]
        for name, entry in self.evaluations.items():
            for _, trained in _tables(entry).values():
                del trained[row:]
            entry.pop("backward_transfer", None)
            entry.pop("stability", None)
            entry.pop("plasticity", None)
            self.record(name, UNTRAINED, {}, stages)

    def find(self, settings: dict[str, Any]) -> str | None:
        return next((n for n, e in self.evaluations.items() if e["settings"] == settings), None)

    def open(self, name: str, settings: dict[str, Any], tasks: list[dict] | None = None) -> str:
        """The name of the evaluation with these settings, made if new. Transfer has own `tasks`."""
        if found := self.find(settings):
            return found
        names = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
        name = next(each for each in names if each not in self.evaluations)
        self.evaluations[name] = {
            "settings": settings,
            "rows": [],
            "untrained": [None] * len(tasks or self.content["tasks"]),
            "accuracy": [],
            "final": None,
            "also": {},
        }
        if tasks:
            self.evaluations[name]["tasks"] = tasks
        return name

    def scored(self, name: str, row: int) -> set[int]:
        """The tasks that have a score in this row."""
        lines = [
            line
            for untrained, trained in _tables(self.evaluations[name]).values()
            for line in ([untrained] if row == UNTRAINED else trained[row : row + 1])
        ]
        return {i for line in lines for i, value in enumerate(line) if value is not None}

    def record(self, name: str, row: int, scores: Scores, stages: Sequence[Sequence[int]]) -> None:
        """Enters the scores of the encoder after `stages[row]`, and renews the summaries."""
        entry = self.evaluations[name]
        accuracy, count = entry["accuracy"], len(entry["untrained"])
        for metric in (f for values in scores.values() for f in values if f != "top1"):
            entry["also"].setdefault(metric, {"untrained": [None] * count, "trained": []})
        if row >= len(accuracy):
            entry.pop("plasticity", None)  # It is of a stream's fewer tasks.
        rows = max(row + 1, len(accuracy))
        for metric, (untrained, trained) in _tables(entry).items():
            trained.extend([[None] * count for _ in range(len(trained), rows)])
            line = untrained if row == UNTRAINED else trained[row]
            for task, values in scores.items():
                line[task] = values.get(metric)

        entry["rows"] = [[i for stage in stages[: t + 1] for i in stage] for t in range(rows)]
        entry["final"] = mean_over_trained(entry, accuracy[-1]) if accuracy else None
        if is_sequence(entry):
            entry["backward_transfer"] = metrics.backward_transfer(accuracy)
            entry["stability"] = metrics.stability(accuracy)


def agreeing(stored: Sequence[Any], found: Sequence[Any]) -> int:
    """How many of the first tasks are the same."""
    pairs = enumerate(zip(stored, found, strict=False))
    return next((i for i, (old, new) in pairs if old != new), min(len(stored), len(found)))


def _tables(entry: Evaluation) -> dict[str, tuple[list, list[list]]]:
    """For each metric, its line before training and its lines after."""
    also = {name: (table["untrained"], table["trained"]) for name, table in entry["also"].items()}
    return {"top1": (entry["untrained"], entry["accuracy"]), **also}


def is_sequence(entry: Evaluation) -> bool:
    """Whether the evaluation scores the run's own tasks, after more than one of them."""
    return "tasks" not in entry and len(entry["rows"]) > 1


def averaged_tasks(entry: Evaluation) -> list[int]:
    """Those that the last scored encoder was trained and scored on. Others may be gone."""
    if "tasks" in entry or not entry["rows"]:
        return list(range(len(entry["untrained"])))
    trained = entry["rows"][-1]
    scored = ([i for i in trained if row[i] is not None] for row in reversed(entry["accuracy"]))
    return next(filter(None, scored), trained)


def mean_over_trained(entry: Evaluation, row: Sequence[float | None]) -> float | None:
    """A row's mean over the same tasks as the last row's, so that the two can be compared."""
    return metrics.mean(row[i] for i in averaged_tasks(entry))
