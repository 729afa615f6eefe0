"""The columns of a report's summary. One entry here gives a column in every format."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cssl_jax.evaluation import metrics
from cssl_jax.report.groups import Snapshot, differing_keys
from cssl_jax.runs.results import is_sequence, mean_over_trained
from cssl_jax.system.formats import Evaluation

_RESERVOIR = "strategy.reservoir_size"


class Column(NamedTuple):
    meaning: str
    value: Callable[..., float | None]  # One run's. The report averages over seeds.
    digits: int = 1
    better: int = 0  # 1 for higher, and -1 for lower.


# Of an evaluation. Each value takes the run, its entry in the results, and all the report's runs.
ACCURACY = {
    "before": Column(
        "the accuracy in percent before any training, as a mean over the trained tasks that the "
        "last encoder was scored on.",
        lambda run, entry, runs: mean_over_trained(entry, entry["untrained"]),
    ),
    "final": Column(
        "the same after all training.",
        lambda run, entry, runs: mean_over_trained(
            entry, [entry["untrained"], *entry["accuracy"]][-1]
        ),
        better=1,
    ),
    "forgetting": Column(
        "how far earlier tasks end below their best since their training. Lower is better.",
        lambda run, entry, runs: (
            metrics.forgetting(entry["accuracy"]) if is_sequence(entry) else None
        ),
        better=-1,
    ),
    "forward transfer": Column(
        "what a task has gained from the earlier ones, just before its training.",
        lambda run, entry, runs: (
            metrics.forward_transfer(entry["accuracy"], entry["untrained"])
            if is_sequence(entry)
            else None
        ),
        better=1,
    ),
}
TRADE_OFF = {
    "backward transfer": Column(
        "how earlier tasks changed after their training. Below 0 is forgetting.",
        lambda run, entry, runs: entry.get("backward_transfer"),
        better=1,
    ),
    "stability": Column(
        "how far earlier tasks end below their best at any time. Lower is better.",
        lambda run, entry, runs: entry.get("stability"),
        better=-1,
    ),
    "plasticity": Column(
        "accuracy on tasks still to come, less what fine-tuning has after them. Higher is better.",
        lambda run, entry, runs: next(iter(plasticity(run, entry, runs).values()), None),
        better=1,
    ),
}
# Of an encoder. Each value takes its feature statistics in the results.
FEATURES = {
    "loss": Column(
        "the training loss at the end. It compares only runs of the same methods.",
        lambda measured: measured.get("loss"),
        digits=3,
    ),
    "spread": Column(
        "1 where the features are spread evenly, and 0 where they have collapsed.",
        lambda measured: measured.get("spread"),
        digits=3,
    ),
    "effective rank": Column(
        "about how many dimensions the features use.",
        lambda measured: measured.get("effective_rank"),
    ),
}
# Of a run. Each value takes that.
COST = {
    "seconds per step": Column(
        "the median over the logged steps. It compares only runs on equal machines.",
        lambda run: _seconds_per_step(run),
        digits=2,
        better=-1,
    ),
    "stored images": Column(
        "the most images that the strategy keeps from task to task.",
        lambda run: None if "strategy" in run.plan.own else run.config.get(_RESERVOIR, 0),
        digits=0,
    ),
}
ALL = ACCURACY | TRADE_OFF | FEATURES | COST


def _seconds_per_step(run: Snapshot) -> float | None:
    rates = run.directory.curves().get("speed/images_per_second")
    return run.plan.train.batch_size / statistics.median(rates.values()) if rates else None


def plasticity(run: Snapshot, entry: Evaluation, runs: Sequence[Snapshot]) -> dict[str, float]:
    """By baseline, best first: the fine-tuning runs most like this one, then the stored ones."""
    if not is_sequence(entry):
        return {}
    wanted = run.plan.method_names[0], run.plan.seed, run.tasks
    others = [r for r in runs if (r.plan.method_names[0], r.plan.seed, r.tasks) == wanted]
    others.sort(key=lambda other: (len(differing_keys(run, other)), other is not run))
    values = {
        other.name: metrics.plasticity(entry["accuracy"], twin["accuracy"])
        for other in others
        if other.plan.is_finetuning
        if (twin := other.final_entry(entry["settings"])) and is_sequence(twin)
    }
    stored = dict(reversed(entry.get("plasticity", {}).items()))
    return {name: v for name, v in [*values.items(), *stored.items()] if v is not None}
