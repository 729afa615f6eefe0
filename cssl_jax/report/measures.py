"""The numbers of a report. Only what a finished run ended with enters a mean."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cssl_jax.evaluation import metrics
from cssl_jax.evaluation.results import is_sequence, mean_over_trained
from cssl_jax.report import captions
from cssl_jax.report.groups import Group, Snapshot
from cssl_jax.report.tables import Column, Row, Table, over_seeds
from cssl_jax.system.formats import Evaluation

Values = Mapping[str, float | None]  # One run's, by column.

_TASKS_SIDE_BY_SIDE, _LONGEST_HEADING = 6, 12

# One of these, and a value under its name, give a column in every format.
COLUMNS = {
    "before": Column("the mean accuracy in percent on the trained tasks, before any training."),
    "final": Column("the same after all training, on the same tasks.", better=1),
    "forgetting": Column("how far earlier tasks end below their best since training.", better=-1),
    "forward transfer": Column(
        "how much the earlier tasks improved a task before it was trained.", better=1
    ),
    "backward transfer": Column("how earlier tasks changed after their training.", better=1),
    "stability": Column("how far earlier tasks end below their best at any time.", better=-1),
    "plasticity": Column(
        "the accuracy on future tasks, minus what fine-tuning reaches by training on them.",
        better=1,
    ),
    "loss": Column(
        "the last training loss. Compare it only between runs of the same methods.", digits=3
    ),
    "spread": Column("1 for evenly spread features, and 0 for collapsed ones.", digits=3),
    "effective rank": Column("about how many dimensions the features use."),
    "seconds per step": Column(
        "the median. Compare it only between equal machines.", digits=2, better=-1
    ),
    "stored images": Column("the most that the strategy keeps from task to task.", digits=0),
}


class Scores:
    """One run's accuracies in one evaluation. The first row is from before training."""

    def __init__(self, run: Snapshot, entry: Evaluation, peers: Sequence[Snapshot] = ()) -> None:
        self.run, self.entry, self.peers = run, entry, peers
        self.rows = [entry["untrained"], *entry["accuracy"]]
        self.means = [mean_over_trained(entry, row) for row in self.rows]

    def accuracy(self) -> Values:
        values = {"before": self.means[0], "final": self.means[-1]}
        if is_sequence(self.entry):
            values["forgetting"] = metrics.forgetting(self.rows[1:])
            values["forward transfer"] = metrics.forward_transfer(self.rows[1:], self.rows[0])
        return values

    def trade_off(self) -> Values:
        return {
            "backward transfer": self.entry.get("backward_transfer"),
            "stability": self.entry.get("stability"),
            "plasticity": next(iter(self.plasticity().values()), None),
        }

    def plasticity(self) -> dict[str, float]:
        """By baseline, best first: the fine-tuning `peers` most like this run, then stored ones."""
        run, values = self.run, []
        wanted = run.plan.method_names[0], run.plan.seed, run.tasks
        peers = [p for p in self.peers if (p.plan.method_names[0], p.plan.seed, p.tasks) == wanted]
        for peer in sorted(peers, key=lambda p: (len(run.differing_keys(p)), p is not run)):
            twin = peer.final_entry(self.entry["settings"])
            if peer.plan.is_finetuning and twin and is_sequence(twin) and is_sequence(self.entry):
                values.append((peer.name, metrics.plasticity(self.rows[1:], twin["accuracy"])))
        values += reversed(self.entry.get("plasticity", {}).items())
        return {name: value for name, value in values if value is not None}


class Matrix:
    """A group's accuracies in one evaluation, as means over `seeds`."""

    def __init__(self, group: Group, seeds: Sequence[Scores]) -> None:
        first = seeds[0].entry
        self.seeds, self.caption = seeds, captions.accuracy(first)
        self.is_final = seeds[0].run.final_entry(first["settings"]) is not None
        self.is_transfer = "tasks" in first
        self.names = [task["name"] for task in first.get("tasks", ())] or group.task_names
        self.trained = [[], *first["rows"]]  # For each row, the tasks trained by then.
        self.times = group.example.times[: len(self.trained)]
        rows = zip(*(scores.rows for scores in seeds), strict=True)
        self.cells = [[over_seeds(cell) for cell in zip(*row, strict=True)] for row in rows]
        self.means = [over_seeds(row) for row in zip(*(s.means for s in seeds), strict=True)]


def matrices(group: Group, evaluations: dict, peers: Sequence[Snapshot]) -> dict[str, Matrix]:
    """Where no run has got to the end, a matrix shows what the first one has so far."""
    found = {}
    for name, settings in evaluations.items():
        so_far = [Scores(run, entry, peers) for run in group.runs if (entry := run.entry(settings))]
        seeds = [scores for scores in so_far if scores.run.final_entry(settings)] or so_far[:1]
        if any(value is not None for scores in seeds for row in scores.rows for value in row):
            found[name] = Matrix(group, seeds)
    return found


def of_evaluation(name: str, groups: Sequence[Group], finals: dict[Group, Matrix]) -> list[Table]:
    """Its tables, with a row for each of the groups that have got to the end."""
    seeds = {group: matrix.seeds for group, matrix in finals.items()}
    every = [scores for own in seeds.values() for scores in own]
    settings = every[0].entry["settings"]
    about = captions.setting([scores.run for scores in every], settings)
    probe = captions.probe(settings).replace(" ", "-")
    caption = f"{probe if probe == 'k-NN' else probe.capitalize()} accuracy (%) {about}"
    tables = [_table(name, seeds, Scores.accuracy, caption)]

    names = groups[0].task_names
    are_alike = len(groups) > 1 and all(group.task_names == names for group in groups)
    if are_alike and 1 < len(names) <= _TASKS_SIDE_BY_SIDE and "tasks" not in every[0].entry:
        caption = f"Final {probe} accuracy (%) by task, {about}"
        tables.append(_side_by_side(f"{name} by task", names, seeds, caption))
    caption = (
        f"Stability and plasticity, in points of {probe} accuracy {about} Stability is the drop "
        "from a task's best accuracy, so lower is better."
    )
    return [*tables, _table(name, seeds, Scores.trade_off, caption, "stability and plasticity")]


def of_training(groups: Sequence[Group]) -> list[Table]:
    """The tables that need no labels, with a row for each group."""
    runs = {group: group.finished for group in groups if group.finished}
    about = captions.setting([run for own in runs.values() for run in own])
    tables = [
        _table(
            "features",
            runs,
            _features,
            f"Loss, spread and effective rank after the last task, {about}",
        )
    ]
    if len(groups) > 1:
        tables.append(_table("cost", runs, _cost, f"Training cost {about}"))
    return tables


def by_task(group: Group, matrices: dict[str, Matrix]) -> Table:
    """A group's final accuracies, with a row for each task and a column for each evaluation."""
    means = {name: m.cells[-1] for name, m in matrices.items() if m.is_final and not m.is_transfer}
    rows = [Row(task, len(group.finished)) for task in group.task_names]
    caption = f"Final accuracy (%) of {group.title} {captions.setting(group.finished)}"
    columns = dict.fromkeys(means, Column())
    return Table("final accuracy", rows, means, columns, caption, group=group.label)


def features_over_time(group: Group) -> Table:
    runs = group.finished or [group.example]
    seeds = [[_features(run, t) for run in runs] for t in range(len(runs[0].times))]
    return Table("features", [Row(t, len(runs)) for t in runs[0].times], _means(seeds), COLUMNS)


def task_sizes(group: Group) -> list[list[str]]:
    rows = [["task", "training images", "scored images"]]
    for i, (name, task) in enumerate(zip(group.task_names, group.example.tasks, strict=True)):
        label = f"{i}: {name} (held out)" if task["held_out"] else f"{i}: {name}"
        rows.append([label, f"{task['train_images']:,}", f"{task['test_images']:,}"])
    return rows


def attention(run: Snapshot, entry: Evaluation, metric: str) -> dict[str, list[np.ndarray]]:
    """For each time that was measured, each block's [task, head]. A Swin's differ in heads."""
    table = entry["also"][metric]
    rows = zip(run.times, [table["untrained"], *table["trained"]], strict=False)
    measured = {time: filter(None, row) for time, row in rows if any(row)}
    return {time: list(map(np.array, zip(*row, strict=True))) for time, row in measured.items()}


def _means(rows: Sequence[Sequence[Values]]) -> dict:
    """From each row's values for each seed to each column's means."""
    return {h: [over_seeds(values.get(h) for values in seeds) for seeds in rows] for h in COLUMNS}


def _table(name: str, seeds: dict[Group, Any], values: Callable[..., Values], *words: str) -> Table:
    rows = [Row(group.label, len(own), group.title) for group, own in seeds.items()]
    means = _means([list(map(values, own)) for own in seeds.values()])
    return Table(name, rows, means, COLUMNS, *words)


def _side_by_side(name: str, tasks: list[str], seeds: dict[Group, Any], caption: str) -> Table:
    """The last accuracy on each task, and their mean, which takes in the held-out ones too."""
    if max(map(len, tasks)) > _LONGEST_HEADING or len({*tasks, "mean"}) <= len(tasks):
        tasks = [f"task {i}" for i in range(len(tasks))]
    rows = [Row(group.label, len(own), group.title) for group, own in seeds.items()]
    lines = [[scores.rows[-1] for scores in own] for own in seeds.values()]
    firsts = {(s.run.plan.seed, tuple(s.rows[0])) for own in seeds.values() for s in own}
    firsts = {(seed, line) for seed, line in firsts if None not in line}
    if 0 < len(firsts) == len(dict(firsts)):  # All began alike, seed for seed.
        rows.insert(0, Row("start", len(firsts), "Before training"))
        lines.insert(0, [line for _, line in firsts])
    means = {
        task: [over_seeds(line[i] for line in own) for own in lines] for i, task in enumerate(tasks)
    }
    means["mean"] = [over_seeds(metrics.mean(x) for x in own if None not in x) for own in lines]
    return Table(name, rows, means, dict.fromkeys(means, Column(better=1)), caption)


def _features(run: Snapshot, time: int = -1) -> Values:
    """The statistics of the encoder at `run.times[time]`. The last ones may not be stored yet."""
    stored = run.results.features + [{}] * (len(run.times) - len(run.results.features))
    return {key.replace("_", " "): value for key, value in stored[time].items()}


def _cost(run: Snapshot) -> Values:
    rates = run.store.curves().get("speed/images_per_second")
    seconds = run.plan.train.batch_size / statistics.median(rates.values()) if rates else None
    images = None if "own strategy" in run.config else run.config.get("strategy.reservoir_size", 0)
    return {"seconds per step": seconds, "stored images": images}
