"""Where in a run each checkpoint lies, and which are kept. None of this needs JAX or Orbax."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cssl_jax.fields import Count, Positive
from cssl_jax.system import formats, paths, storage


class Position(NamedTuple):
    task: int
    run_step: int  # Steps taken in all tasks so far.
    ended: bool  # Whether the hooks of the task's end have run.

    @property
    def number(self) -> int:
        """Ending a task changes the state without a step, so each end counts as one more."""
        return self.run_step + self.task + self.ended


@dataclasses.dataclass(frozen=True)
class CheckpointSettings:
    every_steps: Count = 1000  # Steps between checkpoints.
    every_minutes: Positive = 5.0  # Minutes between checkpoints.
    keep: Count = 2  # Recent checkpoints to keep.
    keep_tasks: Count = 3  # Task ends to keep for rollbacks.

    def kept(self, saved: Sequence[Position]) -> list[int]:
        """The numbers of the checkpoints that stay. `saved` has the oldest first."""
        ends = [at for at in saved if at.ended]
        return [at.number for at in [*ends[-self.keep_tasks :], *saved[-self.keep :]]]


def numbers(directory: Path) -> list[int]:
    found = sorted(int(name) for name in storage.names(directory) if name.isdecimal())
    if paths.is_remote(directory):  # An upload may have been cut short.
        return [number for number in found if (directory / str(number) / formats.POSITION).exists()]
    return found


def positions(directory: Path) -> list[Position]:
    records = (read_record(directory / str(number)) for number in numbers(directory))
    return [position for position, _ in records if position]


def read_record(folder: Path) -> tuple[Position | None, dict[str, int]]:
    """A checkpoint's position, or None where that is damaged, and each file's checksum."""
    with contextlib.suppress(FileNotFoundError, storage.DamagedError, KeyError, TypeError):
        record = storage.from_json((folder / formats.POSITION).read_bytes(), folder)
        position = Position(*(record[key] for key in formats.POSITION_KEYS))
        if str(position.number) == folder.name:
            return position, record.get("files", {})
    return None, {}


def write_record(folder: Path, position: Position, checksums: dict[str, int | None]) -> None:
    record = dict(zip(formats.POSITION_KEYS, position, strict=True))
    storage.write_bytes(folder / formats.POSITION, storage.to_json(record | {"files": checksums}))
