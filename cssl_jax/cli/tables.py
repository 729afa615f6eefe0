"""Tables for the terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from cssl_jax.errors import printable


def lines(
    rows: Sequence[Sequence[str]], words: Sequence[int] = (0,), words_width: int = 0
) -> list[str]:
    """The rows, indented. The columns `words` are aligned left, and the others right."""
    columns = [Column(justify="right", min_width=6) for _ in rows[0]]
    for place in words:
        columns[place] = Column(min_width=words_width)
    table = Table(*columns, box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        # As `Text`, a user's brackets are not read as markup.
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=10**6, force_jupyter=False)  # No cell is ever wrapped or cut.
    rendered = console.render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in rendered]
