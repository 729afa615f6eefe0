"""Text for the user: the log and progress bars on stderr, and results on stdout."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from cssl_jax.errors import printable
from cssl_jax.system import hosts

T = TypeVar("T")
_STDERR = Console(stderr=True, soft_wrap=True, force_jupyter=False)
_LINE_SECONDS = 30


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        if isinstance(record.args, tuple):
            record.args = tuple(
                printable(a) if isinstance(a, os.PathLike) else a for a in record.args
            )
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
    for name in "absl", "bs4.dammit":
        logging.getLogger(name).setLevel(logging.CRITICAL)


def show(text: str) -> None:
    # Class names come from file names, which need not be printable in this terminal.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if hosts.is_first():
        print(_as_text(text).encode(encoding, "backslashreplace").decode(encoding))


def show_error(text: str) -> None:
    print(f"Error: {_as_text(text)}", file=sys.stderr)


def _as_text(message: str) -> str:
    """Its newlines stay, so a name needs `printable` where it enters the message."""
    return "\n".join(map(printable, message.split("\n")))


class ProgressBar:
    """A bar on a terminal, after `delay` seconds. In a log, a line every half minute.

    The time left is by the mean speed after the first step, which may be mostly compilation.
    """

    def __init__(self, title: str, total: int, done: int = 0, delay: float = 2) -> None:
        self._title, self.note = printable(title), ""
        self._total, self._done, self._start, self._delay = total, done, done, delay
        self._began = self._first_step_at = self._printed_at = time.monotonic()
        described = TextColumn("{task.description}", markup=False)
        status = TextColumn("{task.fields[status]}", markup=False)
        self._bar = Progress(
            *(described, BarColumn(20), TaskProgressColumn(), status),
            console=_STDERR,
            transient=True,
            redirect_stdout=False,
            disable=not (sys.stderr.isatty() and hosts.is_first()),
        )
        self._task = self._bar.add_task(self._title, total=total, status="")

    def close(self) -> None:
        self._bar.stop()

    def describe(self, title: str) -> None:
        self._title = printable(title)
        self._bar.update(self._task, description=self._title)
        if not self._delay:
            self._bar.start()

    def skip(self, steps: int) -> None:
        self._done, self._start = self._done + steps, self._start + steps

    def advance(self) -> None:
        now, self._done = time.monotonic(), self._done + 1
        if (timed := self._done - self._start - 1) <= 0:
            self._first_step_at, left = now, "?"
        else:
            left = _clock((self._total - self._done) * (now - self._first_step_at) / timed)
        status = f"{_clock(now - self._began)} gone, {left} left{self.note}"
        self._bar.update(self._task, completed=self._done, status=status)
        if sys.stderr.isatty():
            if now - self._began >= self._delay:
                self._bar.start()
        elif now - self._printed_at >= _LINE_SECONDS and hosts.is_first():
            self._printed_at = now
            print(f"{self._title} {self._done / self._total:.0%} | {status}", file=sys.stderr)


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    with contextlib.closing(ProgressBar(title, total)) as bar:
        for item in items:
            yield item
            bar.advance()


def _clock(seconds: float) -> str:
    hours, rest = divmod(int(seconds), 3600)
    return f"{hours}:{rest // 60:02}:{rest % 60:02}".removeprefix("0:")
