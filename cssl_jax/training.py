"""One task's loop: batches, steps, logs and checkpoints."""

import collections
import dataclasses
import math

import jax
import numpy as np

from cssl_jax.checkpoints import Checkpoints, Position
from cssl_jax.data.loader import Loader, steps_per_epoch
from cssl_jax.errors import UserError
from cssl_jax.learner import Learner, TrainState
from cssl_jax.monitor import Monitor
from cssl_jax.settings import Count, Natural, Plural

_STEPS_AHEAD = 2


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    epochs: Natural = 500  # Per task. With 0 the starting encoder is only scored.
    batch_size: Plural = 256  # Over all devices.
    log_every_steps: Count = 20

    def steps(self, images: int) -> int:
        return self.epochs * steps_per_epoch(images, self.batch_size)


@dataclasses.dataclass(frozen=True)
class Trainer:
    learner: Learner
    settings: TrainSettings
    loader: Loader
    monitor: Monitor
    checkpoints: Checkpoints | None = None
    rate_key: str = "optimizer"  # The config's section that holds the learning rate.

    def begin(self, state: TrainState, index: int, images: np.ndarray) -> TrainState:
        per_epoch = steps_per_epoch(len(images), self.settings.batch_size)
        steps, classes = self.settings.steps(len(images)), self.loader.classes(images)
        return self.learner.begin_task(state, index, steps, per_epoch, classes)

    def finish(self, state: TrainState, images: np.ndarray) -> TrainState:
        """Trains from the state's step to the task's last, then ends the task."""
        task, first, last = int(state.task), int(state.step), int(state.steps)
        size, seeds = self.settings.batch_size, (int(state.seed), task)
        batches = self.loader.shuffled(images, size, seeds, range(first, last))
        underway: collections.deque = collections.deque()
        for step, batch in enumerate(batches, start=first + 1):
            state, numbers = self.learner.step(state, batch)
            # The device always has steps waiting, but so few that the progress bar is true.
            underway.append(numbers["loss"])
            if len(underway) > _STEPS_AHEAD:
                underway.popleft().block_until_ready()
            self.monitor.advance()
            # Only these steps wait for the device to catch up.
            logs = step % self.settings.log_every_steps == 0 or step in (1, last)
            saves = self.checkpoints and step % self.checkpoints.every_steps == 0 and step < last
            if logs or saves:
                values = {name: float(value) for name, value in jax.device_get(numbers).items()}
                self._require_finite(values, task, step)
            if logs:
                self.monitor.record(values)
            if saves:
                self.save(state, ended=False)
        one_epoch = range(int(state.steps_per_epoch))
        return self.learner.end_task(
            state, lambda: self.loader.shuffled(images, size, seeds, one_epoch)
        )

    def save(self, state: TrainState, ended: bool) -> None:
        assert self.checkpoints
        self.monitor.flush()
        self.checkpoints.save(state, Position(int(state.task), self.monitor.run_step, ended))

    def _require_finite(self, values: dict[str, float], task: int, step: int) -> None:
        if broken := [name for name, value in values.items() if not math.isfinite(value)]:
            raise UserError(
                f"Training diverged: {broken[-1]} is {values[broken[-1]]} by step {step} of "
                f"task {task}.\nTry again with a lower {self.rate_key}.learning_rate, or a lower "
                "weight of that term."
            )
