"""What can be said of each encoder without labels: its loss, and how varied its features are."""

from collections.abc import Callable, Sequence

import numpy as np

from cssl_jax.data import Task
from cssl_jax.data.shuffling import sample
from cssl_jax.evaluation import features, metrics
from cssl_jax.models import Model
from cssl_jax.runs.directory import Run
from cssl_jax.runs.results import UNTRAINED, Results
from cssl_jax.training.monitor import COLLAPSED, warn_of_collapse

_IMAGES = 1024


def add(
    run: Run,
    results: Results,
    tasks: Sequence[Task],
    extract: Callable[[Model, np.ndarray], np.ndarray],
) -> None:
    """Measures the stored encoders that lack it, each on a sample of its own task's images."""
    for row, task in enumerate(run.encoder_tasks, start=UNTRAINED):
        if results.has_features(row) or not run.has_encoder(task):
            continue
        own = run.stages[max(row, 0)] if run.stages else [0]
        images = sample(np.concatenate([tasks[i].train for i in own]), _IMAGES)
        spread = rank = None
        if len(images) > 1:
            x = extract(run.encoder(task), images)
            spread, rank = features.spread(x), features.effective_rank(x)
            if task is not None and spread < COLLAPSED:
                warn_of_collapse(f"after task {task}", spread)
        loss = {} if task is None else {"loss": _closing_loss(run, row)}
        results.record_features(row, {**loss, "spread": spread, "effective_rank": rank})
        run.write_results(results)


def _closing_loss(run: Run, row: int) -> float | None:
    """The mean of what was logged in the last tenth of the task."""
    steps = run.steps[: row + 1]
    closing = range(sum(steps) - steps[-1] // 10, sum(steps) + 1)
    return metrics.mean(v for step, v in run.curves().get("loss", {}).items() if step in closing)
