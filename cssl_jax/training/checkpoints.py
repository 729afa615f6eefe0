"""The training state in Orbax checkpoints, which the first host writes in the background."""

import concurrent.futures
import contextlib
import dataclasses
import io
import itertools
import logging
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint import checkpoint_managers as policies

from cssl_jax.errors import ANEW, DivergedError, UserError, first_line, printable, some
from cssl_jax.fields import Count, Positive
from cssl_jax.system import formats, hosts, paths, storage
from cssl_jax.training.state import Arrays, by_name

log = logging.getLogger(__name__)

_ALONE = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})


@dataclasses.dataclass(frozen=True)
class CheckpointSettings:
    every_steps: Count = 1000
    every_minutes: Positive = 5.0
    keep: Count = 2
    keep_tasks: Count = 3  # The ends of so many tasks stay besides, to go back to.


class Position(NamedTuple):
    task: int
    run_step: int  # Steps taken in all tasks so far.
    ended: bool  # Whether the hooks of the task's end have run.

    @property
    def number(self) -> int:
        """Ending a task changes the state without a step, so each end counts as one more."""
        return self.run_step + self.task + self.ended


class Checkpoints(contextlib.AbstractContextManager):
    def __init__(self, directory: Path, settings: CheckpointSettings) -> None:
        self.directory, self.settings = directory, settings
        self._writer = concurrent.futures.ThreadPoolExecutor(1)
        self._underway: concurrent.futures.Future | None = None
        self._last_time = time.monotonic()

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

    def latest(self, ended_before: int | None = None) -> Position | None:
        """The newest that is whole, or the newest end of a task before that one.

        Damaged ones on the way are set aside.
        """
        self.wait()
        found = hosts.from_first(lambda: self._newest_whole(ended_before))
        return None if found is None else Position(*found)

    def has_whole(self) -> bool:
        def look() -> bool:
            return any(not _fault(self.directory / str(n)) for n in numbers(self.directory)[::-1])

        return hosts.from_first(look)

    def read(self, position: Position) -> Arrays:
        if not hosts.are_several():
            return self._read(position)
        return dict(np.load(io.BytesIO(hosts.from_first(lambda: _packed(self._read(position))))))

    def _start(self, state: Any, position: Position) -> None:
        # Copies, since the next step reuses the state's memory.
        arrays = {name: np.array(leaf) for name, leaf in by_name(state)}
        if broken := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
            raise DivergedError(
                f"Training diverged: {some(broken, 2)} is not finite at step {position.run_step} "
                "of the run, and is not saved.\nTry a lower optimizer.learning_rate.\n" + ANEW
            )
        self._underway = self._writer.submit(self._write, arrays, position)

    def _write(self, arrays: Arrays, position: Position) -> None:
        ends = [at.number for at in (*positions(self.directory), position) if at.ended]
        keep, also = self.settings.keep, ends[-self.settings.keep_tasks :]
        state = _StateHandler(position)
        items = ocp.args.Composite(**{formats.STATE: ocp.args.PyTreeSave(arrays)})
        try:
            _remove_unfinished(self.directory)
            with _on_disk(self.directory) as local, _manager(local, state, keep, also) as manager:
                manager.save(position.number, args=items, force=True)
        except Exception as error:  # Orbax passes a full disk on as a ValueError.
            reason, remedy = first_line(error), "Once that is put right"
            place = tempfile.gettempdir() if paths.is_remote(self.directory) else self.directory
            with contextlib.suppress(OSError):
                # Besides the arrays, Orbax writes a dozen small files.
                if shutil.disk_usage(place).free < sum(a.nbytes for a in arrays.values()) + 2**17:
                    reason, remedy = "the disk is full", "Once there is room"
                _remove_unfinished(self.directory)
            raise UserError(
                f"Cannot write {printable(self.directory / str(position.number))}: {reason}.\n"
                f"The earlier checkpoints are intact. {remedy}, the same command goes on from the "
                "last of them."
            ) from error

    def _newest_whole(self, ended_before: int | None) -> Position | None:
        for number in reversed(numbers(self.directory)):
            at, _ = _record(folder := self.directory / str(number))
            if at and ended_before is not None and not (at.ended and at.task < ended_before):
                continue
            if not (fault := _fault(folder)):
                return at
            aside = self.directory.parent / formats.SET_ASIDE
            places = (aside / f"damaged-{n}" for n in itertools.count(1))
            storage.move(folder, place := next(each for each in places if not each.exists()))
            log.warning("%s is damaged (%s), and has been moved to %s.", folder, fault, place)
        return None

    def _read(self, position: Position) -> Arrays:
        number, state = position.number, _StateHandler(position)
        items = ocp.args.Composite(**{formats.STATE: ocp.args.PyTreeRestore()})
        with _on_disk(self.directory, fetch=number) as local, _manager(local, state) as manager:
            return manager.restore(number, args=items)[formats.STATE]


def numbers(directory: Path) -> list[int]:
    found = sorted(int(name) for name in storage.names(directory) if name.isdecimal())
    if paths.is_remote(directory):  # An upload may have been cut short.
        return [number for number in found if (directory / str(number) / formats.POSITION).exists()]
    return found


def positions(directory: Path) -> list[Position]:
    return [at for number in numbers(directory) if (at := _record(directory / str(number))[0])]


def _record(folder: Path) -> tuple[Position | None, dict[str, int]]:
    """The position, or None where that is damaged, and each file's checksum."""
    with contextlib.suppress(FileNotFoundError, storage.DamagedError, KeyError, TypeError):
        record = storage.from_json((folder / formats.POSITION).read_bytes(), folder)
        position = Position(*(record[key] for key in formats.POSITION_KEYS))
        if str(position.number) == folder.name:
            return position, record.get("files", {})
    return None, {}


def _fault(folder: Path) -> str | None:
    """A file that is damaged."""
    position, sums = _record(folder)
    wrong = (name for name in sums if storage.checksum(folder / name) != sums[name])
    return next(wrong, None) if position else formats.POSITION


def _remove_unfinished(directory: Path) -> None:
    """What a killed or failed save has left, by Orbax or by the first release."""
    for name in storage.names(directory):
        if ocp.utils.TMP_DIR_SUFFIX in name or name == ".partial":
            storage.remove(directory / name)


def _manager(
    directory: Path, state: "_StateHandler", keep: int = 1, also: Sequence[int] = ()
) -> ocp.CheckpointManager:
    kept = [policies.LatestN(keep), policies.CustomSteps(also)]
    options = ocp.CheckpointManagerOptions(
        preservation_policy=policies.AnyPreservationPolicy(kept),
        create=False,
        enable_async_checkpointing=False,  # Our own thread goes on to upload.
        multiprocessing_options=_ALONE,
    )
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for args in ocp.args.PyTreeSave, ocp.args.PyTreeRestore:
        handlers.add(formats.STATE, args, state)
    return ocp.CheckpointManager(directory, options=options, handler_registry=handlers)


class _StateHandler(ocp.PyTreeCheckpointHandler):
    """Adds the position and checksums before the commit. Orbax would restore a flipped bit."""

    def __init__(self, position: Position) -> None:
        types = ocp.type_handlers.create_type_handler_registry((np.ndarray, _PatientHandler()))
        super().__init__(multiprocessing_options=_ALONE, type_handler_registry=types)
        self.record = dict(zip(formats.POSITION_KEYS, position, strict=True))

    def finalize(self, directory: Any) -> None:
        super().finalize(directory)
        names = storage.files_below(folder := Path(directory))
        sums = {f"{formats.STATE}/{name}": storage.checksum(folder / name) for name in names}
        storage.write_bytes(
            folder.parent / formats.POSITION, storage.to_json(self.record | {"files": sums})
        )


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    """Raises a failure only once every array's write has ended.

    Orbax raises at the first and abandons the rest. They go on, print tracebacks, and make their
    folder again after it is removed.
    """

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> Any:
        writes = []
        for i in range(len(values)):
            writes += await super().serialize([values[i]], [infos[i]], args and [args[i]])
        with contextlib.ExitStack() as ending:
            for write in writes:
                ending.callback(write.result)
        return []


@contextlib.contextmanager
def _on_disk(directory: Path, fetch: int | None = None) -> Iterator[Path]:
    """The folder for Orbax to work in. What it adds or removes there is done to a bucket too.

    Orbax would reach a bucket by two clients of its own, which we cannot test without Google.
    """
    if not paths.is_remote(directory):
        directory.mkdir(parents=True, exist_ok=True)
        yield directory.resolve()
        return
    with tempfile.TemporaryDirectory() as name:
        local, before = Path(name), list(map(str, numbers(directory)))
        for number in before:
            (local / number).mkdir()
        if fetch is not None:
            sums = _record(directory / str(fetch))[1]
            storage.copy_files(sums, directory / str(fetch), local / str(fetch))
        yield local
        for number in (after := set(storage.names(local))) - set(before):
            storage.remove(directory / number)
            files = sorted(
                storage.files_below(local / number), key=lambda name: name == formats.POSITION
            )
            storage.copy_files(files, local / number, directory / number)
        for number in set(filter(str.isdecimal, storage.names(directory))) - after:
            storage.remove(directory / number)


def _packed(arrays: Arrays) -> bytes:
    np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
    return content.getvalue()
