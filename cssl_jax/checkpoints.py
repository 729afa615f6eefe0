"""The training state in Orbax checkpoints, with the place in the run that it was taken at."""

import dataclasses
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp

from cssl_jax import storage
from cssl_jax.errors import UserError
from cssl_jax.settings import Count

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class CheckpointSettings:
    every_steps: Count = 1000
    keep: Count = 2


@dataclasses.dataclass(frozen=True)
class Position:
    task: int
    run_step: int  # Steps taken in all tasks so far.
    ended: bool  # Whether the strategy's `end_task` has run.


class Checkpoints:
    def __init__(self, directory: Path, settings: CheckpointSettings) -> None:
        self.directory = directory
        self.every_steps = settings.every_steps
        options = ocp.CheckpointManagerOptions(
            max_to_keep=settings.keep,
            enable_async_checkpointing=False,
            cleanup_tmp_directories=True,
        )
        self._manager = ocp.CheckpointManager(directory.resolve(), options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._manager.close()

    def save(self, state: Any, position: Position) -> None:
        # Ending a task changes the state without a step, so each end counts as one more.
        number = position.run_step + position.task + position.ended
        record = {"format_version": storage.FORMAT_VERSION, **dataclasses.asdict(position)}
        arrays = {name: np.asarray(leaf) for name, leaf in _by_name(state).items()}
        items = {"state": ocp.args.StandardSave(arrays), "position": ocp.args.JsonSave(record)}
        self._manager.save(number, args=ocp.args.Composite(**items))

    def latest(self) -> Position | None:
        if self._manager.latest_step() is None:
            return None
        record = self._restore("position", ocp.args.JsonRestore())
        storage.check_version(record.pop("format_version"), self.directory)
        return Position(**record)

    def restore(self, like: T) -> T:
        """The latest state, as NumPy arrays in the structure of `like`."""
        target = {name: np.empty(x.shape, x.dtype) for name, x in _by_name(like).items()}
        arrays = self._restore("state", ocp.args.StandardRestore(target))
        return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in target])

    def _restore(self, item: str, args: Any) -> Any:
        latest = self._manager.latest_step()
        try:
            return self._manager.restore(latest, args=ocp.args.Composite(**{item: args}))[item]
        except (ValueError, KeyError, OSError) as error:
            raise UserError(
                f"Cannot read {self.directory / str(latest)}: {str(error).splitlines()[0][:200]}\n"
                "Restore it from a copy, or move it away to go on from the checkpoint before it."
            ) from error


def _by_name(tree: Any) -> dict[str, Any]:
    """Leaves by their paths, so that what is stored does not depend on the classes around them."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
