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
        blank = [None] * len(tasks or self.content["tasks"])
        self.evaluations[name] = {
            "settings": settings,
            **({"tasks": tasks} if tasks else {}),
            "rows": [],
            "untrained": blank,
            "accuracy": [],
            "final": None,
            "top5": {"untrained": blank, "accuracy": []},
        }
        return name

    def has(self, name: str, row: int) -> bool:
        entry = self.evaluations[name]
        rows = [entry["untrained"]] if row == UNTRAINED else entry["accuracy"][row : row + 1]
        return any(value is not None for values in rows for value in values)

    def record(self, name: str, row: int, scores: Scores, stages: Sequence[Sequence[int]]) -> None:
        """Enters the scores of the encoder after `stages[row]`, and renews the summaries."""
        entry = self.evaluations[name]
        for table, values in (entry, scores.top1), (entry["top5"], scores.top5):
            if row == UNTRAINED:
                table["untrained"] = values
            else:
                table["accuracy"] += [[None] * len(values)] * (row + 1 - len(table["accuracy"]))
                table["accuracy"][row] = values
        accuracy = entry["accuracy"]
        entry["rows"] = [
            [i for stage in stages[: t + 1] for i in stage] for t in range(len(accuracy))
        ]
        if accuracy:
            entry["final"] = mean_over_trained(entry, accuracy[-1])
        if is_sequence(entry):
            entry["backward_transfer"] = metrics.backward_transfer(accuracy)
            entry["stability"] = metrics.stability(accuracy)


def is_sequence(entry: dict[str, Any]) -> bool:
    """Whether the evaluation scores the run's own tasks, after more than one of them."""
    return "tasks" not in entry and len(entry["rows"]) > 1


def mean_over_trained(entry: dict[str, Any], row: Sequence[float | None]) -> float | None:
    """A row's mean over the tasks that the evaluation's last encoder was trained on."""
    own_tasks = "tasks" not in entry and entry["rows"]
    return metrics.mean([row[i] for i in entry["rows"][-1]] if own_tasks else row)
