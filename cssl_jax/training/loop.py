"""One task's loop: batches, steps, logs and checkpoints."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal

import jax
import numpy as np

from cssl_jax.data.batch import Batch
from cssl_jax.data.loader import Loader, steps_per_epoch
from cssl_jax.errors import UserError, explaining_memory
from cssl_jax.fields import CONSTANT, BelowOne, Count, Natural, Plural, Range
from cssl_jax.ops import parallel
from cssl_jax.system import accelerators, process
from cssl_jax.training import memory
from cssl_jax.training.monitor import DivergenceCheck, Monitor
from cssl_jax.training.positions import Position
from cssl_jax.training.state import TrainState
from cssl_jax.training.step import TrainStep

if TYPE_CHECKING:  # Orbax is slow to import.
    from cssl_jax.training.checkpoints import Checkpoints

_STEPS_AHEAD = 2
IN_STEPS = -1
Epochs = Annotated[int, Range(lambda v: IN_STEPS <= v < 2**31, "at least 0 and below 2^31, or -1")]


@dataclasses.dataclass(frozen=True)
class TrainSettings:
    epochs: Epochs = 500  # Per task. 0 only scores, and -1 uses `steps`.
    batch_size: Plural = 256  # Over all devices.
    log_every_steps: Count = 20  # How often losses are logged.
    # `auto` is bfloat16 on accelerators that have it.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    rematerialize: bool = False  # Recomputes activations to save memory.
    micro_batches: Count = 1  # Gradient accumulation steps.
    fused_attention: bool = False  # cuDNN's flash attention.
    profile_steps: Natural = 0  # Steps per task to trace.
    protect_start: bool = False  # Whether the pretrained model counts as an earlier task.
    steps: Natural = 0  # Per task, in place of `epochs`.
    batch_norm: Literal["updated", "frozen"] = "updated"  # Whether the encoder's statistics change.
    average: BelowOne = 0.0  # The previous encoder's share in weight averaging.
    average_with: Annotated[Literal["previous", "start"], CONSTANT] = "previous"

    def __post_init__(self) -> None:
        if self.epochs == IN_STEPS and not self.steps:
            raise UserError(
                "train.epochs is -1, but must be at least 0, unless train.steps is set."
            )

    @property
    def applied_precision(self) -> Literal["float32", "bfloat16"]:
        if self.precision != "auto":
            return self.precision
        return "bfloat16" if accelerators.has_bfloat16() else "float32"

    def length(self, images: int, single_pass: bool = False, tasks: int = 1) -> int:
        """The steps of a task, or of several that are trained as one."""
        if single_pass:
            return max(1, math.ceil(images / self.batch_size))
        if self.epochs == IN_STEPS:
            return tasks * self.steps
        return self.epochs * steps_per_epoch(images, self.batch_size)


@dataclasses.dataclass(frozen=True)
class Trainer:
    train_step: TrainStep
    settings: TrainSettings
    loader: Loader
    monitor: Monitor
    checkpoints: "Checkpoints | None" = None
    rate_key: str = "optimizer"  # The config's section that holds the learning rate.
    features: Callable[[np.ndarray], np.ndarray] | None = None  # Of images, for a single pass.
    _stop: process.Stop = dataclasses.field(default_factory=process.Stop)

    def saving_on_signal(self) -> contextlib.AbstractContextManager[None]:
        """Puts SIGTERM and Ctrl-C off until the step reached, or the task's end, is saved."""
        return process.deferring_signals(self._stop)

    def begin(
        self, state: TrainState, index: int, images: np.ndarray, tasks: int = 1
    ) -> TrainState:
        once = self.train_step.objective.single_pass
        classes = self.loader.dataset.classes_of(images)
        steps = self.settings.length(len(images), once, tasks)
        per_epoch = steps if once else steps_per_epoch(len(images), self.settings.batch_size)
        begun = self.train_step.begin_task(state, index, steps, per_epoch, classes)
        if self.checkpoints and len({jax.tree.structure(each) for each in (state, begun)}) > 1:
            self.train_step.release_compiled()  # Or a state that grows would leave one per task.
        return begun

    def train(self, state: TrainState, images: np.ndarray) -> TrainState:
        """From the state's step to the task's last."""
        steps = range(int(state.step), int(state.steps))
        advice = functools.partial(memory.advice, self.train_step, state, self.settings.batch_size)
        with (
            explaining_memory(advice),
            contextlib.closing(self._batches(state, images, steps)) as batches,
        ):
            state = self._steps(parallel.replicate(state), batches)
        if int(state.step) < steps.stop:
            self.save(state, ended=False)
            raise process.Interrupted
        return state

    def end(self, state: TrainState, images: np.ndarray) -> TrainState:
        one_epoch = range(int(state.steps_per_epoch))
        return self.train_step.end_task(state, lambda: self._batches(state, images, one_epoch))

    def save(self, state: TrainState, ended: bool) -> None:
        """Returns once the checkpoint is whole."""
        assert self.checkpoints
        self._save(state, ended)
        self.checkpoints.wait()
        stop = self._stop  # A signal to any host in the meantime stops them all.
        stop.number = int(np.asarray(self._vote([stop.number, 0]))[0]) or stop.number

    def _batches(self, state: TrainState, images: np.ndarray, steps: range) -> Generator[Batch]:
        size = self.settings.batch_size
        if not self.train_step.objective.single_pass:
            return self.loader.shuffled(images, size, (int(state.seed), int(state.task)), steps)
        assert self.features
        rows = np.resize(self.features(images), (steps.stop, size, state.model.feature_dim))
        batches = enumerate(self.loader.in_order(images, size, steps.start), steps.start)
        return (batch.replace(features=self.loader.shard(rows[i])) for i, batch in batches)

    def _steps(self, state: TrainState, batches: Iterable[Batch]) -> TrainState:
        last, settings, checkpoints = int(state.steps), self.settings, self.checkpoints
        check = DivergenceCheck(task := int(state.task), self.rate_key)
        underway: collections.deque = collections.deque()
        batches = self.monitor.timed(batches, settings.batch_size, settings.profile_steps)
        for step, batch in enumerate(batches, start=int(state.step) + 1):
            state, check.unread[step] = self.train_step.compiled(state, batch)
            # The hosts must stop and save at one step, so each acts on the votes of them all.
            vote = [self._stop.number, bool(checkpoints and checkpoints.time_is_up())]
            underway.append((check.unread[step]["loss"], self._vote(vote)))
            stops = is_time = 0
            # The device always has steps waiting, but so few that the progress bar is true.
            if len(underway) > _STEPS_AHEAD:
                stops, is_time = np.asarray(jax.block_until_ready(underway.popleft())[1])
            self.monitor.advance()

            # Only these steps wait for the device to catch up.
            logs = step % settings.log_every_steps == 0 or step in (1, last)
            saves = checkpoints and (is_time or step % checkpoints.settings.every_steps == 0)
            if logs or saves or stops or check.is_full:
                metrics = check.read()
            if logs:
                self.monitor.record_step(task, metrics)
            if stops:
                self._stop.number = int(stops)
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
