"""The contents of `results.json`. docs/runs.md describes the format."""

import itertools
from collections.abc import Sequence
from typing import Any

from cssl_jax.evaluation import metrics
from cssl_jax.evaluation.evaluator import Scores

UNTRAINED = -1  # In place of a row's index.


class Results:
    """Evaluations by name. They are only ever added to."""

    def __init__(self, content: dict[str, Any]) -> None:
        self.content = content
        self.evaluations: dict[str, dict[str, Any]] = content["evaluations"]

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
        rows = max(row + 1, len(accuracy))
        for figure, (untrained, trained) in _tables(entry).items():
            trained.extend([[None] * count for _ in range(len(trained), rows)])
            line = untrained if row == UNTRAINED else trained[row]
            for task, figures in scores.items():
                line[task] = figures.get(figure)

        entry["rows"] = [[i for stage in stages[: t + 1] for i in stage] for t in range(rows)]
        if accuracy:
            entry["final"] = mean_over_trained(entry, accuracy[-1])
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


def mean_over_trained(entry: dict[str, Any], row: Sequence[float | None]) -> float | None:
    """A row's mean over the tasks that the evaluation's last encoder was trained on."""
    own_tasks = "tasks" not in entry and entry["rows"]
    return metrics.mean([row[i] for i in entry["rows"][-1]] if own_tasks else row)
