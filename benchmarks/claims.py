"""Compares runs seed by seed, for the studies of configs/augneg_domains.py and glad_small.py.

    python benchmarks/claims.py augneg runs/augneg
    python benchmarks/claims.py glad runs/glad --plot=docs/attention.png

A run's directory is named ROW-seed=N. An interval is Student's, at 95%, of the paired differences.
"""

import argparse
import collections
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from cssl_jax.evaluation import metrics
from cssl_jax.runs.store import RunStore

Runs = dict[str, list[dict[str, Any]]]  # By row, each seed's evaluations.
GLAD_ROWS = {
    "control": "Masked, one task",
    "masked": "Masked, three tasks",
    "finetune": "Then supervised",
    "glad": "Then supervised with GLAD",
}


def read(workdir: Path) -> Runs:
    runs: Runs = collections.defaultdict(list)
    for file in sorted(workdir.glob("*-seed=*/results.json")):
        if not RunStore.open(file.parent).is_finished():
            raise SystemExit(f"{file.parent} has not finished. Finish it, or move it away.")
        found = json.loads(file.read_text())["evaluations"]
        row = file.parent.name.partition("-seed=")[0].removeprefix("augneg_domains-")
        runs[row].append({name.partition(":")[0]: each for name, each in found.items()})
    return runs


def forgetting(evaluation: dict[str, Any]) -> float:
    found = metrics.forgetting(evaluation["accuracy"])
    return np.nan if found is None else found  # A joint run has none.


def compare(title: str, values: dict[str, list[float]], pairs: list[tuple[str, str]]) -> None:
    print(title)
    for row, own in values.items():
        print(f"  {row}: {np.mean(own):.1f} ± {np.std(own, ddof=1):.1f} {np.round(own, 1)}")
    for old, new in pairs:
        low, high = stats.ttest_rel(values[new], values[old]).confidence_interval()
        print(f"  {new} less {old}: {(low + high) / 2:+.1f} ({low:+.1f} to {high:+.1f})")


def augneg(runs: Runs) -> None:
    order = itertools.combinations(("finetune", "cassle", "augneg"), 2)
    pairs = [(f"{o}-{a}", f"{o}-{b}") for a, b in order for o in ("simclr", "moco")]
    measures = {
        "Final k-NN accuracy": lambda knn: knn["final"],
        "Forgetting": forgetting,
        "The unseen domain": lambda knn: knn["accuracy"][-1][-1],
    }
    for title, measure in measures.items():
        values = {row: [measure(each["knn"]) for each in own] for row, own in runs.items()}
        compare(title, values, pairs)


def glad(runs: Runs, plot: Path | None) -> None:
    for method in "finetune", "linear":
        values = {row: [each[method]["final"] for each in runs[row]] for row in GLAD_ROWS}
        compare(method, values, list(itertools.pairwise(GLAD_ROWS)))
    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = {
        "Attention distance (px)": lambda found: found["distance"].mean(-1),
        "Attention entropy": lambda found: found["entropy"].mean(-1),
        "Std of the entropy between heads": lambda found: found["entropy"].std(-1),
    }
    for axes, (title, measure) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for row, label in GLAD_ROWS.items():
            seeds = [each["attention"]["also"] for each in runs[row]]
            last = {key: np.array([s[key]["trained"][-1][0] for s in seeds]) for key in seeds[0]}
            means, stds = measure(last).mean(0), measure(last).std(0, ddof=1)
            axes.errorbar(range(len(means)), means, stds, marker="o", capsize=3, label=label)
            print(f"{title}, {row}: {np.round(means, 2)}")
        axes.set(title=title, xlabel="Block", xticks=range(len(means)))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    if plot:
        figure.savefig(plot, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("augneg", "glad"))
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--plot", type=Path, help="for the attention by block")
    arguments = parser.parse_args()
    runs = read(arguments.workdir)
    if arguments.study == "augneg":
        augneg(runs)
    else:
        glad(runs, arguments.plot)


if __name__ == "__main__":
    main()
