"""One task's loop: batches, steps, logs and checkpoints."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from typing import Any, Literal

import jax
import numpy as np

from cssl_jax import hosts, parallel, signals
from cssl_jax.checkpoints import Checkpoints, Position
from cssl_jax.data.batch import Batch
from cssl_jax.data.loader import Loader, steps_per_epoch
from cssl_jax.learner import Learner, TrainState
from cssl_jax.monitor import Monitor
from cssl_jax.pace import Pace, traced
from cssl_jax.settings import Count, Natural, Plural
from cssl_jax.watch import Watch

_STEPS_AHEAD = 2


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    epochs: Natural = 500  # Per task. With 0 the starting encoder is only scored.
    batch_size: Plural = 256  # Over all devices.
    log_every_steps: Count = 20
    precision: Literal["auto", "float32", "bfloat16"] = "float32"
    rematerialize: bool = False
    fused_attention: bool = False
    profile_steps: Natural = 0

    @property
    def in_bfloat16(self) -> bool:
        is_accelerated = self.precision == "auto" and jax.default_backend() != "cpu"
        return is_accelerated or self.precision == "bfloat16"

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
        begun = self.learner.begin_task(state, index, steps, per_epoch, classes)
        structures = {jax.tree.structure(each) for each in (state, begun)}
        if self.checkpoints and len(structures) > 1:
            self.learner.release_step()  # Or a state that grows would leave one for each task.
        return begun

    def finish(self, state: TrainState, images: np.ndarray) -> TrainState:
        """Trains from the state's step to the task's last, then ends the task and saves it.

        On SIGTERM or Ctrl-C it saves the step that it has reached, and lets the signal act.
        """
        size, seeds = self.settings.batch_size, (int(state.seed), int(state.task))
        with signals.deferred() if self.checkpoints else nullcontext(signals.Stop()) as stop:
            steps = range(int(state.step), int(state.steps))
            with closing(self.loader.shuffled(images, size, seeds, steps)) as batches:
                state = self._steps(state, batches, stop)
            if int(state.step) == steps.stop:
                one_epoch = range(int(state.steps_per_epoch))
                state = self.learner.end_task(
                    state, lambda: self.loader.shuffled(images, size, seeds, one_epoch)
                )
            if self.checkpoints:
                self._save(state, ended=int(state.step) == steps.stop)
                self.checkpoints.wait()
                stop.number = int(np.asarray(self._vote([stop.number, 0]))[0]) or stop.number
        return state

    def _steps(self, state: TrainState, batches: Iterable[Batch], stop: signals.Stop) -> TrainState:
        last, checkpoints = int(state.steps), self.checkpoints
        watch = Watch(int(state.task), self.rate_key)
        underway: collections.deque = collections.deque()
        pace = Pace(self.settings.batch_size)
        if self.settings.profile_steps and self.monitor.directory and hosts.is_first():
            batches = traced(batches, self.settings.profile_steps, self.monitor.directory)
        for step, batch in enumerate(pace.timed(batches), start=int(state.step) + 1):
            state, numbers = self.learner.step(state, batch)
            watch.add(step, numbers)
            # The hosts must stop and save at one step, so each acts on the votes of them all.
            vote = [stop.number, bool(checkpoints and checkpoints.time_is_up())]
            underway.append((numbers["loss"], self._vote(vote)))
            stops = is_time = 0
            # The device always has steps waiting, but so few that the progress bar is true.
            if len(underway) > _STEPS_AHEAD:
                stops, is_time = np.asarray(jax.block_until_ready(underway.popleft())[1])
            self.monitor.advance()

            # Only these steps wait for the device to catch up.
            logs = step % self.settings.log_every_steps == 0 or step in (1, last)
            saves = checkpoints and (is_time or step % checkpoints.settings.every_steps == 0)
            if logs or saves or stops or watch.is_full:
                values = watch.check()
            if logs:
                self.monitor.record(values | pace.read())
            if stops:
                stop.number = int(stops)
                break
            if saves and step < last:
                self._save(state, ended=False)
        return state

    @functools.cached_property
    def _vote(self) -> Callable[[list[int]], Any]:
        return parallel.highest_of_hosts() if self.checkpoints else np.array

    def _save(self, state: TrainState, ended: bool) -> None:
        assert self.checkpoints
        self.monitor.flush()
        self.checkpoints.save(state, Position(int(state.task), self.monitor.run_step, ended))
