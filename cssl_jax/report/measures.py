"""The numbers of a report. Only what a finished run ended with enters a mean."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cssl_jax.evaluation import metrics
from cssl_jax.report.groups import Entry, Group, Run, differing_keys
from cssl_jax.report.tables import Mean, Row, Table, over_seeds
from cssl_jax.results import is_sequence, mean_over_trained

Settings = dict[str, Any]

_SUMMARIES = ("before", "final", "backward transfer", "stability", "plasticity")
_FEATURES = {"loss": "loss", "spread": "spread", "effective rank": "effective_rank"}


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


def matrix(group: Group, settings: Settings) -> Matrix | None:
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
        entries = [(run, run.final_entry(settings)) for run in group.runs]
        if values := [_summaries(run, entry, runs) for run, entry in entries if entry]:
            cells = [over_seeds(column) for column in zip(*values, strict=True)]
            rows.append(Row(group.label, len(values), cells))
    return Table(name, _SUMMARIES, rows).trimmed()


def last_features(groups: Sequence[Group]) -> Table | None:
    rows = [
        Row(group.label, len(runs), _features(runs, len(runs[0].stages)))
        for group in groups
        if (runs := group.finished)
    ]
    return Table("features", list(_FEATURES), rows).trimmed()


def features_over_time(group: Group) -> Table | None:
    runs = group.finished or [group.example]
    rows = [Row(time, len(runs), _features(runs, t)) for t, time in enumerate(runs[0].times)]
    return Table("features", list(_FEATURES), rows, group.label).trimmed()


def by_task(group: Group, matrices: dict[str, Matrix]) -> Table | None:
    own = {name: m for name, m in matrices.items() if m.is_final and not m.is_transfer}
    rows = [
        Row(name, len(group.finished), [m.cells[-1][i] for m in own.values()], task=i)
        for i, name in enumerate(group.task_names)
    ]
    return Table("final accuracy", list(own), rows, group.label).trimmed()


def baselines(group: Group, runs: Sequence[Run]) -> list[str]:
    """The runs that the group's plasticity is measured against."""
    names = [
        name
        for run in group.finished
        for entry in run.results.evaluations.values()
        if run.final_entry(entry["settings"])
        for name in list(_plasticity(run, entry, runs))[:1]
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


def _features(runs: Sequence[Run], time: int) -> list[Mean | None]:
    return [over_seeds(run.feature(key, time) for run in runs) for key in _FEATURES.values()]


def _summaries(run: Run, entry: Entry, runs: Sequence[Run]) -> list[float | None]:
    before = mean_over_trained(entry, entry["untrained"])
    final = entry["final"] if run.stages else before  # Without training the first is the last.
    changes = entry.get("backward_transfer"), entry.get("stability")
    return [before, final, *changes, next(iter(_plasticity(run, entry, runs).values()), None)]


def _plasticity(run: Run, entry: Entry, runs: Sequence[Run]) -> dict[str, float]:
    """By baseline, best first: the fine-tuning runs most like this one, then the stored ones."""
    if not is_sequence(entry):
        return {}
    wanted = (run.plan.method_names[0], "finetune"), run.plan.seed, run.tasks
    others = [r for r in runs if (r.plan.method_names, r.plan.seed, r.tasks) == wanted]
    others.sort(key=lambda other: (len(differing_keys(run, other)), other is not run))
    values = {
        other.name: metrics.plasticity(entry["accuracy"], twin["accuracy"])
        for other in others
        if (twin := other.final_entry(entry["settings"])) and is_sequence(twin)
    }
    stored = dict(reversed(entry.get("plasticity", {}).items()))
    return {name: v for name, v in [*values.items(), *stored.items()] if v is not None}
