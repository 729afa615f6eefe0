"""The state that a run's training goes on from, and storing what a task's end leaves."""

import logging
from collections.abc import Sequence

import numpy as np

from cssl_jax.errors import UserError
from cssl_jax.models.weights import torch_names
from cssl_jax.runs import provenance
from cssl_jax.runs.directory import Run
from cssl_jax.runs.pretrained import Start
from cssl_jax.runs.results import Results
from cssl_jax.system import formats
from cssl_jax.training.checkpoints import Checkpoints, Position
from cssl_jax.training.loop import Trainer
from cssl_jax.training.state import TrainState, restored
from cssl_jax.training.step import TrainStep

log = logging.getLogger(__name__)


def first_state(run: Run, step: TrainStep, start: Start | None) -> tuple[Position, TrainState]:
    if run.has_training():
        raise UserError(
            f"{run.path / formats.CHECKPOINTS} has been emptied, so the run cannot go on. "
            "Restore it, or choose another --workdir."
        )
    model = start.model if start else None
    if start and run.has_encoder(None):  # The scores so far belong to this one.
        model = run.encoder(None)
    elif start:
        provenance.record_start(run.files, start.record)
    state = step.init(run.plan.seed, model and model.only("encoder"))
    run.write_encoder(None, model or state.model.only("encoder"), {})
    return Position(task=-1, run_step=0, ended=True), state


def last_state(
    run: Run, step: TrainStep, checkpoints: Checkpoints, images: Sequence[np.ndarray]
) -> tuple[Position, TrainState] | None:
    """From the newest checkpoint. `images` are those of each stage."""
    if not (latest := checkpoints.latest()):
        return None
    at, arrays = latest
    if gone := [i for i in range(at.task + at.ended, len(images)) if not len(images[i])]:
        raise UserError(
            f"The last checkpoint is from before the end of task {gone[0]}, whose images are gone."
            f"\nRestore {run.tasks[gone[0]]['name']}, or start a new run with encoder.init_from "
            "set to one of this run's encoders."
        )
    stages = run.stages[: at.task + 1]
    classes = [sorted({c for i in stage for c in run.tasks[i]["classes"]}) for stage in stages]
    state = restored(arrays, step.state_like(classes, at.ended))
    if at.ended:
        log.info("Resuming after the end of task %d.", at.task)
    else:
        log.info("Resuming task %d at step %d of %d.", at.task, state.step, state.steps)
    return at, state


def forget_from(run: Run, row: int, results: Results) -> None:
    """Removes what came of the stages from `row` on, which are about to be trained again."""
    if max(run.trained_stages(), results.rows) > row:
        for stage in reversed(run.stages[row:]):
            run.files.remove(f"{formats.ENCODERS}/{formats.weights_name(stage[-1])}")
        results.forget_from(row, run.stages)
        run.write_results(results)


def store(run: Run, trainer: Trainer, state: TrainState, images: Sequence[np.ndarray]) -> None:
    """The encoder, and beside it whatever the methods declare to be the task's own."""
    step, model, task = trainer.train_step, state.model, run.stages[int(state.task)][-1]
    if whitening := run.plan.whitening_step:
        if run.has_encoder(task):  # The images that its map came from may be gone.
            return
        if len(at_hand := np.concatenate(images[: int(state.task) + 1])):
            model = trainer.fit(whitening, model.only("encoder"), at_hand, run.plan.seed)
    own = {"classes": np.asarray(state.objective["classes"])} if step.objective.classifies else {}
    for part in {*step.objective.task_parts, *step.strategy.task_parts} & {*state.model.params}:
        own |= {f"{part}.{n}": x for n, x in torch_names.to_torch(state.model, part).items()}
    run.write_encoder(task, model, own)
