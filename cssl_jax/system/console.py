"""Text for the user: the log and progress bars on stderr, and results on stdout."""

import contextlib
import logging
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from cssl_jax.errors import printable
from cssl_jax.system import hosts

T = TypeVar("T")
WARNING = "Warning: "
_STDERR = Console(stderr=True, soft_wrap=True, force_jupyter=False)
_LINE_SECONDS = 30


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = WARNING if record.levelno >= logging.WARNING else ""
        if isinstance(record.args, tuple):
            spelt = (printable(x) if isinstance(x, os.PathLike) else x for x in record.args)
            record.args = tuple(spelt)
        if hosts.is_first():
            # A bar keeps it above itself.
            print(prefix + _as_text(record.getMessage()), file=sys.stderr)


def show_log() -> None:
    """Unless the logger `cssl_jax` has been given a handler."""
    logger = logging.getLogger("cssl_jax")
    if not logger.handlers:
        logger.handlers, logger.propagate = [_Log()], False
        logger.setLevel(logger.level or logging.INFO)
    # These talk about their internals, and log faults that are also raised.
    for name in "absl", "bs4.dammit", "tifffile":
        logging.getLogger(name).setLevel(logging.CRITICAL)


def show(text: str) -> None:
    # Class names come from file names, which need not be printable in this terminal.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        if hosts.is_first():
            print(_as_text(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # As with `| head`. Python would try again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show_error(text: str) -> None:
    print(f"Error: {_as_text(text)}", file=sys.stderr)


def _as_text(message: str) -> str:
    """Its newlines stay, so a name needs `printable` where it enters the message."""
    return "\n".join(map(printable, message.split("\n")))


class ProgressBar:
    """A bar on a terminal, after `delay` seconds. In a log, a line every half minute."""

    def __init__(self, title: str, total: int, done: int = 0, delay: float = 2) -> None:
        self.note, self._delay, self._printed_at = "", delay, 0.0
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TaskProgressColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=_STDERR,
            transient=True,
            redirect_stdout=False,
            get_time=time.monotonic,
            speed_estimate_period=math.inf,  # Rich leaves out the first step, which compiles.
            disable=not (sys.stderr.isatty() and hosts.is_first()),
        )
        self._bar.add_task(printable(title), total=total, completed=done, status="")
        [self._task] = self._bar.tasks

    def close(self) -> None:
        self._bar.stop()

    def describe(self, title: str) -> None:
        self._task.description = printable(title)
        if not self._delay:
            self._bar.start()

    def skip(self, steps: int) -> None:
        self._task.completed += steps

    def advance(self, steps: int = 1) -> None:
        self._bar.advance(self._task.id, steps)
        task, gone = self._task, self._task.elapsed or 0
        status = f"{_clock(gone)} gone, {_clock(task.time_remaining)} left{self.note}"
        task.fields["status"] = status
        if sys.stderr.isatty():
            if gone >= self._delay:
                self._bar.start()
        elif gone - self._printed_at >= _LINE_SECONDS and hosts.is_first():
            self._printed_at = gone
            print(f"{task.description} {task.percentage:.0f}% | {status}", file=sys.stderr)


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with contextlib.closing(ProgressBar(title, total)) as bar:
        for item in items:
            yield item
            bar.advance()


def _clock(seconds: float | None) -> str:
    return "?" if seconds is None else str(timedelta(seconds=int(seconds))).removeprefix("0:")
