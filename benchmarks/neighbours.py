"""Draws the README's picture from the runs of adapting.py. The queries are drawn at random.

python benchmarks/neighbours.py [--runs=runs/adapting] [--out=docs/neighbours.png]
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image, ImageOps

import cssl_jax
from cssl_jax.runs.directory import Run

QUERIES = {"bloodcells": 2, "signs": 1, "eurosat": 1}
NEAREST = 6
TIMES = {"start": "The download", None: "After adapt"}


def draw(rows: list[list[Axes]], run: Path) -> None:
    """Each row has a test image, and then its nearest training images at each time."""
    data = Path(Run.open(run).plan.data.path)
    train, test = (sorted((data / split).glob("*/*")) for split in ("train", "test"))
    queries = [test[i] for i in np.random.default_rng(0).choice(len(test), len(rows), False)]
    for row, query in zip(rows, queries, strict=True):
        show(row[0], query, "none")
    for side, time in enumerate(TIMES):
        features = cssl_jax.load_encoder(run, time)(queries + train)
        features /= np.linalg.norm(features, axis=1, keepdims=True)
        order = np.argsort(-features[: len(rows)] @ features[len(rows) :].T)
        for row, query, nearest in zip(rows, queries, order[:, :NEAREST], strict=True):
            for axes, i in zip(row[2 + side * (NEAREST + 1) :], nearest, strict=False):
                is_same = train[i].parent.name == query.parent.name
                show(axes, train[i], "none" if is_same else "#d55e00")


def show(axes: Axes, file: Path, frame: str) -> None:
    axes.imshow(ImageOps.fit(Image.open(file).convert("RGB"), (64, 64)))
    axes.set(visible=True, xticks=[], yticks=[])
    axes.spines[:].set(color=frame, linewidth=3.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("runs/adapting"))
    parser.add_argument("--out", type=Path, default=Path("docs/neighbours.png"))
    arguments = parser.parse_args()
    figure, widths = Figure((9, 3.05), layout="constrained"), [1, *[0.1, *[1] * NEAREST] * 2]
    grid = figure.subplots(sum(QUERIES.values()), len(widths), width_ratios=widths)
    for axes in grid.flat:
        axes.set_visible(False)
    rows = iter(grid.tolist())
    for domain, count in QUERIES.items():
        draw([next(rows) for _ in range(count)], arguments.runs / f"whiten-{domain}")
    for column, title in zip((0, 2, 3 + NEAREST), ("Query", *TIMES.values()), strict=True):
        grid[0, column].set_title(title, loc="left", fontsize=10).set_in_layout(column == 0)
    figure.savefig(arguments.out, dpi=100)


if __name__ == "__main__":
    main()
