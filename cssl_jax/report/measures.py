"""The numbers of a report. Only what a finished run ended with enters a mean."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from cssl_jax.evaluation import metrics
from cssl_jax.report import captions, columns
from cssl_jax.report.groups import Group, Snapshot
from cssl_jax.report.tables import Mean, Row, Table, over_seeds
from cssl_jax.runs.results import mean_over_trained
from cssl_jax.system.formats import Evaluation

Settings = dict[str, Any]

_TASKS_SIDE_BY_SIDE, _LONGEST_HEADING = 6, 12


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


def summaries(groups: Sequence[Group], evaluations: dict[str, Settings]) -> list[Table]:
    """The tables that have a row for each group."""
    runs, found = [run for group in groups for run in group.runs], []
    for name, settings in evaluations.items():
        seeds = [[(r, e, runs) for r in g.runs if (e := r.final_entry(settings))] for g in groups]
        about = captions.setting([run for own in seeds for run, _, _ in own], settings)
        probe = captions.probe(settings)
        found += [
            _compare(groups, seeds, columns.ACCURACY, name, f"{probe} accuracy (%) {about}"),
            _task_by_task(groups, seeds, name, f"Final {probe} accuracy (%) by task, {about}"),
            _compare(
                *(groups, seeds, columns.TRADE_OFF, name),
                caption=f"Stability and plasticity, in points of {probe} accuracy {about}",
                about="stability and plasticity",
            ),
        ]
    about = captions.setting([run for group in groups for run in group.finished])
    last = [[(run.features(len(run.stages)),) for run in group.finished] for group in groups]
    found += [_compare(groups, last, columns.FEATURES, "features", f"The last features {about}")]
    if groups[1:]:
        finished = [[(run,) for run in group.finished] for group in groups]
        found.append(_compare(groups, finished, columns.COST, "cost", f"Training's cost {about}"))
    return list(filter(None, found))


def _compare(
    groups: Sequence[Group],
    seeds: Sequence[Sequence[tuple]],
    shown: dict[str, columns.Column],
    name: str,
    caption: str,
    about: str = "",
) -> Table | None:
    """`seeds` has, for each run of each group, the arguments of the columns' values."""
    pairs = zip(groups, seeds, strict=True)
    rows = [Row(g.label, len(own), _cells(shown, own), title=g.title) for g, own in pairs if own]
    better = {heading: column.better for heading, column in shown.items()}
    return Table(name, list(shown), rows, "", about, caption, better).trimmed()


def _task_by_task(
    groups: Sequence[Group], seeds: Sequence[Sequence[tuple]], name: str, caption: str
) -> Table | None:
    """For groups with the same few tasks. Its mean is over the held-out ones too."""
    names, entries = groups[0].task_names, [entry for own in seeds for _, entry, _ in own]
    are_alike = all(g.task_names == names for g in groups) and all(
        "tasks" not in e for e in entries
    )
    if not (groups[1:] and entries and are_alike and 1 < len(names) <= _TASKS_SIDE_BY_SIDE):
        return None
    if max(map(len, names)) > _LONGEST_HEADING or len({*names, "mean"}) <= len(names):
        names = [f"task {i}" for i in range(len(names))]

    def row(label: str, title: str, lines: Sequence[Sequence[float | None]]) -> Row:
        whole = [[*line, None if None in line else metrics.mean(line)] for line in lines]
        return Row(label, len(lines), [*map(over_seeds, zip(*whole, strict=True))], title=title)

    lines = [[[e["untrained"], *e["accuracy"]] for _, e, _ in own] for own in seeds]
    pairs = zip(groups, lines, strict=True)
    rows = [row(g.label, g.title, [each[-1] for each in own]) for g, own in pairs if own]
    # Only where all began alike, seed for seed.
    starts = {(run.plan.seed, tuple(e["untrained"])) for own in seeds for run, e, _ in own}
    starts = {(seed, line) for seed, line in starts if None not in line}
    if 0 < len(starts) == len(dict(starts)):
        rows.insert(0, row("start", "Start", [line for _, line in sorted(starts)]))
    better = dict.fromkeys([*names, "mean"], 1)
    return Table(f"{name} by task", [*better], rows, caption=caption, better=better).trimmed()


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
    caption = f"Final accuracy (%) of {group.title} {captions.setting(group.finished)}"
    return Table("final accuracy", list(own), rows, group.label, caption=caption).trimmed()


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
