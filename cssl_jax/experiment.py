"""A whole run. For each task: begin, train, end, save, evaluate."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from cssl_jax import admission, health, parallel, plasticity, pretrained, provenance
from cssl_jax.checkpoints import Checkpoints, Position, restored
from cssl_jax.config import keys
from cssl_jax.config.plan import Plan, check_data, check_devices, resolve
from cssl_jax.data import sources
from cssl_jax.data.dataset import Dataset
from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Task
from cssl_jax.errors import ANEW, UserError
from cssl_jax.learner import TrainState
from cssl_jax.models.model import Model
from cssl_jax.monitor import Monitor
from cssl_jax.results import UNTRAINED
from cssl_jax.run_directory import REPORT, RunDirectory
from cssl_jax.scoring import Scorer
from cssl_jax.summary import summarise
from cssl_jax.training import Trainer

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        words = str(error).partition("\n")[0]
        is_memory = "RESOURCE_EXHAUSTED" in words or "out of memory" in words.lower()
        if isinstance(error, UserError) or not (is_memory or isinstance(error, MemoryError)):
            raise
        raise UserError(
            f"There is not enough memory ({words[:200]}).\nLower train.batch_size or "
            "data.image_size, or any objective.queue_size or strategy.reservoir_size, or use more "
            "devices or train.rematerialize=True. If it happened while scoring, lower "
            "evaluation.batch_size or "
            f"evaluation.finetune.batch_size.\n{ANEW}"
        ) from error


@_explaining_memory()
def train(plan: Plan, run: RunDirectory) -> str:
    """Starts, resumes or continues the run, and returns its closing tables."""
    admission.check_hosts(plan)
    check_devices(plan, training=True)
    plan = admission.inherit(run, plan)
    admission.check_plan(run, plan)
    past = admission.past(run) if plan.scenario.kind == "stream" else None
    dataset = sources.load(plan.data, plan.scenario.domains, past)
    tasks = plan.scenario.tasks(dataset, plan.seed, plan.evaluation.validation)
    check_data(plan, dataset, tasks)
    start = pretrained.load(plan) if plan.encoder.init_from and not run.has_training else None
    with run.lock(), Loader(dataset, plan.data, _trained_on(tasks)) as loader:
        admission.prepare(run, plan, dataset, tasks)
        with Scorer(run, plan, loader, tasks) as scorer:
            if run.is_finished:
                log.info("The run in %s has finished its training.", run.path)
                with Monitor(run.tensorboard, steps := sum(run.steps()), steps) as monitor:
                    _score(run, scorer, loader, tasks, monitor)
            else:
                words = plan.scenario.describe(dataset)
                log.info("Data: %s. %s\nRun directory: %s", dataset.origin, words, run.path)
                _train_stages(plan, run, loader, scorer, tasks, start)
            return _close(run, scorer, (dataset, tasks))


@_explaining_memory()
def evaluate(run: RunDirectory, overrides: Mapping[str, str], baseline: RunDirectory | None) -> str:
    """Scores a run's stored encoders with other evaluation settings, and returns the tables."""
    stored = run.plan()
    config = ConfigDict(stored.to_dict(), type_safe=False)
    keys.override(config, overrides)
    transfer = config.evaluation.transfer
    if (transfer.name or transfer.path) and "evaluation.methods" not in overrides:
        config.evaluation.methods = [m for m in config.evaluation.methods if m != "head"]
    plan = resolve(config, stored.own)
    changed = keys.differences(stored, plan)
    if fixed := [key for key in changed if not key.startswith("evaluation.")]:
        raise UserError(
            f"{fixed[0]} was fixed when the run was trained. `evaluate` takes the keys "
            "evaluation.*, such as evaluation.transfer.path for other data, and data.path if the "
            "data have moved."
        )
    admission.check_hosts(plan)
    check_devices(plan, training=False)
    if not any(name.endswith(".safetensors") for name in run.files.names("encoders")):
        raise UserError(f"{run.path} has no encoder yet. Train it first.")
    with run.lock(), Scorer(run, plan) as scorer:
        # Plasticity is about tasks still to come, which have no head yet.
        ahead = [
            name for method, name in scorer.names.items() if method not in ("head", "attention")
        ]
        if baseline:
            plasticity.check(run, baseline, plan.evaluation, scorer.results, ahead)
        scorer.catch_up()
        if not scorer.results.has_features(UNTRAINED) and not plan.evaluation.transfer:
            as_trained = dataclasses.replace(plan, evaluation=stored.evaluation)
            dataset, tasks = run.data(as_trained)
            with Loader(dataset, plan.data) as loader:
                health.catch_up(run, as_trained, loader, tasks, scorer.results)
        if baseline:
            plasticity.add(scorer.results, baseline, ahead)
            scorer.write()
        return _close(run, scorer, None)


def _train_stages(
    plan: Plan,
    run: RunDirectory,
    loader: Loader,
    scorer: Scorer,
    tasks: Sequence[Task],
    start: Model | None,
) -> None:
    stages, steps = run.stages(), run.steps()
    images = [np.concatenate([tasks[i].train for i in stage]) for stage in stages]
    is_stream = plan.scenario.kind == "stream"
    with Checkpoints(run.checkpoints, plan.checkpoint, keep_task_end=is_stream) as checkpoints:
        at, state = _resume(plan, run, checkpoints, images) or _begin(plan, run, start)
        run.forget_from(at.task + at.ended, scorer.results)
        provenance.record(run, at.run_step)
        if to_come := images[at.task + at.ended :]:
            _announce(plan, to_come, sum(steps) - at.run_step)
        with Monitor(run.tensorboard, at.run_step, sum(steps)) as monitor:
            trainer = Trainer(plan.learner, plan.train, loader, monitor, checkpoints)
            for index in range(at.task, len(stages)):
                if index >= 0:
                    is_joint = len(stages[index]) > 1
                    label = f"Task {index} ({index + 1} of {len(stages)})"
                    monitor.describe(label := "All tasks" if is_joint else label)
                    if index > at.task:
                        state = trainer.begin(state, index, images[index])
                    if index > at.task or not at.ended:
                        state = trainer.finish(state, images[index])
                    run.write_encoder(stages[index][-1], state)
                    monitor.describe(f"{label}, scoring")
                _score(run, scorer, loader, tasks, monitor)


def _begin(plan: Plan, run: RunDirectory, start: Model | None) -> tuple[Position, TrainState]:
    if run.has_training:
        raise UserError(
            f"{run.checkpoints} has been emptied, so the run cannot go on. "
            "Restore it, or choose another --workdir."
        )
    if start and run.has_encoder(None):  # The scores so far belong to this one.
        start = run.encoder(None, plan.data.image_size)
    state = plan.learner.init(plan.seed, start)
    run.write_encoder(None, state)
    return Position(task=-1, run_step=0, ended=True), state


def _resume(
    plan: Plan, run: RunDirectory, checkpoints: Checkpoints, images: Sequence[np.ndarray]
) -> tuple[Position, TrainState] | None:
    if not (latest := checkpoints.latest()):
        return None
    (at, arrays), records = latest, run.tasks()
    if gone := [i for i in range(at.task + at.ended, len(images)) if not len(images[i])]:
        raise UserError(
            f"The last checkpoint is from before the end of task {gone[0]}, whose images are gone."
            f"\nRestore {records[gone[0]]['name']}, or start a new run with encoder.init_from set "
            "to one of this run's encoders."
        )
    stages = run.stages()[: at.task + 1]
    classes = [sorted({c for i in stage for c in records[i]["classes"]}) for stage in stages]
    state = restored(arrays, plan.learner.state_like(classes, at.ended))
    if at.ended:
        log.info("Resuming after the end of task %d.", at.task)
    else:
        log.info("Resuming task %d at step %d of %d.", at.task, state.step, state.steps)
    return at, state


def _score(
    run: RunDirectory, scorer: Scorer, loader: Loader, tasks: Sequence[Task], monitor: Monitor
) -> None:
    scorer.catch_up()
    health.catch_up(run, scorer.plan, loader, tasks, scorer.results)
    if monitor.run_step:
        monitor.record(scorer.latest_means())


def _close(run: RunDirectory, scorer: Scorer, data: tuple[Dataset, list[Task]] | None) -> str:
    """Writes the report if the run has none that is current, and returns the closing text."""
    plan, files = scorer.plan, ["results.json"]
    if plan.evaluation.report and run.is_finished:
        if not run.files.has(REPORT):
            from cssl_jax.report import command  # Matplotlib is slow to import.

            with contextlib.suppress(UserError):  # The report says that the images are missing.
                data = data or run.data(plan)
            run.files.write(REPORT, command.page(run, data))
        files.append(REPORT)
    tables = summarise(scorer.results, scorer.names.values(), plan)
    return f"\n{tables}\n\nAll numbers are in {' and '.join(str(run.path / f) for f in files)}"


def _trained_on(tasks: Sequence[Task]) -> np.ndarray:
    return np.concatenate([task.train for task in tasks if not task.held_out])


def _announce(plan: Plan, images: Sequence[np.ndarray], steps: int) -> None:
    devices, batch_size = parallel.devices(), plan.train.batch_size
    log.info(
        "Training %s on %d × %s: %s steps of %d images, at a peak learning rate of %.3g.",
        *(" with ".join(plan.method_names), len(devices), devices[0].device_kind),
        *(f"{steps:,}", batch_size, plan.optimizer.peak_rate(batch_size)),
    )
    if (fewest := min(map(len, images))) < batch_size:
        log.warning(
            "A task has only %d images, so a batch of %d repeats some. "
            "Consider a lower train.batch_size.",
            *(fewest, batch_size),
        )
    if plan.optimizer.warmup_epochs >= plan.train.epochs:
        log.warning("Each task ends within the warm-up. Consider a lower optimizer.warmup_epochs.")
