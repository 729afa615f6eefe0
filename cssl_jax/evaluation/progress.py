"""Runs an evaluation that trains through the ordinary loop, with checkpoints of its own."""

import contextlib
import dataclasses
import hashlib
import logging
from pathlib import Path

import numpy as np

from cssl_jax.data.loader import Loader
from cssl_jax.models import Model
from cssl_jax.system import hosts, storage
from cssl_jax.training.loop import Trainer, TrainSettings
from cssl_jax.training.monitor import Monitor
from cssl_jax.training.positions import CheckpointSettings
from cssl_jax.training.state import TrainState, by_name, restored
from cssl_jax.training.step import TrainStep

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Progress:
    """Each training has a folder in `directory`, named after all that decides its result."""

    directory: Path | None = None  # None keeps no checkpoints.
    settings: CheckpointSettings = dataclasses.field(default_factory=CheckpointSettings)
    _used: list[Path] = dataclasses.field(default_factory=list)

    def train(
        self,
        step: TrainStep,
        state: TrainState,
        loader: Loader,
        images: np.ndarray,
        recipe: object,
        settings: TrainSettings,
        *,
        section: str,
        activity: str,
    ) -> Model:
        """The model after a task that has begun. `recipe` is the config's `section`."""
        from cssl_jax.training.checkpoints import Checkpoints  # Orbax is slow to import.

        with contextlib.ExitStack() as closing:
            checkpoints = None
            if self.directory:
                data = loader.dataset.fingerprint(images), step.views.data.canvas_size
                name = _digest(state, recipe, step.views.data.image_size, data)
                self._used.append(folder := self.directory / name)
                own = dataclasses.replace(self.settings, keep=1)
                checkpoints = closing.enter_context(Checkpoints(folder, own))
                if at := checkpoints.latest():
                    state = restored(checkpoints.read(at), state)
                    log.info("%s: going on from step %d.", activity, at.run_step)
            monitor = closing.enter_context(Monitor(int(state.step), int(state.steps)))
            monitor.describe(activity)
            trainer = Trainer(step, settings, loader, monitor, checkpoints, rate_key=section)
            if not checkpoints:
                return trainer.train(state, images).model
            with trainer.saving_on_signal():
                if int(state.step) < int(state.steps):
                    # A row of scores is stored whole, so this one must outlast the later tasks'.
                    trainer.save(state := trainer.train(state, images), ended=False)
            return state.model

    def forget(self) -> None:
        """Removes the checkpoints of the trainings so far, once their scores are stored."""

        def remove() -> None:
            for folder in self._used:
                storage.remove(folder)
            if self.directory and not storage.names(self.directory):
                storage.remove(self.directory)

        if self._used:
            hosts.from_first(remove)
            self._used.clear()


def _digest(state: TrainState, *settings: object) -> str:
    total = hashlib.sha256(repr(settings).encode())
    for _, array in by_name((state.model, state.objective, state.seed)):
        total.update(np.asarray(array).tobytes())
    return total.hexdigest()[:16]
