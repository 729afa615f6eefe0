"""A whole run. For each task: begin, train, end, save, evaluate."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from cssl_jax import parallel, plasticity, pretrained
from cssl_jax.checkpoints import Checkpoints, Position
from cssl_jax.config import keys
from cssl_jax.config.plan import Plan, check_devices, resolve
from cssl_jax.data import sources
from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Task
from cssl_jax.errors import UserError
from cssl_jax.models.model import Model
from cssl_jax.monitor import Monitor
from cssl_jax.run_directory import RunDirectory
from cssl_jax.scoring import Scorer
from cssl_jax.summary import summarise
from cssl_jax.training import Trainer

log = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: Path) -> str:
    """Starts or resumes the run in `workdir`, and returns its closing tables."""
    plan, run = resolve(config), RunDirectory(workdir)
    check_devices(plan, training=True)
    run.check_plan(plan)
    dataset = sources.load(plan.data, plan.scenario.domains)
    tasks = plan.scenario.tasks(dataset, plan.seed, plan.evaluation.validation)
    start = pretrained.load(plan) if plan.encoder.init_from and not run.has_training else None
    with run.lock(), Loader(dataset, plan.data, _trained_on(tasks)) as loader:
        run.prepare(plan, dataset, tasks)
        with Scorer(run, plan, loader) as scorer:
            if run.is_finished:
                log.info("The run in %s has finished its training.", workdir)
            else:
                log.info("Data: %s\nRun directory: %s", dataset.origin, workdir)
                _train_stages(plan, run, loader, scorer, tasks, start)
            scorer.catch_up()
            return summarise(scorer.results, scorer.names.values(), bool(plan.encoder.init_from))


def evaluate(workdir: Path, overrides: Mapping[str, str], baseline: Path | None = None) -> str:
    """Scores a run's stored encoders with other evaluation settings, and returns the tables."""
    run = RunDirectory(workdir)
    stored = run.plan()
    config = ConfigDict(stored.to_dict(), type_safe=False)
    keys.override(config, overrides)
    transfer = config.evaluation.transfer
    if (transfer.name or transfer.path) and "evaluation.methods" not in overrides:
        config.evaluation.methods = [m for m in config.evaluation.methods if m != "head"]
    plan = resolve(config)
    changed = keys.differences(stored, plan)
    if fixed := [key for key in changed if not key.startswith("evaluation.")]:
        raise UserError(
            f"{fixed[0]} was fixed when the run was trained. `evaluate` takes the keys "
            "evaluation.*, such as evaluation.transfer.path for other data, and data.path if the "
            "data have moved."
        )
    check_devices(plan, training=False)
    if not any(run.path.glob("encoders/*.safetensors")):
        raise UserError(f"{workdir} has no encoder yet. Train it first.")
    with run.lock(), Scorer(run, plan) as scorer:
        results, names = scorer.results, scorer.names.values()
        # Plasticity is about tasks still to come, which have no head yet.
        ahead = [
            name for method, name in scorer.names.items() if method not in ("head", "attention")
        ]
        if baseline:
            plasticity.check(run, RunDirectory(baseline), plan.evaluation, results, ahead)
        scorer.catch_up()
        if baseline:
            plasticity.add(results, RunDirectory(baseline), ahead)
            run.write_results(results)
        return summarise(results, names, bool(plan.encoder.init_from))


def _train_stages(
    plan: Plan,
    run: RunDirectory,
    loader: Loader,
    scorer: Scorer,
    tasks: Sequence[Task],
    start: Model | None,
) -> None:
    stages = run.stages()
    images = [np.concatenate([tasks[i].train for i in stage]) for stage in stages]
    run_steps = sum(plan.train.steps(len(each)) for each in images)
    if stages:
        _announce(plan, images, run_steps)
    with Checkpoints(run.checkpoints, plan.checkpoint) as checkpoints:
        if at := checkpoints.latest():
            classes = [loader.classes(each) for each in images[: at.task + 1]]
            state = checkpoints.restore(plan.learner.state_like(classes, at.ended))
            log.info("Resuming task %d at step %d of %d.", at.task, state.step, state.steps)
        elif run.has_training:
            raise UserError(
                f"{run.checkpoints} has been emptied, so the run cannot go on. "
                "Restore it, or choose another --workdir."
            )
        else:
            if start and run.encoder_file(None).exists():  # The scores so far belong to this one.
                start = run.encoder(None, plan.data.image_size)
            at = Position(task=-1, run_step=0, ended=True)
            state = plan.learner.init(plan.seed, start)
            run.write_encoder(None, state)
            scorer.catch_up()
        if not stages:
            return

        with Monitor(run.tensorboard, at.run_step, run_steps) as monitor:
            trainer = Trainer(plan.learner, plan.train, loader, monitor, checkpoints)
            for index in range(max(at.task, 0), len(stages)):
                is_joint = len(stages[index]) > 1
                label = "All tasks" if is_joint else f"Task {index} ({index + 1} of {len(stages)})"
                monitor.describe(label)
                if index > at.task:
                    state = trainer.begin(state, index, images[index])
                if index > at.task or not at.ended:
                    state = trainer.finish(state, images[index])
                    trainer.save(state, ended=True)
                run.write_encoder(stages[index][-1], state)
                monitor.describe(f"{label}, scoring")
                monitor.record(scorer.catch_up())


def _trained_on(tasks: Sequence[Task]) -> np.ndarray:
    return np.concatenate([task.train for task in tasks if not task.held_out])


def _announce(plan: Plan, images: list[np.ndarray], run_steps: int) -> None:
    devices, batch_size = parallel.devices(), plan.train.batch_size
    log.info(
        "Training %s with %s on %d × %s: %s steps of %d images, at a peak learning rate of %.3g.",
        *(plan.objective_name, plan.strategy_name, len(devices), devices[0].device_kind),
        *(f"{run_steps:,}", batch_size, plan.optimizer.peak_rate(batch_size)),
    )
    if (fewest := min(map(len, images))) < batch_size:
        log.warning(
            "A task has only %d images, so a batch of %d repeats some. "
            "Consider a lower train.batch_size.",
            *(fewest, batch_size),
        )
    if plan.optimizer.warmup_epochs >= plan.train.epochs:
        log.warning("Each task ends within the warm-up. Consider a lower optimizer.warmup_epochs.")
