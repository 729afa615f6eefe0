"""Which of a run's encoders is meant."""

import dataclasses
import os
from typing import Self

from cssl_jax.errors import UserError, printable, some
from cssl_jax.models import Model
from cssl_jax.runs.directory import Run
from cssl_jax.system import formats, paths


def when(task: int | None) -> str:
    return "before any training in this run" if task is None else f"after task {task}"


@dataclasses.dataclass(frozen=True)
class StoredEncoder:
    run: Run
    task: int | None  # None for the encoder from before any training.
    is_provisional: bool  # The latest was asked for, and a later one is still to come.
    is_current: bool = False  # As asked for. Then a task that was turned down gives what it kept.

    @classmethod
    def choose(cls, path: str | os.PathLike, task: int | str | None) -> Self:
        """The encoder after `task`, that at the "start", or by default the current one."""
        run = Run.open(paths.locate(path))
        stored = [*filter(run.has_encoder, run.encoder_tasks[: run.trained_stages() + 1])]
        if not stored:
            raise UserError(f"{printable(run.path)} has no encoder yet. Train it first.")
        if task is None:
            return cls(run, run.current_copy(), stored[-1] != run.encoder_tasks[-1], True)
        if task == "start" and None in stored:
            return cls(run, None, False)
        if task in stored:
            return cls(run, next(each for each in stored if each == task), False)
        if trained := [each for each in stored if each is not None]:
            remedy = f"It has those after task {some(trained, 100)}. Choose one, start, or no task."
        else:
            remedy = "It has only its starting one. For that, name no task."
        if run.plan.strategy.merges_tasks:
            remedy = f"A {run.plan.strategy_name} run has one, under its last task. {remedy}"
        raise UserError(f"{printable(run.path)} has no encoder after task {task!r}. {remedy}")

    @property
    def about(self) -> str:
        """One line, with none of the user's text."""
        words = when(self.task)
        if self.is_turned_down:
            words += ". The guard turned it down"
        elif self.is_provisional:
            words += ". That is the latest so far: the run has not finished"
        return f"The encoder is {self.run.plan.encoder.name}, as it was {words}."

    @property
    def is_turned_down(self) -> bool:
        """Whether it is a candidate that never became current. One that diverged is not stored."""
        verdict = self.run.history.verdicts.get(self.run.encoder_tasks.index(self.task) - 1)
        if self.is_current or not verdict:
            return False
        return not verdict["fraction"] and verdict["cause"] in ("harm", "collapsed")

    @property
    def has_adapters(self) -> bool:
        return self.run.plan.has_adapters and self.task is not None and not self.is_turned_down

    def model(self, adapters: bool = False) -> Model:
        if adapters and not self.has_adapters:
            raise UserError("Only a trained task of a glad run has adapters. Leave out --adapters.")
        folder = formats.TURNED_DOWN if self.is_turned_down else formats.ENCODERS
        model = self.run.encoder(self.task, folder=folder)
        return self.run.attach(model, self.task)[0] if adapters and self.task is not None else model
