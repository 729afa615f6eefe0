"""Text for the user: the log on stderr, above the progress bar, and results on stdout."""

import logging
import sys

from tqdm import tqdm

from cssl_jax import hosts


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        if hosts.is_first():
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_log() -> None:
    """Unless the logger `cssl_jax` has been given a handler."""
    logger = logging.getLogger("cssl_jax")
    if not logger.handlers:
        logger.handlers, logger.propagate = [_AboveTheBar()], False
        logger.setLevel(logger.level or logging.INFO)
    # Orbax and TFDS talk about their internals, and log the errors that they also raise.
    logging.getLogger("absl").setLevel(logging.CRITICAL)


def show(text: str) -> None:
    # Class names come from file names, which need not be printable in this terminal.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if hosts.is_first():
        print(text.encode(encoding, "backslashreplace").decode(encoding))
