"""The one exception that the command prints without a traceback."""

import difflib
from collections.abc import Iterable

ANEW = (
    "Other training settings need a new --workdir. With encoder.init_from, it can start from a "
    "file in this run's encoders/."
)


class UserError(ValueError):
    """A fault in the config, the data or the run directory. Its message names the remedy."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The known word that is most like `word`."""
    return difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]


def some(items: Iterable[object], limit: int = 5) -> str:
    """A list short enough for a message: 'a, b, c and 7 more'."""
    words = [str(item) for item in items]
    more = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more


def explain(error: UserError | OSError) -> str:
    if isinstance(error, UserError):
        return str(error)
    return f"{error}\nCheck the path, its permissions and the free space."
