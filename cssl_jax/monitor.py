"""What a run shows while it goes: a progress bar, and TensorBoard's curves."""

import io
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from cssl_jax import events, hosts


class _Lines(io.TextIOBase):
    """Gives a log file a line for each drawing of the bar, and nothing for its erasing."""

    def write(self, text: str) -> int:
        if line := text.replace("\x1b[A", "").strip():
            print(line, file=sys.stderr)
        return len(text)


class _Bar(tqdm):
    """Its time left is by the mean pace after the first step, which is mostly compilation.

    A mean, unlike the latest pace, allows for evaluations.
    """

    _first_step_at = 0.0

    def step(self) -> None:
        if not self.disable and self.n == self.initial:
            self._first_step_at = self.format_dict["elapsed"]
        self.update()

    @property
    def format_dict(self) -> Any:
        fields = super().format_dict
        steps, seconds = self.n - self.initial - 1, fields["elapsed"] - self._first_step_at
        return fields | {"rate": steps / seconds if steps > 0 and seconds > 0 else 0}


class Monitor:
    def __init__(self, directory: Path | None, run_step: int, run_steps: int) -> None:
        self.directory, self.run_step = directory, run_step
        is_first, on_screen = hosts.is_first(), sys.stderr.isatty()
        self._log = events.Log(directory, run_step) if directory and is_first else None
        self._bar = _Bar(
            total=run_steps,
            initial=run_step,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}",
            miniters=1,
            file=sys.stderr if on_screen else _Lines(),
            mininterval=0.2 if on_screen else 30,
            delay=0 if on_screen else 30,
            dynamic_ncols=on_screen,
            leave=False,
            disable=not is_first or run_step == run_steps,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()
        self.flush()

    def describe(self, activity: str) -> None:
        self._bar.set_description_str(activity, refresh=sys.stderr.isatty())

    def advance(self) -> None:
        self.run_step += 1
        self._bar.step()

    def record(self, numbers: Mapping[str, float]) -> None:
        if self._log:
            self._log.add(self.run_step, numbers)
        if "loss" in numbers:
            rate, waiting = numbers["speed/images_per_second"], numbers["speed/waiting_for_data"]
            words = (
                f"loss {numbers['loss']:.3f}, {rate:,.0f} images/s, {waiting:.0%} waiting for data"
            )
            self._bar.set_postfix_str(words, refresh=False)

    def flush(self) -> None:
        if self._log:
            self._log.flush()
