"""Taking an encoder out of a run: which one is meant, and where the result may be written."""

import dataclasses
import os
from pathlib import Path
from typing import Self

from cssl_jax import paths, storage
from cssl_jax.config.plan import Plan
from cssl_jax.errors import UserError, some
from cssl_jax.models.model import Model
from cssl_jax.run_directory import CONTENTS, RunDirectory
from cssl_jax.strategies.glad import GLAD


@dataclasses.dataclass(frozen=True)
class StoredEncoder:
    run: RunDirectory
    plan: Plan
    task: int | None  # None for the encoder from before any training.
    is_provisional: bool  # The latest was asked for, and a later one is still to come.

    @classmethod
    def choose(cls, path: str | os.PathLike, task: int | None) -> Self:
        """The encoder after `task`, or by default the latest."""
        run = RunDirectory(paths.locate(path))
        plan, ends = run.plan(), [stage[-1] for stage in run.stages()]
        stored = [each for each in (None, *ends) if run.has_encoder(each)]
        if not stored:
            raise UserError(f"{run.path} has no encoder yet. Train it first.")
        if task is None:
            return cls(run, plan, stored[-1], stored[-1] != run.last_task)
        if task in stored:
            return cls(run, plan, stored[stored.index(task)], False)
        if trained := [each for each in stored if each is not None]:
            remedy = f"It has those after task {some(trained, 100)}. Choose one, or name no task."
        else:
            remedy = "It has only its starting one. For that, name no task."
        joint = " A joint run has one, under its last task." * (plan.strategy_name == "joint")
        raise UserError(f"{run.path} has no encoder after task {task!r}.{joint} {remedy}")

    @property
    def about(self) -> str:
        """One line, with none of the user's text."""
        when = "before any training in this run" if self.task is None else f"after task {self.task}"
        caveat = " That is the latest so far: the run has not finished." * self.is_provisional
        return f"The encoder is {self.plan.encoder.name}, as it was {when}.{caveat}"

    @property
    def has_adapters(self) -> bool:
        return (
            isinstance(self.plan.strategy, GLAD)
            and "strategy" not in self.plan.own
            and self.task is not None
        )

    def model(self, adapters: bool = False) -> Model:
        if adapters and not self.has_adapters:
            raise UserError("Only a trained task of a glad run has adapters. Leave out --adapters.")
        model = self.run.encoder(self.task, self.plan.data.image_size)
        return self.run.attach(model, self.task)[0] if adapters and self.task is not None else model


def check_out(path: Path, suffix: str) -> Path:
    """The file that `--out` names, once it is known that it can and may be written."""
    out = paths.locate(path)
    if out.is_dir():
        raise UserError(f"--out is the folder {out}. Give a file, such as {out / f'x{suffix}'}.")
    if out.suffix != suffix:
        raise UserError(f"--out is {out}. Give a name that ends in {suffix}.")
    for folder in paths.absolute(out).parents:
        if folder.name in CONTENTS and RunDirectory(folder.parent).is_run:
            raise UserError(f"--out is in {folder}, among a run's own files. Choose another place.")
    trial = out.with_name(f".{out.name}.{os.getpid()}")
    try:
        storage.write_bytes(trial, b"")
        trial.unlink()
    except OSError as error:
        raise UserError(
            f"Cannot write {out}: {error.strerror or error}. Choose another --out."
        ) from error
    return out
