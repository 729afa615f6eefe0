"""The one exception that the command prints without a traceback."""

import contextlib
import difflib
import os
import re
import shlex
import traceback
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

ANEW = (
    "`cssl-jax train --workdir=RUN --config.KEY=VALUE` resumes the run with a changed key. If "
    "that key cannot change within a run, start a new one, and set encoder.init_from to a file "
    "in this run's encoders/."
)
_JOINERS = "\u200c\u200d"  # Invisible, but some scripts are spelt with them.


class UserError(ValueError):
    """A fault in the config, the data or the run directory. Its message names the remedy."""


class DivergedError(UserError):
    """A loss, a weight or a feature is not finite."""


class NothingYetError(UserError):
    """A stream's first task is still arriving. For the command that is no failure."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The known word that is most like `word`."""
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def printable(text: object) -> str:
    """With control characters, and the bytes of a file's name that are not UTF-8, spelt out."""

    def spell(char: str) -> str:
        if "\udc80" <= char <= "\udcff":
            return f"\\x{ord(char) - 0xDC00:02x}"
        is_shown = char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
        return char if is_shown else ascii(char)[1:-1]

    return "".join(map(spell, str(text)))


def quoted(path: object) -> str:
    """For a command that the user may paste into a shell, on one line."""
    if printable(text := str(path)) == text:
        return shlex.quote(text)
    spelt = (
        chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in os.fsencode(text)
    )
    return f"$'{''.join(spelt)}'"


def number_of(count: int, noun: str) -> str:
    """'1 image', or '2,000 images'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(items: Iterable[object], limit: int = 5) -> str:
    """A list short enough for a message: 'a, b, c and 7 more'."""
    return printable(listed(items, limit))


def listed(items: Iterable[object], limit: int) -> str:
    """As `some`, with nothing spelt out: for a name that is stored."""
    words = [str(item) for item in items]
    more = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more


def explain(error: UserError | OSError) -> str:
    if isinstance(error, UserError):
        return str(error)
    return f"{error}\nCheck the path, its permissions and the free space."


@contextlib.contextmanager
def blaming(file: Path) -> Iterator[None]:
    """Turns an error in running a user's file into a message with its line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(file)]
        place = f"{file}, line {frames[-1].lineno}" if frames else file
        raise UserError(f"{printable(place)}: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def explaining_memory(advice: Callable[[], str | None] = lambda: None) -> Iterator[None]:
    """Turns a lack of memory, on the host or on a device, into `advice()` or the keys to lower."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and xla_status(error) != "RESOURCE_EXHAUSTED":
            raise
        remedy = (
            "Lower train.batch_size or data.image_size, or any objective.queue_size or "
            "strategy.reservoir_size, or use more devices, train.rematerialize=True or "
            "train.micro_batches. If it happened while scoring, lower evaluation.batch_size or "
            "evaluation.finetune.batch_size."
        )
        with contextlib.suppress(MemoryError, RuntimeError, ValueError):  # It needs memory too.
            remedy = advice() or remedy
        raise UserError(
            f"There is not enough memory ({first_line(error)}).\n{remedy}\n{ANEW}"
        ) from error


def xla_status(error: BaseException) -> str | None:
    """The status code of an error that came from XLA."""
    # From a compiled function's second call on, JAX raises a bare ValueError that starts with it.
    bare = re.match(r"([A-Z_]+): ", str(error)) if type(error) is ValueError else None
    return bare[1] if bare else getattr(error, "error_code_string", None)


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:300]
