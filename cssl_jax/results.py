"""The contents of `results.json`. docs/runs.md describes the format."""

import itertools
from collections.abc import Sequence
from typing import Any

from cssl_jax import storage
from cssl_jax.evaluation import metrics
from cssl_jax.evaluation.evaluator import Scores

UNTRAINED = -1  # In place of a row's index.


class Results:
    """Evaluations by name, and what was measured without labels."""

    def __init__(self, content: dict[str, Any]) -> None:
        self.content = content
        self.evaluations: dict[str, dict[str, Any]] = content["evaluations"]

    def as_stored(self) -> dict[str, Any]:
        return {"format_version": storage.FORMAT_VERSION, **self.content}

    @property
    def rows(self) -> int:
        lengths = [len(entry["accuracy"]) for entry in self.evaluations.values()]
        return max([len(self.content.get("features", {}).get("trained", [])), *lengths])

    def has_features(self, row: int) -> bool:
        features = self.content.get("features", {"untrained": None, "trained": []})
        return bool(features["untrained"]) if row == UNTRAINED else row < len(features["trained"])

    def record_features(self, row: int, figures: dict[str, float | None]) -> None:
        features = self.content.setdefault("features", {"untrained": None, "trained": []})
        if row == UNTRAINED:
            features["untrained"] = figures
        else:
            features["trained"] += [None] * (row - len(features["trained"])) + [figures]

    def set_tasks(self, tasks: list[dict[str, Any]], kept: int) -> None:
        """A stream's tasks as they are now. Only the first `kept` keep their scores."""
        self.content["tasks"] = tasks
        for entry in (each for each in self.evaluations.values() if "tasks" not in each):
            for untrained, trained in _tables(entry).values():
                for line in untrained, *trained:
                    line[kept:] = [None] * (len(tasks) - kept)

    def forget_from(self, row: int, stages: Sequence[Sequence[int]]) -> None:
        del self.content.get("features", {}).get("trained", [])[row:]
        for name, entry in self.evaluations.items():
            for _, trained in _tables(entry).values():
                del trained[row:]
            for summary in "backward_transfer", "stability", "plasticity":
                entry.pop(summary, None)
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
            **({"tasks": tasks} if tasks else {}),
            "rows": [],
            "untrained": [None] * len(tasks or self.content["tasks"]),
            "accuracy": [],
            "final": None,
            "also": {},
        }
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
        for figure in (f for figures in scores.values() for f in figures if f != "top1"):
            entry["also"].setdefault(figure, {"untrained": [None] * count, "trained": []})
        if row >= len(accuracy):
            entry.pop("plasticity", None)  # It is of a stream's fewer tasks.
        rows = max(row + 1, len(accuracy))
        for figure, (untrained, trained) in _tables(entry).items():
            trained.extend([[None] * count for _ in range(len(trained), rows)])
            line = untrained if row == UNTRAINED else trained[row]
            for task, figures in scores.items():
                line[task] = figures.get(figure)

        entry["rows"] = [[i for stage in stages[: t + 1] for i in stage] for t in range(rows)]
        entry["final"] = mean_over_trained(entry, accuracy[-1]) if accuracy else None
        if is_sequence(entry):
            entry["backward_transfer"] = metrics.backward_transfer(accuracy)
            entry["stability"] = metrics.stability(accuracy)


def _tables(entry: dict[str, Any]) -> dict[str, tuple[list, list[list]]]:
    """For each figure, its line before training and its lines after."""
    also = {name: (table["untrained"], table["trained"]) for name, table in entry["also"].items()}
    return {"top1": (entry["untrained"], entry["accuracy"]), **also}


def is_sequence(entry: dict[str, Any]) -> bool:
    """Whether the evaluation scores the run's own tasks, after more than one of them."""
    return "tasks" not in entry and len(entry["rows"]) > 1


def averaged_tasks(entry: dict[str, Any]) -> list[int]:
    """Those that the last encoder was trained and scored on. A stream's others may be gone."""
    if "tasks" in entry or not entry["rows"]:
        return list(range(len(entry["untrained"])))
    trained = entry["rows"][-1]
    return [i for i in trained if entry["accuracy"][-1][i] is not None] or trained


def mean_over_trained(entry: dict[str, Any], row: Sequence[float | None]) -> float | None:
    """A row's mean over the same tasks as the last row's, so that the two can be compared."""
    return metrics.mean(row[i] for i in averaged_tasks(entry))
