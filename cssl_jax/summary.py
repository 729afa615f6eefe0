"""The closing tables, with words for each number."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cssl_jax.config.plan import Plan
from cssl_jax.errors import some
from cssl_jax.evaluation import metrics
from cssl_jax.results import Results, averaged_tasks, mean_over_trained

_WIDTH = 96
_TASKS_PER_TABLE = 8


def summarise(results: Results, names: Iterable[str], plan: Plan) -> str:
    lines, start = ["Tasks"], "pretrained" if plan.encoder.init_from else "untrained"
    for i, task in enumerate(results.content["tasks"]):
        counts = f"{task['train_images']:,} to train on, {task['test_images']:,} to score"
        lines.append(f"  {i}: {task['name']} ({'held out; ' * task['held_out']}{counts})")
    lines += _features(results, start, plan.strategy_name == "joint")
    for name in names:
        entry = results.evaluations[name]
        if not entry["also"]:  # Nothing could be scored.
            continue
        if entry["settings"]["method"] == "attention":
            lines += ["", *_attention(name, entry)]
        else:
            figures = [row for text in _figures(entry, start) for row in _wrap(f"  {text}", "    ")]
            lines += ["", *_wrap(f"{name}: {_caption(entry)}"), *_tables(entry, start), *figures]
    return "\n".join(lines)


def _features(results: Results, start: str, joint: bool) -> list[str]:
    if not (features := results.content.get("features")):
        return []
    lines = _wrap(
        "Without labels: the loss at each task's end, and on that task's images the features' "
        "spread (0 if they have collapsed, at most 1) and the number of directions that they use."
    )
    lines.append(_line("", ["loss", "spread", "rank"]))
    trained = features["trained"]
    labels = ["trained jointly" if joint else f"after task {i}" for i in range(len(trained))]
    for label, figures in zip([start, *labels], [features["untrained"], *trained], strict=True):
        shown = ("loss", 3), ("spread", 3), ("effective_rank", 1)
        lines.append(_line(label, [_number((figures or {}).get(k), d) for k, d in shown]))
    return ["", *lines]


def _caption(entry: dict[str, Any]) -> str:
    settings = entry["settings"]
    if "tasks" in entry:
        scored, source = f"{entry['tasks'][0]['name']}'s", "its"
    else:
        scored = "each task's"
        source = "all tasks'" if settings.get("scope") == "shared" else "that task's"
    fraction = settings.get("label_fraction", 1)
    images = f"{f'{100 * fraction:g}% of ' * (fraction < 1)}{source} training images"
    frozen, sgd = (
        "on the frozen encoder's features",
        "by SGD " * (settings.get("protocol") == "paper"),
    )
    how = {
        "knn": f"a vote of the {settings.get('knn_neighbors')} nearest of {images}, {frozen}",
        "linear": f"a linear classifier fitted {sgd}to {images}, {frozen}",
        "finetune": f"a copy of the encoder, fine-tuned with a new head on {images}",
        "head": "the head, and any adapters, that were trained with that task",
    }[settings["method"]]
    return (
        f"the percentage of {scored} {settings['split']} images that get the right label from "
        f"{how}. Each row is the encoder at one time."
    )


def _tables(entry: dict[str, Any], start: str) -> list[str]:
    rows = [(start, entry["untrained"])]
    for trained, values in zip(entry["rows"], entry["accuracy"], strict=True):
        is_joint = len(entry["rows"]) == 1 and len(trained) > 1
        rows.append(("trained jointly" if is_joint else f"after task {trained[-1]}", values))
    rows = [(label, values) for label, values in rows if any(v is not None for v in values)]
    if "tasks" in entry:
        return [_line(label, [_number(values[0])]) for label, values in rows]
    scored = sorted({i for _, values in rows for i, v in enumerate(values) if v is not None})
    lines = []
    for first in range(0, len(scored), _TASKS_PER_TABLE):
        columns = scored[first : first + _TASKS_PER_TABLE]
        with_mean = columns[-1] == scored[-1] and len(scored) > 1
        lines.append(_line("", [f"task {i}" for i in columns] + ["mean"] * with_mean))
        for label, values in rows:
            cells = [values[i] for i in columns] + [mean_over_trained(entry, values)] * with_mean
            lines.append(_line(label, [_number(cell) for cell in cells]))
    return lines


def _figures(entry: dict[str, Any], start: str) -> Iterable[str]:
    if (final := entry["final"]) is not None:
        words = "the last row" + "'s mean over its trained tasks" * ("tasks" not in entry)
        if "tasks" not in entry and (averaged := averaged_tasks(entry)) != entry["rows"][-1]:
            words = f"the last row's mean over task {some(averaged)}, as is each row's"
        if (before := mean_over_trained(entry, entry["untrained"])) is not None:
            words += f"; {final - before:+.1f} points from the {start} encoder"
        yield f"Final accuracy {final:.1f}: {words}."
    if (transfer := entry.get("backward_transfer")) is not None:
        yield (
            f"Backward transfer {transfer:+.1f}: how earlier tasks changed after their training "
            "(below 0 is forgetting)."
        )
    if (stability := entry.get("stability")) is not None:
        yield (
            f"Stability {stability:.1f}: how far earlier tasks end below their best "
            "(lower is better)."
        )
    for baseline, plasticity in entry.get("plasticity", {}).items():
        yield (
            f"Plasticity {_number(plasticity)}: accuracy on tasks still to come, less what "
            f"fine-tuning has after them (higher is better; against {baseline})."
        )
    if "train_loss" in entry["also"]:
        train, scored = (entry["also"][name]["trained"] for name in ("train_loss", "loss"))
        own = [(t, i) for t, row in enumerate(train) for i, v in enumerate(row) if v is not None]
        means = [metrics.mean(table[t][i] for t, i in own) for table in (train, scored)]
        yield (
            f"Loss {means[0]} on the training images and {means[1]} on the scored ones: the mean "
            "cross-entropy of a task at its end."
        )


def _attention(name: str, entry: dict[str, Any]) -> list[str]:
    lines = _wrap(
        f"{name}: for each block of the last encoder, how far its heads look in pixels, the "
        "entropy of their attention, and that entropy's deviation between heads. Means over the "
        "scored tasks."
    )
    tables = (entry["also"][figure] for figure in ("distance", "entropy"))
    last = ([table["untrained"], *table["trained"]][-1] for table in tables)
    distances, entropies = (zip(*filter(None, row), strict=True) for row in last)
    lines.append(_line("", ["pixels", "entropy", "spread"]))
    for i, (distance, entropy) in enumerate(zip(distances, entropies, strict=True)):
        cells = np.mean(distance), np.mean(entropy), np.std(entropy, axis=1).mean()
        lines.append(_line(f"block {i}", [f"{cell:.2f}" for cell in cells]))
    return lines


def _wrap(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _line(label: str, cells: Sequence[str]) -> str:
    return f"  {label:<15}" + "".join(f"{cell:>8}" for cell in cells)


def _number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"
