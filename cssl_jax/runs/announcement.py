"""What a run says before its long work: what it will do, and how long that should take."""

import logging
import time
from collections.abc import Sequence

import numpy as np

from cssl_jax.config import checks
from cssl_jax.config.plan import Plan
from cssl_jax.data import Task
from cssl_jax.errors import number_of
from cssl_jax.ops import parallel
from cssl_jax.runs.judging.scoring import Scorer
from cssl_jax.system import accelerators

log = logging.getLogger(__name__)

_COMPILING_SECONDS = 40
_PROBING_SECONDS = 3  # For one encoder on one task.


def devices() -> None:
    every = parallel.devices()
    log.info("Devices: %d × %s.", len(every), every[0].device_kind)
    if warning := accelerators.unused_gpu():
        log.warning("%s", warning)


def announce(scorer: Scorer, plan: Plan, tasks: Sequence[Task], first: int, run_step: int) -> None:
    """Of the stages from `first` on."""
    run = scorer.run
    stages = [i for i in range(first, len(run.stages)) if i not in run.history.skipped]
    if stages:
        steps = sum(run.steps[i] for i in stages) - (run_step - sum(run.steps[:first]))
        _work(
            plan, [np.concatenate([tasks[i].train for i in run.stages[s]]) for s in stages], steps
        )
        _duration(
            scorer, plan, [tasks[i] for s in stages for i in run.stages[s]], len(stages), steps
        )


def _work(plan: Plan, images: Sequence[np.ndarray], steps: int) -> None:
    """`images` are those of each stage that is to come, and `steps` what is left of them."""
    devices, batch_size = parallel.devices(), plan.train.batch_size
    objective = plan.applied_objective
    work = f"{number_of(steps, 'step')} of {batch_size} images"
    if objective.single_pass:
        work = f"one pass over {number_of(sum(map(len, images)), 'image')}"
    if objective.takes_gradient:
        given, rate = plan.optimizer.learning_rate, plan.optimizer.peak_rate(batch_size)
        work += f", at a peak learning rate of {rate:.3g}"
        if rate != given:
            work += f" (optimizer.learning_rate is {given:g} per {plan.optimizer.base_batch_size})"
    methods = " with ".join(plan.method_names) if objective.takes_gradient else plan.method_names[0]
    log.info("Training %s on %d × %s: %s.", methods, len(devices), devices[0].device_kind, work)
    checks.warn_of_recipe(plan, min(map(len, images)))


def _duration(scorer: Scorer, plan: Plan, tasks: Sequence[Task], stages: int, steps: int) -> None:
    """From the time of one batch's features. It is known where they are kept, as in `adapt`."""
    run = scorer.run
    if plan.evaluation.pixels != "embed" or not run.has_encoder(None):
        return
    encoder, size = run.encoder(None).only("encoder"), plan.evaluation.batch_size
    trained, objective = np.concatenate([task.train for task in tasks]), plan.applied_objective
    times = [
        time.perf_counter() for _ in scorer.cache.compute(encoder, np.resize(trained, 3 * size))
    ]
    per_image = min(np.diff(times)) / size  # The first batch is mostly compilation.

    scored = [task.images for task in tasks if len(task.test) and plan.evaluation.methods]
    seen = np.unique(np.concatenate([trained if objective.single_pass else trained[:0], *scored]))
    passes: float = scorer.cache.count_missing(encoder, seen)
    cost = 1.0  # Of a view in training, in forward passes.
    if objective.takes_gradient:
        passes += len(seen) * min(stages, plan.evaluation.recent_tasks or stages)
        passes += stages * len(plan.guard.path) * plan.guard.images * plan.guard.is_on
        passes += stages * len(trained) if plan.whitening_step else 0
        module = plan.train_step.encoder
        cost += 3 * (plan.optimizer.last_blocks(module) / len(module.blocks) or 1)
        cost += not plan.is_finetuning
    passes += steps * plan.train.batch_size * objective.views * cost
    probes = len(scored) + stages * min(len(scored), plan.evaluation.recent_tasks or len(scored))
    seconds = passes * per_image + _COMPILING_SECONDS + _PROBING_SECONDS * probes
    minutes = max(1, round(seconds / 60))
    words = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{minutes} min"
    log.info("It should take about %s, with the scores.", words)
