"""Puts off SIGTERM and Ctrl-C until the training state is saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupted(Exception):
    """Leaves a `deferred` block early, once a signal has come and the state is saved."""


class Stop:
    def __init__(self) -> None:
        self.number = 0  # Of the signal that has come, if any.

    def note(self, number: int, frame: Any = None) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self.number = number


@contextlib.contextmanager
def deferred(stop: Stop) -> Iterator[None]:
    """Notes the signals within the block. At its end, one that came has its usual effect."""
    usual = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGINT, signal.SIGTERM:
            if signal.getsignal(number) != signal.SIG_IGN:
                usual[number] = signal.signal(number, stop.note)
    try:
        with contextlib.suppress(Interrupted):
            yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if stop.number:
        signal.raise_signal(stop.number)
        raise KeyboardInterrupt  # Its handler has returned, but the block has left work undone.
