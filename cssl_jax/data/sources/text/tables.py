"""The rows of a CSV file, also as a spreadsheet saves it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cssl_jax.data.sources import walking
from cssl_jax.data.sources.sidecars import split_columns
from cssl_jax.data.sources.text import text_files
from cssl_jax.errors import UserError, printable, some

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_ROWS = 20  # So many may stand above the header.
Row = tuple[int, list[str]]  # A line's number, and its cells.


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def read(
    file: Path, columns: Mapping[str, Sequence[str]], notes: list[str], finds_split: bool = False
) -> tuple[list[str], list[tuple[int, dict[str, str]]]]:
    """The `columns` that the file has, and each row's line and values.

    `columns` gives the headings that each goes by. The first column is required. With
    `finds_split`, the column `split` may have any heading.
    """
    text = text_files.read(file, notes)
    if not (found := _header(file, text, columns)):
        raise UserError(
            f"{printable(file)} has no header. Its first row must name the columns, as in "
            f"{','.join(columns)}. Only {next(iter(columns))} is required."
        )
    header, places = found.cells, _places(file, found.cells, columns)
    rows = _body(file, text, *found)
    values = {column: [cells[i] for _, cells in rows] for column, i in places.items()}
    left = {i: heading(cell) for i, cell in enumerate(header) if cell and i not in places.values()}
    if finds_split and "split" not in places:
        others = {name: [cells[i] for _, cells in rows] for i, name in left.items()}
        if split := split_columns.find(others, notes):
            values["split"] = [*split[1]]
            left = {i: name for i, name in left.items() if name != split[0]}
    if left:
        notes.append(
            f"These columns of {file.name} are not read: {some([header[i] for i in left])}. "
            f"Those that are read are headed {', '.join(columns)}."
        )
    return list(values), [
        (line, {column: own[i] for column, own in values.items()})
        for i, (line, _) in enumerate(rows)
    ]


def by_heading(
    file: Path, paths: Sequence[str], notes: list[str]
) -> list[tuple[int, dict[str, str]]]:
    """Each row's line and cells. There are none unless a column is headed as, or holds, `paths`."""
    text = text_files.read(file, notes)
    found = _header(file, text, {"path": paths, "label": ["label", "class"]})
    if not (found := found or _header_above_images(file, text)):
        return []
    rows = _body(file, text, *found)
    return [(number, dict(zip(found.cells, cells, strict=False))) for number, cells in rows]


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


def _header(file: Path, text: str, columns: Mapping[str, Sequence[str]]) -> _Header | None:
    """The first row among those that name the most columns."""
    required, known = next(iter(columns.values())), set(itertools.chain(*columns.values()))
    candidates = [
        (-len(known & headings), line, -len(cells), delimiter, cells)
        for delimiter in _DELIMITERS
        for line, cells in itertools.islice(_rows(file, text, delimiter), _TITLE_ROWS + 1)
        if (headings := set(map(heading, cells))).intersection(required)
    ]
    if not candidates:
        return None
    _, line, _, delimiter, cells = min(candidates)
    # Programs write a single column without quotes around its commas or semicolons.
    return _Header(line, delimiter if len(cells) > 1 else _NO_DELIMITER, cells)


def _header_above_images(file: Path, text: str) -> _Header | None:
    """The row above the first image's name. Without one, a second column is the label."""
    for delimiter in _DELIMITERS + _NO_DELIMITER:
        line, above = 0, list[str]()
        for number, cells in itertools.islice(_rows(file, text, delimiter), _TITLE_ROWS + 2):
            is_cut = len(cells) > 1 or delimiter == _NO_DELIMITER
            if is_cut and any(map(walking.is_image, cells)):
                if len(above) != len(cells):
                    above = ["label" if len(cells) == 2 else f"#{i + 1}" for i in range(len(cells))]
                above[[*map(walking.is_image, cells)].index(True)] = "path"
                return _Header(line, delimiter, above)
            line, above = number, cells
    return None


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
