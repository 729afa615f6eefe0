"""The tables as a paper has them. `templates/tables.tex` lays them out."""

import itertools
from collections.abc import Iterable
from typing import Any

import jinja2

from cssl_jax.report import columns
from cssl_jax.report.escaping import for_file_name, for_latex
from cssl_jax.report.tables import Mean, Table, words

_HEADINGS = {"before": "Start", "final": "Accuracy", "mean": "Mean", "knn": "k-NN"}


def of(tables: Iterable[Table]) -> bytes:
    environment = jinja2.Environment(
        *("<%", "%>", "<<", ">>", "<#", "#>"),  # Braces are LaTeX's own.
        loader=jinja2.PackageLoader("cssl_jax.report"),
        finalize=for_latex,
        trim_blocks=True,
    )
    by_label: dict[str, dict[str, Any]] = {}
    for table in tables:
        stem = for_file_name(table.title) or "table"
        labels = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        by_label[next(each for each in labels if each not in by_label)] = _laid_out(table)
    return environment.get_template("tables.tex").render(tables=by_label).encode()


def _laid_out(table: Table) -> dict[str, Any]:
    """Each cell is its text, and whether it is the best of its column."""
    n, better = max(row.n for row in table.rows), [table.better.get(c, 0) for c in table.columns]
    scores = [[*map(_score, row.cells, better)] for row in table.rows]
    known = [{*column} - {None} for column in zip(*scores, strict=True)]
    best = [max(column) if len(column) > 1 else "none" for column in known]
    rows = [
        (
            row.title or (row.label if row.task is None else f"{row.task}: {row.label}"),
            [(words(cell, n), s == b) for cell, s, b in zip(row.cells, own, best, strict=True)],
        )
        for row, own in zip(table.rows, scores, strict=True)
    ]
    caption = [table.caption if table.caption[1] == "-" else _capitalised(table.caption)]
    caption.append(f"Mean ± standard deviation over {n} seeds." if n > 1 else "One seed.")
    if any(is_best for _, cells in rows for _, is_best in cells):
        caption.append("The best is in bold.")
    headings = [_HEADINGS.get(c, _capitalised(c) if c in columns.ALL else c) for c in table.columns]
    return {
        "caption": " ".join(caption),
        "corner": "Task" if table.group else "Method",
        "headings": [*zip(headings, better, strict=True)],
        "rows": rows,
    }


def _score(mean: Mean | None, better: int) -> Any:
    """As it is printed, so that equal numbers are both the best."""
    return better * round(mean.value, mean.digits) if mean else None


def _capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
