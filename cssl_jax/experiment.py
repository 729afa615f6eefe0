"""A whole run. For each task: begin, train, end, judge, store, score."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cssl_jax.config import checks
from cssl_jax.config.plan import Plan
from cssl_jax.data import Data, Loader, Task
from cssl_jax.errors import DivergedError, UserError, explaining_memory, printable
from cssl_jax.models import Model
from cssl_jax.runs import (
    announcement,
    directory,
    pretrained,
    provenance,
    resume_checks,
    rollback,
    starting,
)
from cssl_jax.runs.directory import Run
from cssl_jax.runs.judging import plasticity, verdicts
from cssl_jax.runs.judging.guard import Guard
from cssl_jax.runs.judging.scoring import Scorer
from cssl_jax.runs.results import Results
from cssl_jax.runs.resume import States
from cssl_jax.system import formats, paths
from cssl_jax.training.checkpoints import Checkpoints
from cssl_jax.training.loop import Trainer
from cssl_jax.training.monitor import Callback, Monitor
from cssl_jax.training.state import TrainState

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    run: Run
    results: Results
    evaluations: list[str]  # The names of those that were asked for.
    files: list[Path]
    verdicts: Sequence[formats.Verdict] = ()  # Those that this call has come to.


@explaining_memory()
def train(plan: Plan, path: Path, callbacks: Sequence[Callback] = ()) -> Outcome:
    """Starts, resumes or continues the run at `path`."""
    announcement.devices()
    paths.refresh(path)
    resume_checks.check_hosts(plan)
    plan, earlier = resume_checks.check(path, plan)
    checks.check_devices(plan, training=True)
    dataset, tasks = data = plan.load_data(resume_checks.past(earlier))
    log.info("Data: %s. %s", dataset.about, plan.scenario.describe(dataset))
    plan = plan.with_data(pixel_range=dataset.pixel_range or plan.data.pixel_range)
    if earlier:
        checks.check_data(plan, data)
    plan, start = (plan, None) if earlier else starting.checked(plan, data, Run.find(path))
    trained_on = np.concatenate([task.train for task in tasks if not task.held_out])
    with directory.lock(path), Loader(dataset, plan.data, trained_on) as loader:
        run = resume_checks.prepare(path, plan, data)
        trained = run.trained_stages()
        with Scorer(run, plan, loader, tasks) as scorer:
            if run.is_finished():
                log.info("The run in %s has finished its training.", path)
                with Monitor(sum(run.steps), sum(run.steps), path) as monitor:
                    _score(scorer, monitor)
            else:
                log.info("Run directory: %s", path)
                _train_tasks(run, plan, start, loader, tasks, scorer, callbacks)
            new = [verdict for stage, verdict in run.history.verdicts.items() if stage >= trained]
            return _close(scorer, data)._replace(verdicts=new)


def _train_tasks(
    run: Run,
    plan: Plan,
    start: pretrained.Start | None,
    loader: Loader,
    tasks: list[Task],
    scorer: Scorer,
    callbacks: Sequence[Callback],
) -> None:
    images = [np.concatenate([tasks[i].train for i in stage]) for stage in run.stages]
    plans, latest = run.history.plans(plan, len(images) + 1), run.history.latest(plan)
    with contextlib.ExitStack() as closing:
        guard = None
        if latest.guard.is_on:
            guard = closing.enter_context(Guard(latest, loader.dataset, tasks, scorer.cache))
        folder = run.path / formats.CHECKPOINTS
        checkpoints = closing.enter_context(Checkpoints(folder, plan.checkpoint))
        states = States(run, plans, checkpoints, images)
        at, state = states.latest(start)
        states.forget_from(first := at.task + at.ended, scorer.results)
        provenance.record(run.files, run.tasks, at.run_step)
        announcement.announce(scorer, plans[first], tasks, first, at.run_step)
        monitor = closing.enter_context(Monitor(at.run_step, sum(run.steps), run.path, callbacks))

        features = scorer.cache.features
        trainers = [
            Trainer(own.train_step, own.train, loader, monitor, checkpoints, features=features)
            for own in plans
        ]
        if at.ended:  # The run may have stopped before these two.
            if first:
                states.store(trainers[at.task], state)
            _score(scorer, monitor)
        for stage, trainer in list(enumerate(trainers))[first : len(images)]:
            is_merged = len(run.stages[stage]) > 1
            label = "All tasks" if is_merged else f"Task {stage} ({stage + 1} of {len(images)})"
            monitor.describe(label)
            kept = None
            if stage in run.history.skipped:
                verdicts.skip(run, stage)
            else:
                if stage > first and plans[stage] is not plans[stage - 1]:
                    state = states.before(stage)
                if stage > at.task:
                    state = trainer.begin(state, stage, images[stage], len(run.stages[stage]))
                kept = _train_and_judge(states, trainer, state, guard)
            state, encoder = kept or (states.pass_over(trainer, stage), None)
            states.store(trainer, state, encoder)
            monitor.describe(f"{label}, scoring")
            _score(scorer, monitor)


def _train_and_judge(
    states: States, trainer: Trainer, state: TrainState, guard: Guard | None
) -> tuple[TrainState, Model | None] | None:
    """The saved state of the task's end, with any encoder that was judged. None if turned down."""
    stage = int(state.task)
    try:
        with trainer.saving_on_signal():
            was_saved, images = int(state.step) == int(state.steps), states.images[stage]
            state = trainer.train(state, images)
            if not guard:
                trainer.save(state := trainer.end(states.averaged(state), images), ended=True)
                return state, None
            if not was_saved:  # Judging takes a while, and may be stopped.
                trainer.save(state, ended=False)
        if kept := guard.judge(states, trainer, states.averaged(state)):
            trainer.save(kept[0], ended=True)
        return kept
    except DivergedError as error:
        verdicts.diverged(states.run, stage, error, goes_on=bool(guard))
        if not guard:
            raise
        return None


@explaining_memory()
def evaluate(run: Run, plan: Plan, baseline: Run | None) -> Outcome:
    """Scores a run's stored encoders by the evaluation settings of `plan`."""
    resume_checks.check_hosts(plan)
    checks.check_devices(plan, training=False)
    if not any(name.endswith(".safetensors") for name in run.files.names(formats.ENCODERS)):
        raise UserError(f"{printable(run.path)} has no encoder yet. Train it first.")
    run = rollback.settled(run)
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
        monitor.record_task(scorer.run.trained_stages() - 1, scorer.latest_means())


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
