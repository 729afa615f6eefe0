"""The training state in Orbax checkpoints, which the first host writes in the background.

A checkpoint is a numbered folder. `state/` is Orbax's, and `position/metadata` has the place in the
run and a checksum of each file. It appears whole: by a rename, or in a bucket with that file last.
"""

import concurrent.futures
import contextlib
import dataclasses
import io
import logging
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import google_crc32c
import jax
import numpy as np

from cssl_jax import array_folders, hosts, paths, storage
from cssl_jax.array_folders import Arrays
from cssl_jax.errors import ANEW, UserError, some
from cssl_jax.settings import Count, Positive

log = logging.getLogger(__name__)

T = TypeVar("T")
_RECORD = "position/metadata"


@dataclasses.dataclass(frozen=True)
class CheckpointSettings:
    every_steps: Count = 1000
    every_minutes: Positive = 5.0
    keep: Count = 2


@dataclasses.dataclass(frozen=True)
class Position:
    task: int
    run_step: int  # Steps taken in all tasks so far.
    ended: bool  # Whether the strategy's `end_task` has run.

    @property
    def number(self) -> int:
        """Ending a task changes the state without a step, so each end counts as one more."""
        return self.run_step + self.task + self.ended


class Checkpoints:
    """With `keep_task_end`, the last task's end stays until the next, besides `settings.keep`."""

    def __init__(
        self, directory: Path, settings: CheckpointSettings, keep_task_end: bool = False
    ) -> None:
        self.directory, self.settings, self._keep_task_end = directory, settings, keep_task_end
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._underway: concurrent.futures.Future | None = None
        self._last_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._writer.shutdown()

    def time_is_up(self) -> bool:
        """True once for each `every_minutes` without a save."""
        if time.monotonic() - self._last_time < 60 * self.settings.every_minutes:
            return False
        self._last_time = time.monotonic()
        return hosts.is_first()

    def save(self, state: Any, position: Position) -> None:
        """Returns once the state is copied. The next `save` or `wait` raises a failure to write."""
        self.wait()
        self._last_time = time.monotonic()
        hosts.from_first(lambda: self._start(state, position))

    def wait(self) -> None:
        underway, self._underway = self._underway, None
        hosts.from_first(lambda: underway and underway.result())

    def latest(self) -> tuple[Position, Arrays] | None:
        """The newest checkpoint that is whole. Damaged ones after it are removed."""
        if (found := hosts.from_first(self._newest_whole)) is None:
            return None
        position = Position(**found)
        if not hosts.are_several():
            return position, self._read(position)
        packed = hosts.from_first(lambda: _packed(self._read(position)))
        return position, dict(np.load(io.BytesIO(packed)))

    def _start(self, state: Any, position: Position) -> None:
        # Copies, since the next step reuses the state's memory.
        arrays = {name: np.array(leaf) for name, leaf in _by_name(state).items()}
        if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
            raise UserError(
                f"Training diverged: {some(broken, 2)} is not finite at step {position.run_step} "
                "of the run, and is not saved.\nTry a lower optimizer.learning_rate.\n" + ANEW
            )
        self._underway = self._writer.submit(self._write, arrays, position)

    def _write(self, arrays: Arrays, position: Position) -> None:
        folder = self.directory / str(position.number)
        try:
            with self._staging() as staging:
                array_folders.write(staging / "state", arrays)
                files = [str(f.relative_to(staging)) for f in staging.rglob("*") if f.is_file()]
                record = {name: _checksum(staging / name) for name in sorted(files)}
                content = storage.to_json({**dataclasses.asdict(position), "files": record})
                storage.write_bytes(staging / _RECORD, content)
                storage.remove(folder)
                if paths.is_remote(folder):
                    _copy([*files, _RECORD], staging, folder)
                else:
                    staging.rename(folder)
        except Exception as error:  # Orbax passes a full disk on as a ValueError.
            reason, remedy = str(error).partition("\n")[0][:200], "Once that is put right"
            if "No space left" in str(error):
                reason, remedy = "the disk is full", "Once there is room"
            raise UserError(
                f"Cannot write {folder}: {reason}.\nThe earlier checkpoints are intact. "
                f"{remedy}, the same command goes on from the last of them."
            ) from error
        self._prune()

    def _prune(self) -> None:
        kept = numbers(self.directory)[-self.settings.keep :]
        if self._keep_task_end:
            kept += [at.number for at in positions(self.directory) if at.ended][-1:]
        for name in storage.names(self.directory):
            if name.isdecimal() and int(name) not in kept:
                storage.remove(self.directory / name)

    @contextlib.contextmanager
    def _staging(self) -> Iterator[Path]:
        if paths.is_remote(self.directory):
            with tempfile.TemporaryDirectory() as name:
                yield Path(name)
            return
        staging = self.directory.resolve() / ".partial"
        storage.remove(staging)
        staging.mkdir(parents=True)
        try:
            yield staging
        finally:
            storage.remove(staging)

    def _newest_whole(self) -> dict[str, Any] | None:
        damaged: dict[Path, str] = {}
        for number in reversed(numbers(self.directory)):
            folder = self.directory / str(number)
            record = _record(folder)
            files = {} if record is None else record.pop("files", {})
            wrong = (
                name for name, checksum in files.items() if _checksum(folder / name) != checksum
            )
            if fault := _RECORD if record is None else next(wrong, None):
                damaged[folder] = fault
                continue
            for each, fault in damaged.items():
                log.warning("%s is damaged (%s), so the run goes on from %s.", each, fault, folder)
                storage.remove(each)
            return record
        if damaged:
            raise UserError(
                f"Every checkpoint is damaged: {some(f / n for f, n in damaged.items())}.\n"
                "Restore one from a copy, or start a new run with encoder.init_from set to one of "
                "this run's encoders."
            )
        return None

    def _read(self, position: Position) -> Arrays:
        folder = self.directory / str(position.number)
        if not paths.is_remote(folder):
            return array_folders.read(folder.resolve() / "state")
        with self._staging() as staging:
            _copy(list((_record(folder) or {})["files"]), folder, staging)
            return array_folders.read(staging / "state")


def restored(arrays: Arrays, like: T) -> T:
    """A checkpoint's arrays in the structure of `like`."""
    wanted = _by_name(like)
    stored = {(name, np.shape(array)) for name, array in arrays.items()}
    if odd := stored ^ {(name, np.shape(leaf)) for name, leaf in wanted.items()}:
        raise UserError(
            f"The checkpoint does not fit these methods: see {some(sorted(dict(odd)), 3)}.\n"
            "Use the methods that it was trained with, or another --workdir."
        )
    leaves = [np.asarray(arrays[name], leaf.dtype) for name, leaf in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def numbers(directory: Path) -> list[int]:
    found = sorted(int(name) for name in storage.names(directory) if name.isdecimal())
    if paths.is_remote(directory):  # An upload may have been cut short.
        return [number for number in found if (directory / str(number) / _RECORD).exists()]
    return found


def positions(directory: Path) -> list[Position]:
    records = (_record(directory / str(number)) for number in numbers(directory))
    return [Position(r["task"], r["run_step"], r["ended"]) for r in records if r]


def _record(folder: Path) -> dict[str, Any] | None:
    """None where it is damaged."""
    with contextlib.suppress(FileNotFoundError, storage.DamagedError, KeyError, TypeError):
        record = storage.from_json((folder / _RECORD).read_bytes(), folder)
        if str(Position(record["task"], record["run_step"], record["ended"]).number) == folder.name:
            return record
    return None


def _checksum(file: Path) -> int | None:
    total = 0
    with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
        while block := stream.read(1 << 24):
            total = google_crc32c.extend(total, block)
        return total
    return None


def _copy(names: list[str], source: Path, target: Path) -> None:
    for name in names:
        storage.write_bytes(target / name, (source / name).read_bytes())


def _packed(arrays: Arrays) -> bytes:
    np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
    return content.getvalue()


def _by_name(tree: Any) -> dict[str, Any]:
    """Leaves by their paths, so that what is stored does not depend on the classes around them."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
