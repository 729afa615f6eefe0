"""Tables of means over seeds, and their forms for the terminal, CSV and LaTeX."""

import csv
import dataclasses
import io
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import rich.console
import rich.table
import rich.text

from cssl_jax.errors import printable
from cssl_jax.report import escaping

CSV_HEADER = "table,group,task,task_name,measure,mean,deviation,n"


class Mean(NamedTuple):
    value: float
    std: float | None  # The sample's, which one run does not have.
    n: int


def over_seeds(values: Iterable[float | None]) -> Mean | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return Mean(statistics.fmean(known), statistics.stdev(known) if known[1:] else None, len(known))


def words(mean: Mean | None, n: int = 1, digits: int = 1) -> str:
    """A mean says how many runs it has where that is not the `n` beside it."""
    if mean is None:
        return "-"
    std = "" if mean.std is None else f" ± {mean.std:.{digits}f}"
    return f"{mean.value:z.{digits}f}{std}" + ("" if mean.n == n else f" (n={mean.n})")


class Column(NamedTuple):
    meaning: str = ""
    digits: int = 1
    better: int = 0  # 1 for higher, and -1 for lower.

    def explain(self) -> str:
        return self.meaning + {1: " Higher is better.", -1: " Lower is better.", 0: ""}[self.better]


class Row(NamedTuple):
    label: str
    n: int = 1  # Its number of runs.
    title: str = ""  # The label for a paper, if it is another.


@dataclasses.dataclass
class Table:
    name: str
    rows: Sequence[Row]
    means: Mapping[str, Sequence[Mean | None]]  # The cells, by heading.
    columns: Mapping[str, Column]
    caption: str = ""  # For a paper.
    about: str = ""  # What tells it from other tables of its name.
    group: str = ""  # Whose table it is, with a row for each task. Otherwise each row is a group.

    def __post_init__(self) -> None:
        self.means = {heading: cells for heading, cells in self.means.items() if any(cells)}

    @property
    def title(self) -> str:
        name = f"{self.name}, {self.about}" if self.about else self.name
        return f"{name} of {self.group}" if self.group else name

    def cell(self, heading: str, row: int, n: int) -> str:
        return words(self.means[heading][row], n, self.columns[heading].digits)

    def best(self, heading: str) -> list[int]:
        """The rows with a column's best value, as it is printed. None is best if all are equal."""
        _, digits, better = self.columns[heading]
        cells = enumerate(self.means[heading])
        scores = {i: better * round(mean.value, digits) for i, mean in cells if mean}
        best = [i for i, score in scores.items() if score == max(scores.values())]
        return best if len(best) < len(scores) else []

    def texts(self) -> list[list[str]]:
        """The headings, and then each row."""
        texts = [["", "n", *self.means]]
        for i, row in enumerate(self.rows):
            texts.append([row.label, str(row.n), *(self.cell(h, i, row.n) for h in self.means)])
        return texts


def lines(
    rows: Sequence[Sequence[str]], words: Sequence[int] = (0,), words_width: int = 0
) -> list[str]:
    """The rows for a terminal. The columns `words` are aligned left, and the others right."""
    columns = [rich.table.Column(justify="right", min_width=6) for _ in rows[0]]
    for place in words:
        columns[place] = rich.table.Column(min_width=words_width)
    table = rich.table.Table(*columns, box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:  # As `Text`, a user's brackets are not read as markup.
        table.add_row(*(rich.text.Text(printable(cell)) for cell in row))
    console = rich.console.Console(width=10**6, force_jupyter=False)  # No cell is wrapped or cut.
    rendered = console.render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in rendered]


def as_csv(tables: Iterable[Table]) -> bytes:
    """A line for each number."""
    content = io.StringIO()
    writer = csv.writer(content)
    writer.writerow(CSV_HEADER.split(","))
    for table in tables:
        for i, row in enumerate(table.rows):
            where = [table.group, str(i), row.label] if table.group else [row.label, "", ""]
            for heading, means in table.means.items():
                if mean := means[i]:
                    names = map(escaping.for_csv, [table.name, *where, heading])
                    writer.writerow([*names, *(number and round(number, 6) for number in mean)])
    return content.getvalue().encode()


def by_label(tables: Iterable[Table]) -> dict[str, Table]:
    found: dict[str, Table] = {}
    for table in tables:
        found[escaping.slug(table.title, found)] = table
    return found


def as_latex(labelled: Mapping[str, Table]) -> bytes:
    return escaping.render("tables.tex", tables=labelled)
