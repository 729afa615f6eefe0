"""How fast training goes, how much of it is waiting for data, and a profiler's trace of it."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import jax

T = TypeVar("T")
_WARM_STEPS = 3  # A trace starts after these, so that it shows no compilation.


class Pace:
    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._since, self._waited, self._steps = time.perf_counter(), 0.0, 0

    def timed(self, batches: Iterable[T]) -> Iterator[T]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            self._steps += 1
            yield batch
            asked = time.perf_counter()

    def read(self) -> dict[str, float]:
        """Since the last reading. The device must have caught up."""
        seconds = time.perf_counter() - self._since
        numbers = {
            "speed/images_per_second": self._steps * self._batch_size / seconds,
            "speed/waiting_for_data": self._waited / seconds,
        }
        self._since, self._waited, self._steps = self._since + seconds, 0.0, 0
        return numbers


def traced(batches: Iterable[T], steps: int, directory: Path) -> Iterator[T]:
    """The batches, with the profiler on while `steps` of them are trained on."""
    with contextlib.ExitStack() as tracing:
        for i, batch in enumerate(batches):
            if i == _WARM_STEPS:
                tracing.enter_context(jax.profiler.trace(str(directory)))
            if i == _WARM_STEPS + steps:
                tracing.close()
            yield batch
