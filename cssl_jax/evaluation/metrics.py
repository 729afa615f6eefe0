"""Summaries of an accuracy matrix: a[t][i] is task i's accuracy after training task t.

Only trained tasks count, and of those only the ones that have every accuracy that a summary needs.
"""

from collections.abc import Iterable, Sequence

import numpy as np

Matrix = Sequence[Sequence[float | None]]


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of those that could be scored."""
    known = [value for value in values if value is not None and not np.isnan(value)]
    return round(float(np.mean(known)), 4) if known else None


def backward_transfer(accuracy: Matrix) -> float | None:
    """mean_i (a[last][i] - a[i][i]) over all tasks but the last. Below 0 is forgetting."""
    a = _square(accuracy)
    return mean((a[-1] - np.diag(a))[:-1])


def stability(accuracy: Matrix) -> float | None:
    """S = mean_i (max_t a[t][i] - a[last][i]) over all tasks but the last (AugNeg's B.2)."""
    a = _square(accuracy)
    # A task's own head has no scores from before that task, and needs none.
    best = np.where(np.isnan(a) & ~np.tri(len(a), dtype=bool), -np.inf, a).max(axis=0)
    return mean((best - a[-1])[:-1])


def plasticity(accuracy: Matrix, finetuning: Matrix) -> float | None:
    """P = mean_t mean_{i>t} (a[t][i] - FT_i), FT_i being fine-tuning's a[i][i] (AugNeg's B.2)."""
    a, reference = _square(accuracy), np.diag(_square(finetuning))
    rows = [mean((a[t] - reference)[t + 1 :]) for t in range(len(a) - 1)]
    return None if None in rows else mean(rows)


def _square(accuracy: Matrix) -> np.ndarray:
    return np.array(accuracy, float)[:, : len(accuracy)]
