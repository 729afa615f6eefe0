"""Draws the README's picture from the runs of adapting.py.

    python benchmarks/neighbours.py [--runs=runs/adapting] [--out=docs/neighbours.png]

The queries are drawn from those that gain at least half of their neighbours, so they show the kind
of change and not its size.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.features.store import FeatureStore
from cssl_jax.runs import resume
from cssl_jax.runs.run import Run

QUERIES = {"bloodcells": 2, "signs": 1, "eurosat": 1}
NEAREST = 6
TIMES = {None: "Pretrained", 0: "After adapt"}  # By the encoder's task.


def draw(rows: list[list[Axes]], run: Run) -> None:
    """Each row has a test image, and then its nearest training images at each time."""
    dataset, [task] = resume.load_data(run.plan, None)
    nearest = []
    with FeatureStore(dataset, run.plan.data, run.plan.evaluation.batch_size) as store:
        for encoder in map(run.encoder, TIMES):
            test, train = (store.features(encoder, images) for images in (task.test, task.train))
            similarity = test @ train.T / np.linalg.norm(train, axis=1)
            nearest.append(task.train[np.argsort(-similarity)[:, :NEAREST]])
    before, after = (dataset.labels[np.stack(nearest)] == dataset.labels[task.test, None]).mean(
        axis=-1
    )
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(after - before >= 0.5))

    for row, i in zip(rows, chosen, strict=False):
        query, cells = task.test[i], [row[0], *row[2 : 2 + NEAREST], *row[3 + NEAREST :]]
        for axes, image in zip(cells, [query, *nearest[0][i], *nearest[1][i]], strict=True):
            axes.imshow(dataset.read(image, Preprocessing.of(run.plan.data).centre)[0])
            axes.set(visible=True, xticks=[], yticks=[])
            is_same = dataset.labels[image] == dataset.labels[query]
            axes.spines[:].set(color="none" if is_same else "#d55e00", linewidth=3.5)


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
        draw([next(rows) for _ in range(count)], Run.open(arguments.runs / f"default-{domain}"))
    for column, title in zip((0, 2, 3 + NEAREST), ("Query", *TIMES.values()), strict=True):
        grid[0, column].set_title(title, loc="left", fontsize=10).set_in_layout(column == 0)
    figure.savefig(arguments.out, dpi=100)


if __name__ == "__main__":
    main()
