"""The training of a run's weights, task by task, between its checkpoints and its encoders."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence

import jax
import numpy as np
from flax.core import FrozenDict

from cssl_jax.config.plan import Plan
from cssl_jax.errors import UserError, printable
from cssl_jax.features.encoder import Encoder, Tensors
from cssl_jax.features.store import FeatureStore
from cssl_jax.models import Model, state_dicts
from cssl_jax.runs.run import Run
from cssl_jax.system import formats
from cssl_jax.training.checkpoints import Checkpoints
from cssl_jax.training.loop import Trainer
from cssl_jax.training.monitor import Monitor
from cssl_jax.training.positions import Position
from cssl_jax.training.state import TrainState, restored

log = logging.getLogger(__name__)


class Training(contextlib.AbstractContextManager):
    """It opens at the newest whole checkpoint, or failing that at the last encoder.

    Each stage is trained, ended with some fraction of its change, and then kept or passed over.
    """

    def __init__(
        self, run: Run, plans: Sequence[Plan], store: FeatureStore, images: Sequence[np.ndarray]
    ) -> None:
        self._run, self._plans, self._store, self._images = run, plans, store, images
        self._checkpoints = Checkpoints(run.path / formats.CHECKPOINTS, plans[0].checkpoint)
        self.position = self._latest()
        self._state = self._restore(self.position)

    def __exit__(self, *error: object) -> None:
        self._checkpoints.__exit__(*error)

    def has_ended(self, stage: int) -> bool:
        """Whether the stage's end is saved, and so any verdict on it is final."""
        return self.position.ended and self.position.task == stage

    def train(self, stage: int, monitor: Monitor, is_judged: bool) -> None:
        """Takes the stage's remaining steps. Unless it `is_judged`, that also ends it."""
        if self.has_ended(stage):
            return
        trainer, state, images = self._trainer(stage, monitor), self._state, self._images[stage]
        if stage > self.position.task:
            if stage and self._plans[stage] is not self._plans[stage - 1]:
                state = self._before(stage)
            state = trainer.begin(state, stage, images, len(self._run.stages[stage]))
        with trainer.saving_on_signal():
            was_saved = int(state.step) == int(state.steps)
            state = trainer.train(state, images)
            if not is_judged:
                self._save_end(trainer, trainer.end(self._averaged(state), images))
                return
            if not was_saved:  # Judging takes a while, and may be stopped.
                trainer.save(state, ended=False)
            self._state = self._averaged(state)

    def end(self, stage: int, monitor: Monitor, fraction: float) -> tuple[Encoder, TrainState]:
        """The backbone and the state after a trained stage of which `fraction` is kept."""
        state, run = self._state, self._run
        if not self.has_ended(stage):
            trainer = self._trainer(stage, monitor)
            if fraction < 1:
                state = state.interpolated(self._previous(stage), fraction)
                weakened = trainer.train_step.weakened(fraction)
                trainer = dataclasses.replace(trainer, train_step=weakened)
            state = trainer.end(state, self._images[stage])
        weights = jax.device_get(state.model.only("encoder"))
        model = Model(FrozenDict(encoder=run.plan.backbone), weights.params, weights.batch_stats)
        return Encoder(model, run.plan.data, task=run.stages[stage][-1]), state

    def commit(self, stage: int, monitor: Monitor, state: TrainState | None) -> Tensors:
        """Saves the stage's end, or with None one that leaves no trace. Returns its own parts."""
        step = self._plans[stage].train_step
        if not self.has_ended(stage):
            state = state or step.pass_over(
                self._before(stage), stage, self._run.stage_classes(stage)
            )
            monitor.skip_to(sum(self._run.steps[: stage + 1]))
            trainer = self._trainer(stage, monitor)
            with trainer.saving_on_signal():
                self._save_end(trainer, state)
        model, objective = self._state.model, self._state.objective
        own = {"classes": objective["classes"]} if step.objective.classifies else {}
        for part in {*step.objective.task_parts, *step.strategy.task_parts} & {*model.params}:
            own |= {f"{part}.{n}": x for n, x in state_dicts.to_torch(model, part).items()}
        return own

    def _trainer(self, stage: int, monitor: Monitor) -> Trainer:
        def features(images: np.ndarray) -> np.ndarray:
            return self._store.features(Encoder(self._previous(stage), plan.data), images)

        plan, loader = self._plans[stage], self._store.loader
        return Trainer(
            plan.train_step, plan.train, loader, monitor, self._checkpoints, features=features
        )

    def _save_end(self, trainer: Trainer, state: TrainState) -> None:
        trainer.save(state, ended=True)
        self._state = state
        self.position = Position(int(state.task), trainer.monitor.run_step, ended=True)

    def _latest(self) -> Position:
        run, trained = self._run, self._run.trained_stages()
        if not run.has_training():
            return Position(-1, 0, ended=True)
        # From an encoder alone, an experiment would end otherwise. So that is left to the user.
        if not (run.is_open_ended or run.history.rollbacks or self._checkpoints.has_whole()):
            raise UserError(
                f"Every checkpoint is damaged or gone in {printable(run.path)}. Restore one from "
                f"a copy, or go on from the last encoder alone:\n  {run.rollback_command(trained)}"
            )
        at = self._checkpoints.latest()
        to_come = range(at.task + at.ended if at else 0, len(self._images))
        gone = [i for i in to_come if not len(self._images[i]) and i not in run.history.skipped]
        if gone and gone[-1] >= trained:
            raise UserError(
                f"Task {gone[-1]} has not ended, and its images are gone. Restore "
                f"{printable(run.tasks[gone[-1]]['name'])}, or go on without it:\n"
                f"  {run.rollback_command(trained)}"
            )
        return at if at and not gone else Position(trained - 1, sum(run.steps[:trained]), True)

    def _restore(self, at: Position) -> TrainState:
        if at.ended:
            if at.task >= 0:
                log.info("Resuming after the end of task %d.", at.task)
            return self._before(at.task + 1)
        state = restored(self._checkpoints.read(at), self._like(at, self._plans[at.task]))
        log.info("Resuming task %d at step %d of %d.", at.task, state.step, state.steps)
        return state

    def _before(self, stage: int) -> TrainState:
        """The state that a stage begins from, for its own keys."""
        plan = self._plans[stage]
        if at := self._checkpoints.latest(ended_before=stage):
            # Each task has an optimiser of its own, which may be another kind.
            arrays = self._checkpoints.read(at).items()
            kept = {name: array for name, array in arrays if not name.startswith("opt_state.")}
            state = restored(kept, self._like(at, plan).replace(opt_state=()))
        else:
            state = plan.train_step.init(plan.seed, self._previous(stage))
        if lost := range(at.task + 1 if at else 0, stage):
            log.warning(
                "No checkpoint is left of the end of task %d, so the run resumes from its "
                "encoder alone. What the heads, queues, importance weights and replay memory "
                "gained from task %d on is lost.",
                lost[-1],
                lost[0],
            )
            for each in lost:
                state = plan.train_step.pass_over(state, each, self._run.stage_classes(each))
            state = state.interpolated(self._previous(stage), 0)
        return state

    def _previous(self, stage: int) -> Model:
        return self._run.encoder(self._run.encoder_tasks[stage]).model

    def _averaged(self, trained: TrainState) -> TrainState:
        """θ + average · (θ' - θ), for the encoder's weights and statistics, if there is a past."""
        stage = int(trained.task)
        train = self._plans[stage].train
        if not (train.average and (stage or train.protect_start)):
            return trained
        other = self._previous(stage if train.average_with == "previous" else 0)
        return trained.interpolated(other, 1 - train.average)

    def _like(self, at: Position, plan: Plan) -> TrainState:
        stages, step = at.task + 1, plan.train_step
        if not plan.plugins and not step.objective.classifies:  # No other state grows with tasks.
            stages = min(stages, 3)
        return step.state_like([*map(self._run.stage_classes, range(stages))], at.ended)
