"""The figures, each at most as wide as a paper's text."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator

from cssl_jax.data.loader import steps_per_epoch
from cssl_jax.report.drawing import label
from cssl_jax.report.groups import Snapshot
from cssl_jax.report.measures import Matrix
from cssl_jax.report.samples import Sheet
from cssl_jax.report.tables import Mean
from cssl_jax.system.formats import Evaluation

Curves = Mapping[str, Mapping[int, float]]

NAMED_TASKS = 10  # More are told apart by a scale of colours, and their cells hold no numbers.
_WIDTH = 6.5
_POINTS = 400
_PANELS = {
    "loss": "Loss",
    "learning_rate": "Learning rate",
    "spread": "Spread of the features",
    "gradient": "Gradient",
}


def accuracy_matrix(matrix: Matrix) -> Figure:
    values = np.array([_arrays(row)[0] for row in matrix.cells])
    (rows, tasks), is_small = values.shape, max(values.shape) <= NAMED_TASKS + 1
    size = (1.9 + 0.42 * max(tasks, 2), 0.7 + 0.3 * max(rows, 3)) if is_small else (_WIDTH, 5)
    figure = Figure(size)
    axes = figure.subplots()
    image = axes.imshow(values, cmap="Blues", aspect="auto", interpolation="nearest")
    figure.colorbar(image, label="Accuracy (%)", aspect=12 if is_small else 30)
    step = -(-rows // 20)
    axes.set_yticks(range(0, rows, step), matrix.times[::step])
    axes.spines[:].set_visible(False)
    if matrix.is_transfer:
        axes.set_xticks([0], [label(matrix.names[0], 24)])
    else:
        axes.set(xticks=range(0, tasks, -(-tasks // 20)), xlabel="Scored task")
    is_dark = np.asarray(image.norm(values)) > 0.6
    for t, i in np.argwhere(np.isfinite(values) & is_small):
        colour = "white" if is_dark[t, i] else "black"
        axes.text(i, t, f"{values[t, i]:.1f}", ha="center", va="center", color=colour)
    return figure


def task_curves(matrix: Matrix) -> Figure:
    count = len(matrix.names)
    figure = Figure((_WIDTH, 2.6 + 0.08 * count if count <= NAMED_TASKS else 3))
    axes = figure.subplots()
    scale = ScalarMappable(Normalize(0, count - 1), "viridis")
    times, handles = np.arange(len(matrix.times)), []
    for i, name in enumerate(matrix.names):
        values, stds = _arrays([row[i] for row in matrix.cells])
        colour = f"C{i}" if count <= NAMED_TASKS else scale.cmap(i / (count - 1))
        known = np.isfinite(values)
        after = known & [matrix.is_transfer or i in trained for trained in matrix.trained]
        text = label(name if matrix.is_transfer else f"{i}: {name}", 46)
        [dots] = axes.plot(times[known], values[known], ".:", color=colour, lw=0.9, label=text)
        [line] = axes.plot(times[after], values[after], "o-", color=colour, label=text)
        if known.any():
            handles.append(line if after.any() else dots)
        if count <= NAMED_TASKS:
            _band(axes, times[known], values[known], stds[known], colour)
        else:
            line.set(linewidth=0.9, markersize=1.5)
    if count <= NAMED_TASKS:
        _legend(figure, handles, loc="outside lower left", ncols=2)
    else:
        figure.colorbar(scale, ax=axes, label="Task", ticks=MaxNLocator(integer=True))
    ticks = [time.removeprefix("after task ") for time in matrix.times]
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: dict(enumerate(ticks)).get(x, "")))
    axes.set(xlabel="After task" if len(ticks) > 2 else "", ylabel="Accuracy (%)")
    axes.grid(axis="y", alpha=0.25)
    return figure


def comparison(matrices: Mapping[str, Matrix], labels: Sequence[str]) -> Figure:
    """Each group's mean accuracy as training goes on, coloured by its place in `labels`."""
    texts = [textwrap.fill(label(name, 270), 90) for name in matrices]
    figure = Figure((_WIDTH, 2.6 + 0.16 * sum(1 + text.count("\n") for text in texts)))
    axes, handles = figure.subplots(), []
    for text, (name, matrix) in zip(texts, matrices.items(), strict=True):
        i = labels.index(name)
        values, stds = _arrays(matrix.means)
        known = np.isfinite(values)
        x = np.array([len(trained) for trained in matrix.trained])[known]
        # Dashes span the encoders that do not exist, as in a joint run, or were not scored.
        style = "osD^v"[i // 10 % 5] + ("-" if (np.diff(x) == 1).all() else "--")
        handles += axes.plot(x, values[known], style, color=f"C{i}", label=text)
        _band(axes, x, values[known], stds[known], f"C{i}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="Tasks trained", ylabel="Mean accuracy (%)")
    axes.grid(axis="y", alpha=0.25)
    _legend(figure, handles, loc="outside lower left")
    return figure


def panels(curves: Curves) -> list[str]:
    return [panel for panel in _PANELS if any(n.partition("/")[0] == panel for n in curves)]


def losses(run: Snapshot, curves: Curves) -> Figure:
    shown = panels(curves)
    if logged := curves.get("learning_rate"):
        curves = {**curves, "learning_rate": _schedule(run, logged)}
    heights = [2 if panel == "loss" else 1 for panel in shown]
    figure = Figure((_WIDTH, 0.5 + 0.95 * sum(heights)))
    grid = figure.subplots(len(shown), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    ends = np.cumsum(run.directory.steps)
    for axes, panel in zip(grid, shown, strict=True):
        names = sorted(name for name in curves if name.partition("/")[0] == panel)
        if panel == "loss" and len(names) == 2:  # The only term is the total.
            names = names[:1]
        handles = []
        for i, name in enumerate(names):
            text = label(name.partition("/")[2] or "total", 24)
            # A total is the wider line, since a term may lie on it.
            colour, width = (f"C{i - (panel in names)}", 0.9) if "/" in name else ("0.15", 1.7)
            steps, values = _by_stage(curves[name], ends)
            marker = "." if len(curves[name]) <= 2 * len(ends) else ""
            handles += axes.plot(steps, values, color=colour, lw=width, marker=marker, label=text)
        for end in ends[:-1]:
            axes.axvline(end + 0.5, color="0.85", linewidth=0.6, zorder=0)
        axes.set_title(_PANELS[panel], loc="left")
        if names != [panel]:
            _legend(axes, handles, loc="upper left", bbox_to_anchor=(1, 1))
    grid[-1].set_xlabel("Step")
    grid[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _schedule(run: Snapshot, logged: Mapping[int, float]) -> dict[int, float]:
    """The rate at each step of the logged stages. A short task logs too few to show its shape."""
    directory, rates, first = run.directory, dict[int, float](), 1
    plans = directory.history.plans(run.plan, len(run.stages))
    for plan, stage, steps in zip(plans, run.stages, directory.steps, strict=True):
        size, images = plan.train.batch_size, sum(run.tasks[i]["train_images"] for i in stage)
        reached = max((s - first for s in logged if first <= s < first + steps), default=None)
        if reached is not None:
            own = np.linspace(0, reached, _POINTS).round()
            lengths = np.int32(steps), np.int32(steps_per_epoch(images, size))
            values = np.asarray(plan.optimizer.rate(size, own, *lengths))
            rates |= dict(zip((first + own).astype(int).tolist(), values.tolist(), strict=True))
        first += steps
    return rates


def attention(run: Snapshot, entry: Evaluation) -> Figure:
    figure = Figure((_WIDTH, 2.6))
    titles = {"distance": "Attention distance (pixels)", "entropy": "Attention entropy (nats)"}
    for axes, (name, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        table = entry["also"][name]
        rows = zip(run.times, [table["untrained"], *table["trained"]], strict=False)
        scored = [(time, row) for time, row in rows if any(row)]
        chosen, handles = scored[:2] + scored[2:][-1:], []
        for time, row in chosen:
            colour = "C0" if time == chosen[-1][0] else "0.6" if time == run.times[0] else "C1"
            # A Swin's blocks differ in their number of heads.
            blocks = [np.mean(each, axis=0) for each in zip(*filter(None, row), strict=True)]
            handles += axes.plot([heads.mean() for heads in blocks], color=colour, label=time)
        for i, heads in enumerate(blocks):
            axes.plot([i] * len(heads), heads, "o", color="C0", alpha=0.5, markeredgewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel="Block", ylabel=title)
    _legend(figure, handles, loc="outside upper center", ncols=3)
    return figure


def sheet(sheet: Sheet) -> Figure:
    columns, rows, pitch = len(sheet.columns), len(sheet.rows), 1.3
    figure = Figure((0.72 * columns, 0.72 * (pitch * rows + 0.3)))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    for i, name in enumerate(sheet.columns):
        axes.text(i + 0.5, -0.06, name, ha="center", size=7)
    for r, row in enumerate(sheet.rows):
        for i, picture in enumerate(row):
            top, left, side = pitch * r, i + 0.03, 0.94
            box = left, left + side, top + side, top
            axes.imshow(picture.pixels, extent=box, interpolation="none")
            axes.text(i + 0.5, top + 1.16, label(picture.caption, 13), ha="center", size=6)
            if picture.is_right:
                axes.add_patch(Rectangle((left, top + side), side, 0.07, facecolor="C0"))
    axes.set(xlim=(0, columns), ylim=(pitch * rows, -0.3))
    axes.set_axis_off()
    return figure


def _arrays(means: Sequence[Mean | None]) -> tuple[np.ndarray, np.ndarray]:
    """The values and their stds, NaN where there is none."""
    pairs = np.array([mean[:2] if mean else (None, None) for mean in means], float)
    return pairs[:, 0], pairs[:, 1]


def _band(axes: Axes, x: np.ndarray, y: np.ndarray, stds: np.ndarray, colour: Any) -> None:
    axes.fill_between(x, y - stds, y + stds, color=colour, alpha=0.13, linewidth=0)


def _legend(on: Figure | Axes, handles: Sequence[Line2D], **options: Any) -> None:
    # The labels are set afterwards, since matplotlib drops one that starts with an underscore.
    legend = on.legend(handles, ["label"] * len(handles), **options)
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set_text(handle.get_label())


def _by_stage(curve: Mapping[int, float], ends: np.ndarray) -> np.ndarray:
    """Steps and values, averaged down to about `_POINTS`, with a gap between stages."""
    points, parts = np.array(sorted(curve.items())), []
    for own in np.split(points, np.searchsorted(points[:, 0], ends[:-1], side="right")):
        if len(own):
            bins = np.array_split(own, min(len(own), max(10, _POINTS // max(len(ends), 1))))
            parts += [*(each.mean(axis=0) for each in bins), (np.nan, np.nan)]
    return np.array(parts).T
