"""Named arrays in a local folder of Orbax's, written by one host alone."""

import asyncio
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

Arrays = dict[str, np.ndarray]


def write(folder: Path, arrays: Arrays) -> None:
    """Whether it returns or raises, nothing is still being written."""
    _orbax().save(folder, arrays)


def read(folder: Path) -> Arrays:
    return _orbax().restore(folder)


def _orbax() -> ocp.Checkpointer:
    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    types = ocp.type_handlers.create_type_handler_registry((np.ndarray, _PatientHandler()))
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone, type_handler_registry=types
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    """Raises a failure only once every array's write has ended.

    Orbax raises at the first and abandons the rest. They go on, print tracebacks, and make their
    folder again after it is removed.
    """

    def __init__(self) -> None:
        super().__init__()
        self._writes: list[asyncio.Future] = []

    async def _open_and_write(self, *args: Any, **kwargs: Any) -> None:
        self._writes.append(own := asyncio.ensure_future(super()._open_and_write(*args, **kwargs)))
        await asyncio.wait([own])
        if own is self._writes[0]:  # This one answers for all.
            for error in await asyncio.gather(*self._writes, return_exceptions=True):
                if error is not None:
                    raise error
