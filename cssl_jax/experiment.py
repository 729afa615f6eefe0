"""A whole run. For each task: begin, train, end, store, score."""

import contextlib
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cssl_jax.config import checks
from cssl_jax.config.plan import Plan
from cssl_jax.data import Data, Loader, Task
from cssl_jax.errors import UserError, explaining_memory
from cssl_jax.runs import (
    announcement,
    directory,
    plasticity,
    pretrained,
    provenance,
    resume,
    resume_checks,
)
from cssl_jax.runs.directory import Run
from cssl_jax.runs.results import Results
from cssl_jax.runs.scoring import Scorer
from cssl_jax.system import formats
from cssl_jax.training.checkpoints import Checkpoints
from cssl_jax.training.loop import Trainer
from cssl_jax.training.monitor import Monitor

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    run: Run
    results: Results
    evaluations: list[str]  # The names of those that were asked for.
    files: list[Path]


@explaining_memory()
def train(plan: Plan, path: Path) -> Outcome:
    """Starts, resumes or continues the run at `path`."""
    resume_checks.check_hosts(plan)
    plan, earlier = resume_checks.check(path, plan)
    checks.check_devices(plan, training=True)
    dataset, tasks = data = plan.load_data(resume_checks.past(earlier))
    log.info("Data: %s. %s", dataset.origin, plan.scenario.describe(dataset))
    checks.check_data(plan, data)
    start = None
    if plan.encoder.init_from and not earlier:
        plan, start = pretrained.downloaded(Run.find(path), plan) or pretrained.load(plan)
    trained_on = np.concatenate([task.train for task in tasks if not task.held_out])
    with directory.lock(path), Loader(dataset, plan.data, trained_on) as loader:
        run = resume_checks.prepare(path, plan, data)
        with Scorer(run, plan, loader, tasks) as scorer:
            if run.is_finished():
                log.info("The run in %s has finished its training.", path)
                with Monitor(sum(run.steps), sum(run.steps), path) as monitor:
                    _score(scorer, monitor)
            else:
                log.info("Run directory: %s", path)
                _train_tasks(run, plan, start, loader, tasks, scorer)
            return _close(scorer, data)


def _train_tasks(
    run: Run,
    plan: Plan,
    start: pretrained.Start | None,
    loader: Loader,
    tasks: list[Task],
    scorer: Scorer,
) -> None:
    step, folder = plan.train_step, run.path / formats.CHECKPOINTS
    images = [np.concatenate([tasks[i].train for i in stage]) for stage in run.stages]
    with Checkpoints(folder, plan.checkpoint, plan.scenario.is_open_ended) as checkpoints:
        saved = resume.last_state(run, step, checkpoints, images)
        at, state = saved or resume.first_state(run, step, start)
        resume.forget_from(run, at.task + at.ended, scorer.results)
        provenance.record(run.files, run.tasks, at.run_step)
        if to_come := images[at.task + at.ended :]:
            announcement.training(plan, to_come, steps := sum(run.steps) - at.run_step)
            announcement.duration(scorer, tasks, len(to_come), steps)

        with Monitor(at.run_step, sum(run.steps), run.path) as monitor:
            trainer = Trainer(
                step, plan.train, loader, monitor, checkpoints, features=scorer.cache.features
            )
            if at.ended:  # The run may have stopped before these two.
                if saved:
                    resume.store(run, trainer, state, images)
                _score(scorer, monitor)
            for index in range(at.task + at.ended, len(images)):
                is_merged = len(run.stages[index]) > 1
                label = "All tasks" if is_merged else f"Task {index} ({index + 1} of {len(images)})"
                monitor.describe(label)
                if index > at.task:
                    state = trainer.begin(state, index, images[index])
                with trainer.saving_on_signal():
                    state = trainer.train(state, images[index])
                    state = trainer.end(state, images[index])
                resume.store(run, trainer, state, images)
                monitor.describe(f"{label}, scoring")
                _score(scorer, monitor)


@explaining_memory()
def evaluate(run: Run, plan: Plan, baseline: Run | None) -> Outcome:
    """Scores a run's stored encoders by the evaluation settings of `plan`."""
    resume_checks.check_hosts(plan)
    checks.check_devices(plan, training=False)
    if not any(name.endswith(".safetensors") for name in run.files.names(formats.ENCODERS)):
        raise UserError(f"{run.path} has no encoder yet. Train it first.")
    with directory.lock(run.path), Scorer(run, plan) as scorer:
        if baseline:
            plasticity.check(scorer, baseline)
        scorer.catch_up()
        if baseline:
            plasticity.add(scorer, baseline)
        return _close(scorer, None)


def _score(scorer: Scorer, monitor: Monitor) -> None:
    scorer.catch_up()
    if monitor.run_step:
        monitor.record(scorer.latest_means())


def _close(scorer: Scorer, data: Data | None) -> Outcome:
    """Writes the report, if the run has none that is current."""
    run, files = scorer.run, [formats.RESULTS]
    if scorer.plan.evaluation.report and run.is_finished():
        if not run.files.has(formats.REPORT):
            from cssl_jax.report import page  # Matplotlib is slow to import.

            with contextlib.suppress(UserError):  # The report says that the images are missing.
                data = data or resume_checks.own_data(run, scorer.plan)
            run.files.write(formats.REPORT, page.of_run(run, data))
        files.append(formats.REPORT)
    return Outcome(run, scorer.results, list(scorer.names.values()), [run.path / f for f in files])
