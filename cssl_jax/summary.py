"""The closing tables, with words for each number."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from cssl_jax.results import Results, mean_over_trained

_WIDTH = 96
_TASKS_PER_TABLE = 10


def summarise(results: Results, names: Iterable[str]) -> str:
    tasks = results.content["tasks"]
    lines = ["Tasks"]
    for i, task in enumerate(tasks):
        counts = f"{task['train_images']:,} to train on, {task['test_images']:,} to score"
        lines.append(f"  {i}: {task['name']} ({'held out; ' * task['held_out']}{counts})")
    for name in names:
        entry = results.evaluations[name]
        caption = _wrap(f"{name}: {_caption(entry)}")
        lines += ["", *caption, *_tables(entry, len(tasks)), *_figures(entry)]
    return "\n".join(lines)


def _caption(entry: dict[str, Any]) -> str:
    settings, fraction = entry["settings"], entry["settings"]["label_fraction"]
    if "tasks" in entry:
        scored, source = f"{entry['tasks'][0]['name']}'s", "its"
    else:
        scored = "each task's"
        source = "all tasks'" if settings["scope"] == "shared" else "that task's"
    images = f"{f'{100 * fraction:g}% of ' * (fraction < 1)}{source} training images"
    if settings["method"] == "knn":
        how = f"a vote of the {settings['knn_neighbors']} nearest of {images}"
    else:
        how = (
            f"a linear classifier fitted {'by SGD ' * (settings['protocol'] == 'paper')}to {images}"
        )
    return (
        f"the percentage of {scored} {settings['split']} images that get the right label from "
        f"{how}, on the frozen encoder's features. Each row is the encoder at one time."
    )


def _tables(entry: dict[str, Any], tasks: int) -> list[str]:
    rows = [("untrained", entry["untrained"])]
    for trained, values in zip(entry["rows"], entry["accuracy"], strict=True):
        is_joint = len(entry["rows"]) == 1 and len(trained) > 1
        rows.append(("trained jointly" if is_joint else f"after task {trained[-1]}", values))
    rows = [(label, values) for label, values in rows if any(v is not None for v in values)]
    if "tasks" in entry:
        return [_line(label, [_number(values[0])]) for label, values in rows]
    lines = []
    for start in range(0, tasks, _TASKS_PER_TABLE):
        columns = range(start, min(start + _TASKS_PER_TABLE, tasks))
        is_last = columns.stop == tasks
        lines.append(_line("", [f"task {i}" for i in columns] + ["mean"] * is_last))
        for label, values in rows:
            cells = [values[i] for i in columns] + [mean_over_trained(entry, values)] * is_last
            lines.append(_line(label, [_number(cell) for cell in cells]))
    return lines


def _figures(entry: dict[str, Any]) -> list[str]:
    lines = []
    if (final := entry["final"]) is not None:
        words = "the last row" + "'s mean over the trained tasks" * ("tasks" not in entry)
        if (untrained := mean_over_trained(entry, entry["untrained"])) is not None:
            words += f"; {final - untrained:+.1f} points from the untrained encoder"
        lines.append(f"  Final accuracy {final:.1f}: {words}.")
    if (transfer := entry.get("backward_transfer")) is not None:
        lines.append(
            f"  Backward transfer {transfer:+.1f}: how earlier tasks changed after their own "
            "training (below 0 is forgetting)."
        )
    if (stability := entry.get("stability")) is not None:
        lines.append(
            f"  Stability {stability:.1f}: how far earlier tasks end below their best "
            "(lower is better)."
        )
    for baseline, plasticity in entry.get("plasticity", {}).items():
        lines.append(
            f"  Plasticity {_number(plasticity)}: accuracy on tasks still to come, less what "
            f"fine-tuning has after them (higher is better; against {baseline})."
        )
    return [row for line in lines for row in _wrap(line, indent="    ")]


def _wrap(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _line(label: str, cells: Sequence[str]) -> str:
    return f"  {label:<15}" + "".join(f"{cell:>8}" for cell in cells)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"
