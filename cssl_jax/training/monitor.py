"""What is watched while a task trains: progress, curves, divergence and collapse."""

import contextlib
import json
import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from cssl_jax.errors import ANEW, DivergedError
from cssl_jax.system import console, formats, hosts, paths, storage

log = logging.getLogger(__name__)

T = TypeVar("T")
Callback = Callable[[dict[str, float], int], object]  # It takes metrics, and the run's step.
COLLAPSED = 0.01  # A spread below this is a collapse.
_MOST_UNREAD = 100
_REWRITTEN = 10  # Rows. TensorBoard's writer lags, so a kill may have cost it the last few.
_WARM_STEPS = 3  # A trace starts after these, so that it shows no compilation.


class Monitor(contextlib.AbstractContextManager):
    """Shows the progress over all tasks, and logs metrics in the run's `directory`, if given."""

    def __init__(
        self,
        run_step: int,
        run_steps: int,
        directory: Path | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._callbacks = callbacks if hosts.is_first() else ()
        self.run_step, self._directory = run_step, directory if hosts.is_first() else None
        self._log = self._directory and MetricsLog(self._directory, run_step)
        self._bar = console.ProgressBar("", run_steps, run_step, delay=0)
        self._since, self._waited, self._images = time.perf_counter(), 0.0, 0

    def __exit__(self, *error: object) -> None:
        self._bar.close()
        if self._log:
            self._log.close()

    def describe(self, activity: str) -> None:
        self._bar.describe(activity)

    def advance(self) -> None:
        self.run_step += 1
        self._bar.advance()

    def skip_to(self, run_step: int) -> None:
        self._bar.skip(run_step - self.run_step)
        self.run_step = run_step

    def timed(self, batches: Iterable[T], batch_size: int, profile_steps: int) -> Iterator[T]:
        """The batches, counted for the throughput. The profiler traces `profile_steps` of them."""
        self._since = asked = time.perf_counter()
        with contextlib.ExitStack() as tracing:
            for i, batch in enumerate(batches):
                self._waited += time.perf_counter() - asked
                self._images += batch_size
                if i == _WARM_STEPS and profile_steps and self._directory:
                    folder = self._directory / formats.TENSORBOARD
                    tracing.enter_context(jax.profiler.trace(str(folder)))
                if i == _WARM_STEPS + profile_steps:
                    tracing.close()
                yield batch
                asked = time.perf_counter()

    def record_step(self, task: int, metrics: Mapping[str, float]) -> None:
        """With the throughput since the last call. The device must have caught up."""
        seconds = time.perf_counter() - self._since
        rate, waiting = self._images / seconds, self._waited / seconds
        self._since, self._waited, self._images = self._since + seconds, 0.0, 0
        speeds = {"speed/images_per_second": rate, "speed/waiting_for_data": waiting}
        self._record({**metrics, **speeds}, {"task": task})
        digits = max(0, 1 - math.floor(math.log10(rate)))  # Two that count, however slow it is.
        speed = f"{rate:,.{digits}f} images/s, {waiting:.0%} waiting for data"
        self._bar.note = f", loss {metrics['loss']:.3f}, {speed}"

    def record_task(self, task: int, accuracies: Mapping[str, float]) -> None:
        self._record(accuracies, {"task": task, "tasks_done": task + 1})

    def _record(self, metrics: Mapping[str, float], place: Mapping[str, int]) -> None:
        if self._log:
            self._log.add(self.run_step, metrics)
        for callback in self._callbacks:
            callback({**metrics, **place}, self.run_step)

    def flush(self) -> None:
        if self._log:
            self._log.flush()


class MetricsLog:
    """`metrics.jsonl`, and the same for TensorBoard. They are opened on first use.

    They go on from `step`, without what a stopped run logged after that.
    """

    def __init__(self, run: Path, step: int) -> None:
        self._run = self._local = run
        file = run / formats.METRICS
        rows = storage.from_json_lines(file.read_bytes()) if file.exists() else []
        self._kept = [row for row in rows if row["step"] <= step]
        self._logged = {(step, name) for row in self._kept if row["step"] == step for name in row}
        self._closing = contextlib.ExitStack()
        self._writer: Any = None

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        new = {name: value for name, value in metrics.items() if (step, name) not in self._logged}
        if new:
            self._writer = self._writer or self._open(step)
            with storage.blaming(path := self._local / formats.METRICS), path.open("a") as file:
                file.write(json.dumps({"step": step, **new}) + "\n")
            for name, value in new.items():
                self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()
        if self._local != self._run:
            storage.copy_files(storage.files_below(self._local), self._local, self._run)

    def close(self) -> None:
        with self._closing:
            if self._writer:
                self._writer.close()
            self.flush()

    def _open(self, step: int) -> Any:
        from tensorboardX import SummaryWriter  # Slow to import, and only training needs it.

        if paths.is_remote(self._run):  # An object cannot be appended to.
            self._local = Path(self._closing.enter_context(tempfile.TemporaryDirectory()))
        lines = "".join(json.dumps(row) + "\n" for row in self._kept)
        storage.write_bytes(self._local / formats.METRICS, lines.encode())
        purge_step = min((row["step"] for row in self._kept[-_REWRITTEN:]), default=step)
        writer = SummaryWriter(
            str(self._local.resolve() / formats.TENSORBOARD),
            purge_step=purge_step,
            max_queue=0,  # With a bound, a writer that has met a full disk would block training.
            flush_secs=5,
            # Otherwise a start in the same second would overwrite the last one's file.
            filename_suffix=f".{len(storage.names(self._run / formats.TENSORBOARD)):06}",
        )
        for row in self._kept:
            if row["step"] >= purge_step:
                for name in row.keys() - {"step"}:
                    writer.add_scalar(name, row[name], row["step"])
        return writer


class DivergenceCheck:
    """Checks every step's metrics, but reads many steps' from the device at a time."""

    def __init__(self, task: int, rate_key: str) -> None:
        self._task, self._rate_key, self._has_warned = task, rate_key, False
        self.unread: dict[int, dict[str, Array]] = {}  # By step.

    @property
    def is_full(self) -> bool:
        return len(self.unread) >= _MOST_UNREAD

    def read(self) -> dict[str, float]:
        """Waits for the steps so far, checks each, and returns the last one's metrics."""
        steps, self.unread = self.unread, {}
        # A broken gradient breaks the next loss, so the rest are read only to find the cause.
        if np.isfinite([np.asarray(metrics["loss"]) for metrics in steps.values()]).all():
            steps = dict([steps.popitem()])
        for step, metrics in jax.device_get(steps).items():
            values = {name: float(value) for name, value in metrics.items()}
            when = f"at step {step} of task {self._task}"
            if broken := [name for name, value in values.items() if not math.isfinite(value)]:
                # A term is the cause of a broken sum, and usually of a broken gradient.
                name = next((each for each in broken if each.startswith("loss/")), broken[0])
                clip = ", or optimizer.clip_norm=5" if self._rate_key == "optimizer" else ""
                raise DivergedError(
                    f"Training diverged: {name} is {values[name]} {when}. Nothing from then on is "
                    f"saved.\nTry again with a lower {self._rate_key}.learning_rate or a lower "
                    f"weight of that term{clip}.\n{ANEW}"
                )
        if values.get("spread", 1) < COLLAPSED and not self._has_warned:
            warn_of_collapse(when, values["spread"])
            self._has_warned = True
        return values


def warn_of_collapse(when: str, spread: float) -> None:
    log.warning(
        "The features have collapsed: %s their spread is %.2g, so all images look alike to the "
        "model. If it stays so, check the images, or lower optimizer.learning_rate.",
        when,
        spread,
    )
