"""Tables of means over seeds, and their CSV."""

import csv
import dataclasses
import io
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cssl_jax.report.escaping import for_csv

CSV_START = "table,group,task,task_name,measure,mean,deviation,n\r\n"


class Mean(NamedTuple):
    value: float
    std: float | None  # The sample's, which one run does not have.
    n: int
    digits: int


def over_seeds(values: Iterable[float | None], digits: int = 1) -> Mean | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    std = statistics.stdev(known) if known[1:] else None
    return Mean(statistics.fmean(known), std, len(known), digits)


@dataclasses.dataclass(frozen=True)
class Row:
    label: str
    n: int
    cells: Sequence[Mean | None]
    task: int | None = None  # Then the label is that task's name.
    title: str = ""  # The label for a paper, if it is another.


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    rows: Sequence[Row]
    group: str = ""  # Whose table it is. Otherwise each row is a group.
    about: str = ""  # What tells it from others of its name.
    caption: str = ""  # For a paper.
    better: Mapping[str, int] = dataclasses.field(default_factory=dict)  # As `Column.better`.

    @property
    def title(self) -> str:
        name = f"{self.name}, {self.about}" if self.about else self.name
        return f"{name} of {self.group}" if self.group else name

    def trimmed(self) -> "Table | None":
        """Without the columns that hold no number. None if all are such."""
        kept = [i for i in range(len(self.columns)) if any(row.cells[i] for row in self.rows)]
        rows = [dataclasses.replace(r, cells=[r.cells[i] for i in kept]) for r in self.rows]
        columns = [self.columns[i] for i in kept]
        return dataclasses.replace(self, columns=columns, rows=rows) if kept else None

    def texts(self) -> list[list[str]]:
        """The heading, and then each row."""
        lines = [["", "n", *self.columns]]
        for row in self.rows:
            label = row.label if row.task is None else f"{row.task}: {row.label}"
            lines.append([label, str(row.n), *(words(cell, row.n) for cell in row.cells)])
        return lines


def words(mean: Mean | None, n: int) -> str:
    """A mean says how many runs it has where that is not the `n` beside it."""
    if mean is None:
        return "-"
    std = "" if mean.std is None else f" ± {mean.std:.{mean.digits}f}"
    return f"{mean.value:z.{mean.digits}f}{std}" + ("" if mean.n == n else f" (n={mean.n})")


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
                    numbers = [each and round(each, 6) for each in (mean.value, mean.std, mean.n)]
                    writer.writerow([name, *where, for_csv(column), *numbers])
    return (CSV_START + content.getvalue()).encode()
