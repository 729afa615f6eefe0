"""The numbers of a report. Only what a finished run ended with enters a mean."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from cssl_jax.report import columns
from cssl_jax.report.groups import Group, Snapshot
from cssl_jax.report.tables import Mean, Row, Table, over_seeds
from cssl_jax.runs.results import mean_over_trained
from cssl_jax.system.formats import Evaluation

Settings = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A group's accuracies in one evaluation. The first row is from before training."""

    times: Sequence[str]
    trained: Sequence[Sequence[int]]  # For each row, the tasks trained by then.
    names: Sequence[str]
    cells: Sequence[Sequence[Mean | None]]
    means: Sequence[Mean | None]  # Of each row, over the tasks that the run trains.
    n: int
    is_final: bool
    is_transfer: bool

    @property
    def scored_rows(self) -> int:
        return sum(map(any, self.cells))

    @property
    def range(self) -> tuple[float, float]:
        values = [cell.value for row in self.cells for cell in row if cell]
        return min(values), max(values)


def matrices(group: Group, evaluations: dict[str, Settings]) -> dict[str, Matrix]:
    return {name: m for name, each in evaluations.items() if (m := _matrix(group, each))}


def _matrix(group: Group, settings: Settings) -> Matrix | None:
    """Where no run has got to the end, what the first one has so far."""
    final = [entry for run in group.runs if (entry := run.final_entry(settings))]
    entries = final or [entry for run in group.runs if (entry := run.entry(settings))][:1]
    if not entries:
        return None
    first = entries[0]
    names = [task["name"] for task in first["tasks"]] if "tasks" in first else group.task_names
    rows = list(zip(*([entry["untrained"], *entry["accuracy"]] for entry in entries), strict=True))
    # A stream may have gained tasks since a row was scored.
    cells = [
        [over_seeds(line[i] for line in row if i < len(line)) for i in range(len(names))]
        for row in rows
    ]
    if not any(map(any, cells)):
        return None
    means = [over_seeds(map(mean_over_trained, entries, row)) for row in rows]
    times = group.example.times[: len(rows)]
    trained: list[list[int]] = [[], *first["rows"]]
    return Matrix(times, trained, names, cells, means, len(entries), bool(final), "tasks" in first)


def comparison(groups: Sequence[Group], name: str, settings: Settings) -> Table | None:
    runs, rows = [run for group in groups for run in group.runs], []
    for group in groups:
        if seeds := [(run, e, runs) for run in group.runs if (e := run.final_entry(settings))]:
            rows.append(Row(group.label, len(seeds), _cells(columns.ACCURACY, seeds)))
    return Table(name, list(columns.ACCURACY), rows).trimmed()


def last_features(groups: Sequence[Group]) -> Table | None:
    rows = [
        Row(group.label, len(runs), _features(runs, len(runs[0].stages)))
        for group in groups
        if (runs := group.finished)
    ]
    return Table("features", list(columns.FEATURES), rows).trimmed()


def features_over_time(group: Group) -> Table | None:
    runs = group.finished or [group.example]
    rows = [Row(time, len(runs), _features(runs, t)) for t, time in enumerate(runs[0].times)]
    return Table("features", list(columns.FEATURES), rows, group.label).trimmed()


def by_task(group: Group, matrices: dict[str, Matrix]) -> Table | None:
    own = {name: m for name, m in matrices.items() if m.is_final and not m.is_transfer}
    rows = [
        Row(name, len(group.finished), [m.cells[-1][i] for m in own.values()], task=i)
        for i, name in enumerate(group.task_names)
    ]
    return Table("final accuracy", list(own), rows, group.label).trimmed()


def baselines(group: Group, runs: Sequence[Snapshot]) -> list[str]:
    """The runs that the group's plasticity is measured against."""
    names = [
        name
        for run in group.finished
        for entry in run.results.evaluations.values()
        if run.final_entry(entry["settings"])
        for name in list(columns.plasticity(run, entry, runs))[:1]
    ]
    return list(dict.fromkeys(names))


def omissions(groups: Sequence[Group], evaluations: dict[str, Settings]) -> list[str]:
    """A sentence for each run that a table leaves out."""
    notes = []
    for run in (run for group in groups for run in group.runs):
        late = [n for n, s in evaluations.items() if run.entry(s) and not run.final_entry(s)]
        if not run.is_finished:
            notes.append(f"{run.name} is unfinished, and is left out of the means.")
        elif late:
            notes.append(
                f"{run.name} is left out of the means of {', '.join(late)}, since its last "
                "encoder lacks those scores. `evaluate` adds them."
            )
    return notes


def task_sizes(group: Group) -> list[list[str]]:
    rows = [["task", "training images", "scored images"]]
    for i, (name, task) in enumerate(zip(group.task_names, group.example.tasks, strict=True)):
        label = f"{i}: {name} (held out)" if task["held_out"] else f"{i}: {name}"
        rows.append([label, f"{task['train_images']:,}", f"{task['test_images']:,}"])
    return rows


def attention(
    group: Group, evaluations: dict[str, Settings]
) -> Iterator[tuple[str, Snapshot, Evaluation]]:
    """Of one run each, since the heads of two seeds have nothing to do with each other."""
    for name, settings in evaluations.items():
        entries = [(run, run.entry(settings)) for run in [*group.finished, *group.runs]]
        yield from [(name, run, e) for run, e in entries if e and "distance" in e["also"]][:1]


def _features(runs: Sequence[Snapshot], time: int) -> list[Mean | None]:
    return _cells(columns.FEATURES, [(run.features(time),) for run in runs])


def _cells(shown: dict[str, columns.Column], by_seed: Sequence[tuple]) -> list[Mean | None]:
    return [over_seeds((c.value(*each) for each in by_seed), c.digits) for c in shown.values()]
