"""Which of a run's stored encoders is meant."""

import dataclasses
import os
from typing import Self

from cssl_jax.errors import UserError, some
from cssl_jax.models.model import Model
from cssl_jax.runs.directory import Run
from cssl_jax.system import paths


@dataclasses.dataclass(frozen=True)
class StoredEncoder:
    run: Run
    task: int | None  # None for the encoder from before any training.
    is_provisional: bool  # The latest was asked for, and a later one is still to come.

    @classmethod
    def choose(cls, path: str | os.PathLike, task: int | None) -> Self:
        """The encoder after `task`, or by default the latest."""
        run = Run.open(paths.locate(path))
        stored = [each for each in run.encoder_tasks if run.has_encoder(each)]
        if not stored:
            raise UserError(f"{run.path} has no encoder yet. Train it first.")
        if task is None:
            return cls(run, stored[-1], stored[-1] != run.encoder_tasks[-1])
        if task in stored:
            return cls(run, stored[stored.index(task)], False)
        if trained := [each for each in stored if each is not None]:
            remedy = f"It has those after task {some(trained, 100)}. Choose one, or name no task."
        else:
            remedy = "It has only its starting one. For that, name no task."
        if run.plan.strategy.merges_tasks:
            remedy = f"A {run.plan.strategy_name} run has one, under its last task. {remedy}"
        raise UserError(f"{run.path} has no encoder after task {task!r}. {remedy}")

    @property
    def about(self) -> str:
        """One line, with none of the user's text."""
        when = "before any training in this run" if self.task is None else f"after task {self.task}"
        caveat = (
            " That is the latest so far: the run has not finished." if self.is_provisional else ""
        )
        return f"The encoder is {self.run.plan.encoder.name}, as it was {when}.{caveat}"

    @property
    def has_adapters(self) -> bool:
        return self.run.plan.has_adapters and self.task is not None

    def model(self, adapters: bool = False) -> Model:
        if adapters and not self.has_adapters:
            raise UserError("Only a trained task of a glad run has adapters. Leave out --adapters.")
        model = self.run.encoder(self.task)
        return self.run.attach(model, self.task)[0] if adapters and self.task is not None else model
