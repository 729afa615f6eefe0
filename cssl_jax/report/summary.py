"""What the terminal shows when a run ends."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cssl_jax.errors import number_of, printable, quoted, some
from cssl_jax.evaluation import metrics
from cssl_jax.evaluation.results import Results, averaged_tasks
from cssl_jax.report import captions, measures, tables
from cssl_jax.report.captions import wrap
from cssl_jax.report.groups import Group, Snapshot
from cssl_jax.report.tables import words
from cssl_jax.runs.run import Run
from cssl_jax.system.formats import Evaluation

_TASKS_PER_TABLE, _COMPARISONS = 8, 4
_COMPARED = ["", "before", "after", "difference", "95% interval", ""]


def summarise(store: Run, results: Results, names: Sequence[str], files: Sequence[Path]) -> str:
    """`names` are those of the evaluations that were asked for, and `files` hold all numbers."""
    run = Snapshot(store, results=results)
    entries = {name: results.evaluations[name] for name in names}
    compared = comparisons(run, names)
    last = [own["trained"][-1:] for entry in entries.values() for own in entry["also"].values()]
    is_scored = any(score is not None for rows in last for row in rows for score in row)
    is_unscored = run.plan.evaluation.compare and run.stages and not is_scored
    paragraphs = []
    if not (compared or is_unscored):
        paragraphs += [_table(measures.task_sizes(Group([run]))), _features(run)]
    for name, entry in entries.items():
        if entry["also"] and not (is_unscored or (compared and "gain" in entry["also"])):
            describe = _attention if "distance" in entry["also"] else _accuracy
            paragraphs.append(describe(run, name, entry))
    if compared or is_unscored:
        paragraphs += _adapted(run, compared or comparisons(run))  # Or those from `evaluate`.
    if run.verdicts:
        paragraphs.append([*captions.verdicts(run.verdicts), run.current])
    paragraphs.append([f"All numbers are in {' and '.join(map(printable, files))}"])
    return "\n" + "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def comparisons(run: Snapshot, names: Sequence[str] = ()) -> dict[str, list[list[str]]]:
    """By title, a table of the last encoder beside the baseline for each set of scored images."""
    found: dict[str, list[list[str]]] = {}
    for name in names or filter(captions.is_plain, run.results.evaluations):
        entry = run.results.evaluations[name]
        if "gain" in entry["also"] and len(entry["rows"]) == len(run.stages):
            for title, cells in _gains(run, entry):
                found.setdefault(title, [_COMPARED]).append(cells)
    return found


def _gains(run: Snapshot, entry: Evaluation) -> Iterator[tuple[str, list[str]]]:
    tasks, split = entry.get("tasks", run.tasks), entry["settings"]["split"]
    is_counted = "tasks" in entry or split == run.plan.evaluation.split
    gains, bounds = (entry["also"][key]["trained"][-1] for key in ("gain", "gain_interval"))
    for i, data in enumerate(captions.scored(run.store, entry)):
        if gains[i] is None:
            continue
        after, gain, (low, high) = entry["accuracy"][-1][i], gains[i], bounds[i]
        count = f"{tasks[i]['test_images']:,}" if is_counted else "the"
        cells = [captions.probe(entry["settings"]), f"{after - gain:.1f}", f"{after:.1f}"]
        cells += [f"{gain:+.1f}", f"{low:+.1f} to {high:+.1f}"]
        verdict = "better" if low > 0 else "worse" if high < 0 else "no clear change"
        yield f"Accuracy on {count} {split} images of {data}", [*cells, verdict]


def _adapted(run: Snapshot, compared: dict[str, list[list[str]]]) -> list[list[str]]:
    source, images = printable(run.plan.encoder.init_from), run.store.trained_images
    baseline = f"The pretrained model is {source}." if source else "The baseline is untrained."
    if not images:
        return [[f"{baseline} No task has changed it."]]
    method = run.plan.method_names[0]
    if run.plan.trains_weights and run.plan.transform:
        method += f" and {run.plan.train.transform}"
    lines = [f"{baseline} This run has adapted it to {number_of(images, 'image')} ({method})."]
    if len(compared) > _COMPARISONS:
        lines.append(f"These are {_COMPARISONS} of {len(compared)} scored tasks.")
    if not compared:
        flag = "--config.evaluation.transfer.path=held-out/"
        lines += [
            "Its gain has not been measured, since there are no labelled test images.",
            "To find out, put a few hundred other images into a folder for each class, and run:",
            f"  cssl-jax evaluate {quoted(run.store.path)} {flag}",
        ]
    shown = list(compared.items())
    first = int(run.plan.scenario.is_growing)  # That has most of a folder's images.
    del shown[first : max(first, first + len(shown) - _COMPARISONS)]
    return [lines, *([f"{printable(title)}:", *_table(rows)] for title, rows in shown)]


def _features(run: Snapshot) -> list[str]:
    table = measures.features_over_time(Group([run]))
    if run.verdicts or not table.means:  # The verdicts say more.
        return []
    lines = ["Without labels, on the images of each task:"]
    lines += _table([[label, *cells] for label, _, *cells in table.texts()])
    return lines + _explained({name: table.columns[name].explain() for name in table.means})


def _accuracy(run: Snapshot, name: str, entry: Evaluation) -> list[str]:
    scores = measures.Scores(run, entry)
    matrix = measures.Matrix(Group([run]), [scores])
    lines = wrap(f"{name}: {matrix.caption}")
    times = [t for t, row in enumerate(matrix.cells) if any(row)]
    tasks = [i for i in range(len(matrix.names)) if any(row[i] for row in matrix.cells)]
    for first in range(0, len(tasks), _TASKS_PER_TABLE):
        shown = tasks[first : first + _TASKS_PER_TABLE]
        columns = [["", *(matrix.times[t] for t in times)]]
        columns += [[f"task {i}", *(words(matrix.cells[t][i]) for t in times)] for i in shown]
        if len(tasks) > 1 and tasks[-1] in shown:
            columns.append(["mean", *(words(matrix.means[t]) for t in times)])
        rows = list(zip(*columns, strict=True))
        lines += _table(rows[1:] if matrix.is_transfer else rows)
    return lines + _explained(_metrics(scores))


def _metrics(scores: measures.Scores) -> dict[str, str]:
    """Each number that sums up a matrix, and what it means."""
    entry, before, final, found = scores.entry, scores.means[0], scores.entry["final"], {}
    if final is not None:
        text = "the last row" if "tasks" in entry else "the last row's mean over its trained tasks"
        if "tasks" not in entry and averaged_tasks(entry) != entry["rows"][-1]:
            text = f"the last row's mean over task {some(averaged_tasks(entry))}, as is each row's"
        if before is not None:
            text += f"; {final - before:+.1f} points from the {scores.run.times[0]} encoder"
        found[f"Final accuracy {final:.1f}"] = f"{text}."
    for heading, value in scores.trade_off().items():
        if value is not None:
            found[f"{heading.capitalize()} {value:.1f}"] = measures.COLUMNS[heading].explain()
    if baselines := [f"{name} ({value:.1f})" for name, value in scores.plasticity().items()]:
        found["Plasticity is against"] = f"{', '.join(baselines)}."
    if "train_loss" in entry["also"]:
        train, scored = (entry["also"][name]["trained"] for name in ("train_loss", "loss"))
        own = [(t, i) for t, row in enumerate(train) for i, v in enumerate(row) if v is not None]
        losses = [metrics.mean(table[t][i] for t, i in own) for table in (train, scored)]
        name = f"Loss {losses[0]} on the training images and {losses[1]} on the scored ones"
        found[name] = "the mean cross-entropy of a task at its end."
    return found


def _attention(run: Snapshot, name: str, entry: Evaluation) -> list[str]:
    *_, distances = measures.attention(run, entry, "distance").values()
    *_, entropies = measures.attention(run, entry, "entropy").values()
    rows = [["", "pixels", "entropy", "spread"]]
    for i, (distance, entropy) in enumerate(zip(distances, entropies, strict=True)):
        cells = distance.mean(), entropy.mean(), entropy.std(axis=1).mean()
        rows.append([f"block {i}", *(f"{cell:.2f}" for cell in cells)])
    caption = (
        f"{name}: for each block of the last encoder, how far its heads look in pixels, the "
        "entropy of their attention, and its std between heads. Means over the scored tasks."
    )
    return wrap(caption) + _table(rows)


def _explained(meanings: dict[str, str]) -> list[str]:
    return [line for name, text in meanings.items() for line in wrap(f"  {name}: {text}", "    ")]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    return tables.lines(rows, words_width=15)
