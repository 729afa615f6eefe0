"""Tables of means over seeds, and their plain text, CSV and LaTeX."""

import csv
import dataclasses
import io
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cssl_jax.report.escaping import for_csv, for_latex, printable

# By these first lines a later report knows the files that it may replace.
CSV_START = "table,group,task,task_name,measure,mean,deviation,n\r\n"
LATEX_START = "% Written by cssl-jax report."


class Mean(NamedTuple):
    value: float
    deviation: float | None  # The sample deviation, which one run does not have.
    n: int


def over_seeds(values: Iterable[float | None]) -> Mean | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return Mean(statistics.fmean(known), statistics.stdev(known) if known[1:] else None, len(known))


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    n: int
    cells: Sequence[Mean | None]
    task: int | None = None  # Then the label is that task's name.


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    rows: Sequence[Row]
    group: str = ""  # Whose table it is. Otherwise each row is a group.

    @property
    def title(self) -> str:
        return f"{self.name} of {self.group}" if self.group else self.name

    def trimmed(self) -> "Table | None":
        """Without the columns that hold no number. None if all are such."""
        kept = [i for i in range(len(self.columns)) if any(row.cells[i] for row in self.rows)]
        rows = [dataclasses.replace(r, cells=[r.cells[i] for i in kept]) for r in self.rows]
        return Table(self.name, [self.columns[i] for i in kept], rows, self.group) if kept else None

    def texts(self) -> list[list[str]]:
        """The heading, and then each row."""
        lines = [["", "n", *self.columns]]
        for row in self.rows:
            label = row.label if row.task is None else f"{row.task}: {row.label}"
            pairs = zip(self.columns, row.cells, strict=True)
            cells = [words(cell, row.n, 3 if c in ("loss", "spread") else 1) for c, cell in pairs]
            lines.append([label, str(row.n), *cells])
        return lines


def words(mean: Mean | None, n: int, digits: int = 1) -> str:
    """A mean says how many runs it has where that is not the `n` beside it."""
    if mean is None:
        return "-"
    deviation = "" if mean.deviation is None else f" ± {mean.deviation:.{digits}f}"
    return f"{mean.value:z.{digits}f}{deviation}" + f" (n={mean.n})" * (mean.n != n)


def as_text(table: Table) -> str:
    lines = [[printable(text) for text in line] for line in table.texts()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    shown = [printable(table.title)]
    for line in lines:
        gaps = [" " * (width - len(text)) for text, width in zip(line, widths, strict=True)]
        cells = [gap + text for gap, text in zip(gaps[1:], line[1:], strict=True)]
        shown.append("  ".join(["", line[0] + gaps[0], *cells]))
    return "\n".join(shown)


def as_csv(tables: Iterable[Table]) -> bytes:
    """A line for each number."""
    content = io.StringIO()
    writer = csv.writer(content)
    for table in tables:
        name = for_csv(table.name)
        for row in table.rows:
            label = for_csv(row.label)
            where = [for_csv(table.group), row.task, label] if table.group else [label, "", ""]
            for column, mean in zip(table.columns, row.cells, strict=True):
                if mean:
                    numbers = [each and round(each, 6) for each in mean]
                    writer.writerow([name, *where, for_csv(column), *numbers])
    return (CSV_START + content.getvalue()).encode()


def as_latex(tables: Iterable[Table]) -> bytes:
    lines = [f"{LATEX_START} The tables need \\usepackage{{booktabs}}."]
    for table in tables:
        heading, *rows = (_latex_row(line) for line in table.texts())
        # On one line it would make the summary wider than an article's text.
        heading = heading.replace("backward transfer", r"\shortstack[r]{backward\\transfer}")
        is_long = any(len(row.label) > 30 for row in table.rows)
        share = max(0.25, 0.85 - 0.13 * len(table.columns))
        first = rf"p{{{share:.2f}\linewidth}}" if is_long else "l"
        if is_long:
            rows = [rf"\raggedright {row}" for row in rows]
        lines += [
            "",
            r"\begin{table}[htbp]",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{for_latex(table.title)}}}\smallskip",
            rf"\begin{{tabular}}{{{first}{'r' * (1 + len(table.columns))}}}",
            *(r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
        ]
    return "\n".join([*lines, ""]).encode()


def _latex_row(texts: Sequence[str]) -> str:
    cells = [for_latex(text) for text in texts]
    cells[1:] = [f"$-${cell[3:]}" if cell.startswith("{-}") else cell for cell in cells[1:]]
    return " & ".join(cells) + r" \\"
