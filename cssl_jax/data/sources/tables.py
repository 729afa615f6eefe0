"""The rows of a CSV file, also as a spreadsheet saves it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cssl_jax.data.sources import text_files
from cssl_jax.errors import UserError, printable, some

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_ROWS = 20  # So many may stand above the header.
Row = tuple[int, list[str]]  # A line's number, and its cells.


def read(
    file: Path, columns: Mapping[str, Sequence[str]], notes: list[str]
) -> tuple[list[str], list[tuple[int, dict[str, str]]]]:
    """The `columns` that the file has, and each row's line and values.

    `columns` gives the headings that each goes by. The first column is required.
    """
    text = text_files.read(file, notes)
    header_line, delimiter, header = _header(file, text, columns)
    places = _places(file, header, columns)
    if unknown := [cell for i, cell in enumerate(header) if cell and i not in places.values()]:
        notes.append(
            f"These columns of {file.name} are not read: {some(unknown)}. "
            f"Those that are read are headed {', '.join(columns)}."
        )
    rows = _body(file, text, header_line, delimiter, header)
    return list(places), [
        (n, {c: cells[place] for c, place in places.items()}) for n, cells in rows
    ]


def by_heading(
    file: Path, required: Sequence[str], notes: list[str]
) -> list[tuple[int, dict[str, str]]]:
    """Each row's line and cells. There are none if it is no text with a `required` heading."""
    try:
        text = text_files.read(file, notes)
        line, delimiter, header = _header(
            file, text, {"path": required, "label": ["label", "class"]}
        )
    except UserError:
        return []
    rows = _body(file, text, line, delimiter, header)
    return [(number, dict(zip(header, cells, strict=False))) for number, cells in rows]


def _body(file: Path, text: str, header_line: int, delimiter: str, header: list[str]) -> list[Row]:
    rows = []
    for line, cells in _rows(file, text, delimiter, header_line):
        is_blank = not "".join(cells).strip(_DELIMITERS)
        if cells == header or is_blank:
            continue
        if any(cells[len(header) :]):
            raise UserError(
                f"{printable(file)}, line {line}, has more cells than the header. "
                f"Put quotes around a value that contains {delimiter!r}."
            )
        rows.append((line, cells + [""] * (len(header) - len(cells))))
    return rows


def _header(
    file: Path, text: str, columns: Mapping[str, Sequence[str]]
) -> tuple[int, str, list[str]]:
    """The line, delimiter and cells of the first row among those that name the most columns."""
    required, known = next(iter(columns.values())), set(itertools.chain(*columns.values()))
    candidates = [
        (-len(known & headings), line, -len(cells), delimiter, cells)
        for delimiter in _DELIMITERS
        for line, cells in itertools.islice(_rows(file, text, delimiter), _TITLE_ROWS + 1)
        if (headings := set(map(heading, cells))).intersection(required)
    ]
    if not candidates:
        raise UserError(
            f"{printable(file)} has no header. Its first row must name the columns, as in "
            f"{','.join(columns)}. Only {required[0]} is required."
        )
    _, line, _, delimiter, cells = min(candidates)
    # Programs write a single column without quotes around its commas or semicolons.
    return line, delimiter if len(cells) > 1 else _NO_DELIMITER, cells


def _rows(file: Path, text: str, delimiter: str, header_line: int = 0) -> Iterator[Row]:
    """The rows below the header. Until that is found, faulty quotes are no error."""
    lines = itertools.islice(io.StringIO(text, newline=""), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=header_line > 0)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield header_line + reader.line_num, cells
    except csv.Error as error:
        if header_line:
            raise UserError(
                f"{printable(file)} is no valid CSV at line {header_line + reader.line_num}. "
                "Look for a stray quote up to there."
            ) from error


def _places(file: Path, header: list[str], columns: Mapping[str, Sequence[str]]) -> dict[str, int]:
    places = {}
    for column, headings in columns.items():
        found = [i for i, cell in enumerate(header) if heading(cell) in headings]
        found = [i for i in found if heading(header[i]) == column] or found
        if len(found) > 1:
            raise UserError(
                f"In {printable(file)} both {header[found[0]]!r} and {header[found[1]]!r} could be "
                f"the {column}. Head one of them {column!r}, and the other something else."
            )
        if found:
            places[column] = found[0]
    return places


def heading(cell: str) -> str:
    return re.sub(r"[\s_.:-]", "", cell.casefold())
