"""What `cssl_jax` exports."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cssl_jax import experiment
from cssl_jax.config import plugins
from cssl_jax.config.loading import digest_name, load_config
from cssl_jax.config.plan import resolve
from cssl_jax.errors import UserError
from cssl_jax.features.classifier import Classifier
from cssl_jax.features.index import FeatureFile
from cssl_jax.objectives.base import Objective, TwoView
from cssl_jax.report.summary import summarise
from cssl_jax.runs.run import Run
from cssl_jax.strategies.base import Strategy
from cssl_jax.system import console, paths

__all__ = ["Classifier", "Objective", "Strategy", "TwoView", "load_config", "load_encoder", "run"]

log = logging.getLogger(__name__)


def run(
    config: ConfigDict | str,
    workdir: str | os.PathLike | None = None,
    *,
    objective: Objective | None = None,
    strategy: Strategy | None = None,
    callbacks: Sequence[Callable[[dict[str, float], int], object]] = (),
) -> dict[str, Any]:
    """Starts or resumes a run, and prints its tables.

    Args:
        config: From `load_config`, or the text to give to that.
        workdir: The run's directory. By default it is under `runs/`, named after the config.
        objective: Your own instance, in place of the config's. The rest of the recipe stays.
        strategy: Likewise.
        callbacks: Each is called as `callback(metrics, step)`, on the first host, with the step
            counted over all tasks. A logged step gives its losses and the `task`. A task's end
            gives its mean accuracies, the `task` and `tasks_done`.

    Returns:
        The content of the run's `results.json`. With a guard, look at its `verdicts`.

    Raises:
        ValueError: For a fault in the config, the data or the directory.

    >>> results = run(load_config("demo:moco,cassle"), "runs/first")
    >>> results["evaluations"]["linear"]["final"]
    """
    config, own = plugins.split(load_config(config) if isinstance(config, str) else config)
    given = {"objective": objective, "strategy": strategy}
    own |= {k: plugins.checked(k, method) for k, method in given.items() if method is not None}
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise UserError("callbacks must be a list of functions, each taking the metrics and step.")
    resolved = resolve(config, own)
    console.show_log()
    path = paths.locate(workdir or Path("runs", digest_name(resolved)))
    stored, results, names, files, _ = experiment.train(resolved, path, callbacks)
    console.show(summarise(stored, results, names, files))
    return results.as_stored()


def load_encoder(
    run: str | os.PathLike, task: int | str | None = None, *, index: str | os.PathLike | None = None
) -> Callable[[Iterable[Any]], np.ndarray]:
    """One of a run's stored encoders, with its preprocessing.

    Args:
        run: The run's directory.
        task: The encoder is as it was after this task, or with "start" before any. By default it
            is the current one, with a warning if the run has not finished.
        index: In place of `task`, a file from `cssl-jax embed`. The encoder is the one that made
            it, whatever the run has learned since, so its features compare with the file's.

    Returns:
        A function from a sequence of paths, PIL images or uint8 arrays to their features, as
        float32 [image, feature].
    """
    opened = Run.open(paths.locate(run))
    if index is not None:
        if task is not None:
            raise UserError("An index names its own encoder. Give either task or index.")
        return opened.source_of(FeatureFile.open(paths.locate(index)))[0].__call__
    chosen = opened.select(task)
    is_doubtful = chosen.is_provisional or chosen.is_rejected
    log.log(logging.WARNING if is_doubtful else logging.INFO, "%s", chosen.about)
    return chosen.encoder.__call__  # Whatever else it has would have to be kept.
