"""The state that a run's training goes on from, and storing what a task's end leaves."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from cssl_jax.config.plan import Plan
from cssl_jax.errors import UserError, printable
from cssl_jax.models import Model
from cssl_jax.models.weights import torch_names
from cssl_jax.runs import provenance
from cssl_jax.runs.directory import Run
from cssl_jax.runs.pretrained import Start
from cssl_jax.runs.results import Results
from cssl_jax.system import formats
from cssl_jax.training.checkpoints import Checkpoints, Position
from cssl_jax.training.loop import Trainer
from cssl_jax.training.state import TrainState, restored

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class States:
    """A run's states, between its checkpoints and its encoders."""

    run: Run
    plans: Sequence[Plan]  # Of each stage, and of one more.
    checkpoints: Checkpoints
    images: Sequence[np.ndarray]  # Of each stage.

    def latest(self, start: Start | None) -> tuple[Position, TrainState]:
        """Where to go on: the newest whole checkpoint, or failing that the last encoder."""
        run, trained = self.run, self.run.trained_stages()
        if not run.has_training():
            return Position(-1, 0, ended=True), self._first(start)
        # From an encoder alone, an experiment would end otherwise. So that is left to the user.
        must_go_on = run.plan.scenario.is_open_ended or run.history.rollbacks
        if not must_go_on and not self.checkpoints.has_whole():
            raise UserError(
                f"Every checkpoint is damaged or gone in {printable(run.path)}. Restore one from "
                f"a copy, or go on from the last encoder alone:\n  {run.rollback_command(trained)}"
            )
        at = self.checkpoints.latest()
        to_come = range(at.task + at.ended if at else 0, len(self.images))
        gone = [i for i in to_come if not len(self.images[i]) and i not in run.history.skipped]
        if gone and gone[-1] >= trained:
            raise UserError(
                f"Task {gone[-1]} has not ended, and its images are gone. Restore "
                f"{printable(run.tasks[gone[-1]]['name'])}, or go on without it:\n"
                f"  {run.rollback_command(trained)}"
            )
        if gone or not at:
            at = Position(trained - 1, sum(run.steps[:trained]), ended=True)
        if at.ended:
            if at.task >= 0:
                log.info("Resuming after the end of task %d.", at.task)
            return at, self.before(at.task + 1)
        state = restored(self.checkpoints.read(at), self._like(at, self.plans[at.task]))
        log.info("Resuming task %d at step %d of %d.", at.task, state.step, state.steps)
        return at, state

    def before(self, stage: int) -> TrainState:
        """The state that a stage begins from, for its own keys."""
        run, plan, last = self.run, self.plans[stage], self.run.encoder_tasks[stage]
        if at := self.checkpoints.latest(ended_before=stage):
            # Each task has an optimiser of its own, which may be another kind.
            arrays = self.checkpoints.read(at).items()
            kept = {name: array for name, array in arrays if not name.startswith("opt_state.")}
            state = restored(kept, self._like(at, plan).replace(opt_state=()))
        else:
            state = plan.train_step.init(plan.seed, run.encoder(last).only("encoder"))
        if lost := range(at.task + 1 if at else 0, stage):
            log.warning(
                "No checkpoint is left of the end of task %d, so the run goes on from its encoder "
                "alone. Lost is all else that was learned from task %d on: the heads, and any "
                "sums, queues, importances and kept images.",
                *(lost[-1], lost[0]),
            )
            for each in lost:
                state = plan.train_step.pass_over(state, each, self._classes(each))
            state = state.pulled_back(run.encoder(last), 0)
        return state

    def pass_over(self, trainer: Trainer, stage: int) -> TrainState:
        """Ends a stage that is to leave no trace, and saves that."""
        state = trainer.train_step.pass_over(self.before(stage), stage, self._classes(stage))
        trainer.monitor.skip_to(sum(self.run.steps[: stage + 1]))
        trainer.save(state, ended=True)
        return state

    def forget_from(self, stage: int, results: Results) -> None:
        """Removes what came of the stages that are about to be trained again."""
        run = self.run
        if max(run.trained_stages(), results.rows) > stage:
            for tasks in reversed(run.stages[stage:]):
                run.files.remove(f"{formats.ENCODERS}/{formats.weights_name(tasks[-1])}")
            results.forget_from(stage, run.stages)
            run.write_results(results)
        run.history.forget_from(stage)

    def averaged(self, trained: TrainState) -> TrainState:
        """θ + average · (θ' - θ), for the encoder's weights and statistics, if there is a past."""
        stage = int(trained.task)
        train = self.plans[stage].train
        if not (train.average and (stage or train.protect_start)):
            return trained
        other = self.run.encoder_tasks[stage] if train.average_with == "previous" else None
        return trained.pulled_back(self.run.encoder(other), 1 - train.average)

    def encoder(self, trainer: Trainer, state: TrainState, fraction: float) -> Model:
        """What a user gets of a stage's end, if `fraction` of it is kept."""
        stage = int(state.task)
        if not fraction:
            return self.run.encoder(self.run.encoder_tasks[stage])
        kept = [i for i in range(stage) if self.run.history.fraction(i)]
        at_hand = np.concatenate([self.images[i] for i in [*kept, stage]])
        if (whitening := self.plans[stage].whitening_step) and len(at_hand):
            encoder, seed = state.model.only("encoder"), self.run.plan.seed
            return trainer.fit(whitening.weakened(fraction), encoder, at_hand, seed).as_stored()
        return state.model.as_stored()

    def store(self, trainer: Trainer, state: TrainState, encoder: Model | None = None) -> None:
        """The encoder, and beside it whatever the methods declare to be the task's own."""
        run, step, stage = self.run, trainer.train_step, int(state.task)
        if run.has_encoder(task := run.stages[stage][-1]):
            return
        own = (
            {"classes": np.asarray(state.objective["classes"])} if step.objective.classifies else {}
        )
        for part in {*step.objective.task_parts, *step.strategy.task_parts} & {*state.model.params}:
            own |= {f"{part}.{n}": x for n, x in torch_names.to_torch(state.model, part).items()}
        encoder = encoder or self.encoder(trainer, state, run.history.fraction(stage))
        run.write_encoder(task, encoder, own)

    def _first(self, start: Start | None) -> TrainState:
        run, model = self.run, start.model if start else None
        if start and run.has_encoder(None):  # The scores so far belong to this one.
            model = run.encoder(None)
        elif start:
            provenance.record_start(run.files, start.record)
        state = self.plans[0].train_step.init(run.plan.seed, model and model.only("encoder"))
        run.write_encoder(None, model or state.model.only("encoder"), {})
        return state

    def _like(self, at: Position, plan: Plan) -> TrainState:
        stages = at.task + 1
        if not plan.own and not plan.objective.classifies:  # No other state grows with the tasks.
            stages = min(stages, 3)
        return plan.train_step.state_like([*map(self._classes, range(stages))], at.ended)

    def _classes(self, stage: int) -> list[int]:
        return sorted({c for i in self.run.stages[stage] for c in self.run.tasks[i]["classes"]})
