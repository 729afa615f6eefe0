"""What can be said of each encoder without labels: its loss, and how varied its features are."""

from collections.abc import Sequence

import numpy as np
import scipy.special

from cssl_jax.config.plan import Plan
from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Task
from cssl_jax.data.shuffling import sample
from cssl_jax.evaluation import features, metrics
from cssl_jax.results import UNTRAINED, Results
from cssl_jax.run_directory import RunDirectory
from cssl_jax.watch import COLLAPSED, warn_of_collapse

_IMAGES = 1024


def catch_up(
    run: RunDirectory, plan: Plan, loader: Loader, tasks: Sequence[Task], results: Results
) -> None:
    """Measures the stored encoders that lack it, each on a sample of its own task's images."""
    stages = run.stages()
    for row in range(UNTRAINED, len(stages)):
        task = None if row == UNTRAINED else stages[row][-1]
        if results.has_features(row) or not run.has_encoder(task):
            continue
        own = stages[max(row, 0)] if stages else [0]
        images = sample(np.concatenate([tasks[i].train for i in own]), _IMAGES)
        figures: dict[str, float | None] = {"spread": None, "effective_rank": None}
        if len(images) > 1:
            encoder, size = run.encoder(task, plan.data.image_size), plan.evaluation.batch_size
            found = features.extract(encoder, plan.centre_views, loader, images, size)
            figures = {"spread": (value := spread(found)), "effective_rank": effective_rank(found)}
            if task is not None and value < COLLAPSED:
                warn_of_collapse(f"after task {task}", value)
        if task is not None:
            figures = {"loss": _closing_loss(run, row), **figures}
        results.record_features(row, figures)
        run.write_results(results)


def spread(rows: np.ndarray) -> float:
    """The root of the unit features' total variance: 1 where they point every way, 0 if one."""
    rows = rows.astype(np.float64)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    return round(float(np.sqrt(rows.var(axis=0).sum())), 4)


def effective_rank(rows: np.ndarray) -> float:
    """exp of the entropy of the centred features' singular values (Roy and Vetterli, 2007)."""
    values = np.linalg.svd(rows - rows.mean(axis=0, dtype=np.float64), compute_uv=False)
    if not values.any():
        return 0.0
    return round(float(np.exp(scipy.special.entr(values / values.sum()).sum())), 2)


def _closing_loss(run: RunDirectory, row: int) -> float | None:
    """The mean of what was logged in the last tenth of the task."""
    steps = run.steps()[: row + 1]
    closing = range(sum(steps) - steps[-1] // 10, sum(steps) + 1)
    return metrics.mean(v for step, v in run.curves().get("loss", {}).items() if step in closing)
