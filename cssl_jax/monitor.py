"""What a run shows while it goes: a progress bar, and TensorBoard's curves."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from tensorboardX import SummaryWriter
from tqdm import tqdm


class Monitor:
    def __init__(self, directory: Path | None, run_step: int, run_steps: int) -> None:
        self.run_step = run_step
        # What an interrupted run logged after its last checkpoint is about to be logged again.
        self._writer = SummaryWriter(
            str(directory and directory.resolve()),
            purge_step=run_step + 1,
            filename_suffix=f".{os.getpid()}",
            write_to_disk=directory is not None,
        )
        self._bar = tqdm(
            total=run_steps,
            initial=run_step,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}",
            smoothing=0,  # The mean pace so far, so that the time left allows for evaluations.
            mininterval=0.2 if sys.stderr.isatty() else 30,  # Spares a log file.
            maxinterval=60,
            dynamic_ncols=True,
            leave=False,
            disable=directory is None and not sys.stderr.isatty(),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()
        self._writer.close()

    def describe(self, activity: str) -> None:
        self._bar.set_description_str(activity, refresh=sys.stderr.isatty())

    def advance(self) -> None:
        self.run_step += 1
        self._bar.update()

    def record(self, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, self.run_step)
        if "loss" in numbers:
            self._bar.set_postfix_str(f"loss {numbers['loss']:.3f}", refresh=False)

    def flush(self) -> None:
        self._writer.flush()
