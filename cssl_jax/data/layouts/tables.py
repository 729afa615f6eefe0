"""Users' tables, also as a spreadsheet saves them, and the layout `manifest`, which is one."""

import collections
import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from bs4.dammit import UnicodeDammit

from cssl_jax.data import names
from cssl_jax.data.layouts import walking
from cssl_jax.data.manifest import Manifest, Row
from cssl_jax.errors import UserError, printable, some
from cssl_jax.system import paths

MAX_BYTES = 500_000_000
# The headings of a column of labels, in the order in which they are preferred.
LABELS = ["label", "labels", "class", "classname", "category", "labelname", "finelabel", "target"]
LABELS += ["classid", "classlabel", "categoryid", "cls", "species", "breed", "diagnosis", "dx"]
LABELS += ["choice"]
GROUPS = ("group", "groupid", "patient", "patientid", "subjectid", "videoid", "lesionid")
TRUTH = dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), True)
TRUTH |= dict.fromkeys(("0", "0.0", "0,0", "false", "no"), False)
CELEBA = {"0": "train", "1": "val", "2": "test"}

_MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")
_LIKE_NA = re.compile("(?!OK|NG)[A-Z]{2}|(?i:eu|emea|apac|latam|europe|asia|africa)")  # Regions.
_LIST = re.compile(r"""\[.*\]|[({](["']|[^()]*,).*[)}]""", re.DOTALL)
_MANIFEST_COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath", "imgpath"),
    "label": ("label", "labels", "class", "classname", "category"),
    "task": ("task",),
    "split": ("split",),
    "group": GROUPS,
}
_SPLIT_HEADINGS = ("set", "subset", "dataset", "partition", "usage")
_FLAG = re.compile(r"(?:is|for|official)(train|test|val)(?:id|idation|ing)?(?:set|image|img)?")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_TITLE_ROWS = 20  # So many may stand above the header.
_Header = tuple[int, str, list[str]]  # Its line, the delimiter, and its cells.


class Table:
    """Columns of text, by their plain headings. `take` marks one as read."""

    def __init__(self, file: Path, header: Sequence[str], rows: dict[int, list[str]]) -> None:
        """`rows` has the cells of each line."""
        self.file, self.header, self.lines = file, header, list(rows)
        self.columns = {
            heading(name): [cells[i] for cells in rows.values()] for i, name in enumerate(header)
        }
        self.unread = {heading(name): name for name in header if heading(name)}

    def take(self, headings: Iterable[str]) -> list[str]:
        """The values of the first of these that it has, or empty ones."""
        for name in headings:
            if name in self.columns:
                self.unread.pop(name, None)
                return self.columns[name]
        return [""] * len(self.lines)

    def take_split(self, notes: list[str]) -> list[str]:
        """The column `split`, or another whose values say that it is one."""
        if not any(self.take(["split"])):
            for name in self.unread:
                if name not in LABELS and (splits := _as_splits(name, self.columns[name])):
                    notes.append(
                        f"The column {name} is read as the split. If it is something else, remove "
                        "it."
                    )
                    self.columns["split"] = splits
                    del self.unread[name]
                    break
        return self.take(["split"])

    def rows(self, cells: Iterable[Sequence[str]], notes: list[str]) -> list[Row]:
        """From each line's cells, in the order of a row's fields. One without a path is skipped."""
        rows, spellings = [], dict[tuple[str, str], str]()
        for line, (path, label, task, split, group) in zip(self.lines, cells, strict=True):
            if not path:
                continue
            place = f"{printable(self.file)}, line {line}"
            side = split_of(split, place)
            rows.append(Row(path, label, names.composed(task), side, value_of(group)))
            # A spreadsheet or a typist may have respelt some rows, as `May` or `1.0`.
            for column in "task", "group":
                name = getattr(rows[-1], column)
                if (other := spellings.setdefault((column, names.plain(name)), name)) != name:
                    raise UserError(
                        f"{place}, has the {column} {name!r}, and an earlier one {other!r}. "
                        "Spell them alike, or clearly apart."
                    )
        if self.unread:
            notes.append(
                f"These columns of {self.file.name} are not read: {some(self.unread.values())}. "
                f"Those that are read are headed {', '.join(Row._fields)}."
            )
        return rows


def is_manifest(name: str) -> bool:
    return walking.suffix(name) in ("csv", "tsv")


def read_manifest(file: Path, moved: Callable[[Path], Manifest | None] | None = None) -> Manifest:
    """Exactly its rows, in their order. If none of its paths is there, what `moved` finds."""
    notes = list[str]()
    known = set(itertools.chain(*_MANIFEST_COLUMNS.values()))
    if not (table := read_csv(file, _MANIFEST_COLUMNS["path"], known, notes)):
        raise UserError(
            f"{printable(file)} has no header. Its first row must name the columns, as in "
            f"{','.join(Row._fields)}. Only path is required."
        )
    headings = {column: _headings_of(table, column) for column in Row._fields}
    columns = {column: table.take(found) for column, found in headings.items()}
    columns["split"] = table.take_split(notes)
    if not table.lines:
        raise UserError(f"{printable(file)} lists no images. Add a row for each, below the header.")
    columns["path"] = [path and as_stored(file.parent, path) for path in columns["path"]]
    are_here = (os.path.lexists(file.parent / path) for path in columns["path"] if path)
    if moved and not (paths.is_remote(file) or any(are_here)) and (manifest := moved(file)):
        return manifest
    required = ["path", *(column for column in ("task", "split") if column in table.columns)]
    lines = dict[str, int]()
    for i, line in enumerate(table.lines):
        place, path = f"{printable(file)}, line {line}", columns["path"][i]
        for column in required:
            # An image without a label can only be trained on, so it needs no split.
            if not columns[column][i] and (column != "split" or value_of(columns["label"][i])):
                raise UserError(f"{place}, has no {column}. Fill it in, or remove the row.")
        if lines.setdefault(path, line) != line:
            raise UserError(
                f"{place}, lists {printable(path)} again, after line {lines[path]}. Keep one."
            )
    columns["split"] = [split or "train" for split in columns["split"]]
    rows = with_classes(table.rows(zip(*columns.values(), strict=True), notes), notes)
    return Manifest(file.parent, rows, f"the manifest {file}", "manifest", notes, [file.name])


def read_csv(
    file: Path, required: Sequence[str], known: set[str], notes: list[str], may_guess: bool = False
) -> Table | None:
    """The header has one of the headings in `required`, and as many as any row of those `known`.

    With `may_guess`, it may also be any row above the name of an image, or be missing.
    """
    text = _in_columns(read_text(file, notes))
    found = _header(file, text, required, known) or (may_guess and _header_above_images(file, text))
    if not found:
        return None
    (start, delimiter, header), rows = found, {}
    for line, cells in _lines(file, text, delimiter, start):
        if cells == header or not "".join(cells).strip(_DELIMITERS):
            continue
        if any(cells[len(header) :]):
            raise UserError(
                f"{printable(file)}, line {line}, has more cells than the header. "
                f"Put quotes around a value that contains {delimiter!r}."
            )
        rows[line] = cells + [""] * (len(header) - len(cells))
    return Table(file, header, rows)


def read_text(file: Path, notes: list[str] | None = None) -> str:
    """UTF-8, or UTF-16 with a byte-order mark. Given `notes` to say so in, also Windows-1252."""
    if paths.stamp(file)[0] > MAX_BYTES:
        raise UserError(
            f"{printable(file)} has more than {MAX_BYTES:,} bytes. List fewer images in it."
        )
    if not (content := file.read_bytes()):
        return ""
    # It tries them in order. A statistical detector takes some valid UTF-8 for Windows-1252.
    found = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"])
    text, encoding = found.unicode_markup or "", found.original_encoding
    accepted = ("utf-8", "utf-16le", "utf-16be", *([] if notes is None else ["cp1252"]))
    if text and (encoding not in accepted or found.contains_replacement_characters or "\0" in text):
        raise UserError(f"The text encoding of {printable(file)} is unknown. Save it as UTF-8.")
    if notes is not None and encoding == "cp1252":
        notes.append(
            f"{file.name} is not UTF-8, and is read as Windows-1252. If the names look wrong, "
            "save it as UTF-8."
        )
    return text.replace("\ufeff", "")  # Files joined with `cat` can have a mark on any line.


def heading(cell: str) -> str:
    return re.sub(r"[\s_.:-]", "", cell.casefold())


def value_of(cell: str) -> str:
    """Empty for `NA` and the like."""
    return "" if cell in _MISSING else names.composed(cell)


def cells_of(record: dict) -> dict[str, str]:
    """Its values as text, without those that are empty or objects. A list of one is that one."""
    plain = {k: v[0] if isinstance(v, list) and len(v) == 1 else v for k, v in record.items()}
    return {k: str(v) for k, v in plain.items() if v not in (None, []) and not isinstance(v, dict)}


def with_classes(rows: Sequence[Row], notes: list[str]) -> list[Row]:
    """From the labels as written. Only all of them together show which name one class."""
    items = {cell: items_of(names.composed(cell)) for cell in {row.label for row in rows} - {""}}
    sizes, values = {*map(len, items.values())}, {*itertools.chain(*items.values())}
    if len(sizes) == 1 and sizes != {1} and values <= TRUTH.keys():  # As in [0, 1, 0].
        items = {c: [str(i) for i, v in enumerate(own) if TRUTH[v]] for c, own in items.items()}
    single = {cell: own[0] for cell, own in items.items() if len(own) == 1}
    labels = {*single.values()}.difference(_MISSING)
    if "NA" in single.values() and any(map(_LIKE_NA.fullmatch, labels)):
        labels.add("NA")
    folded = {label: " ".join(label.casefold().split()) for label in labels}
    joined = _combinations({*folded.values()})
    labels = {label for label in labels if folded[label] not in joined}
    if lost := sorted(cell for cell in items if single.get(cell) not in labels):
        notes.append(
            f"These cells name no class or several, so their images have no label: {some(lost, 3)}."
        )
    named = {cell: label for cell, label in single.items() if label in labels}
    return spelt_alike([row._replace(label=named.get(row.label, "")) for row in rows], notes)


def spelt_alike(rows: Sequence[Row], notes: list[str]) -> list[Row]:
    """Each class in its commonest spelling."""
    counts = collections.Counter(row.label for row in rows)
    spelt = names.spellings(sorted(counts, key=lambda name: (-counts[name], name.swapcase())))
    if changed := [f"{old!r} as {new!r}" for old, new in spelt.items() if old != new]:
        notes.append(f"These spellings are read as one class: {some(changed, 3)}.")
    return [row._replace(label=spelt[row.label]) for row in rows]


def split_of(text: str, place: str) -> str:
    """From a table's cell. Empty where it is."""
    split, rest = names.split(text)
    if text and (not split or rest):
        raise UserError(f"{place}: the split is {text!r}. Write train, val or test.")
    return split


def as_stored(root: Path, written: str) -> str:
    """The file that a user's text names, though it has backslashes or accents in another form."""
    if written.startswith('"') and written.endswith('"'):  # From Windows' "Copy as path".
        written = written[1:-1]
    path = os.path.normpath(written.replace("\\", "/"))
    if paths.is_remote(root) or (path.isascii() and "\\" not in written):
        return path
    spellings = (path, written, *(unicodedata.normalize(form, path) for form in ("NFC", "NFD")))
    return next((each for each in spellings if os.path.lexists(root / each)), path)


def items_of(cell: str) -> list[str]:
    """Those of a list as Python, NumPy or JSON prints it. Any other cell is one."""
    if not _LIST.fullmatch(cell):
        return [cell]
    quoted = [text for _, text in re.findall(r"""(["'])(.*?)\1""", cell)]
    bare = cell[1:-1].split(",") if re.search(r"[^\d.\s]", cell[1:-1]) else cell[1:-1].split()
    return quoted or [item.strip().removesuffix(".") for item in bare]


def _combinations(labels: set[str]) -> set[str]:
    """Such as `rust scab` beside `rust` and `scab`, and unlike `hot dog` beside `dog`."""
    found = {label for label in labels if re.search("[|;]", label)}
    ranks = {each for label in labels for each in enumerate(re.split(r"\s*[|;]\s*", label))}
    is_even = len({len(re.findall("[|;]", label)) for label in labels}) == 1
    if is_even and len(ranks) == len({part for _, part in ranks}):
        found = set()  # The ranks of a taxonomy.
    for mark in ",+/&: ":
        cut = {label: frozenset(map(str.strip, label.split(mark))) - {""} for label in labels}
        cut = {
            label: parts for label, parts in cut.items() if len(parts) > 1 and label not in found
        }
        sets = collections.Counter(cut.values())
        # Tags that never stand alone show in sets of many sizes, which differ by one tag.
        nested = sum(any(parts - {part} in sets for part in parts) for parts in sets)
        are_tags = 2 * nested >= len(sets) and len({*map(len, sets)}) > 2
        joined = {c for c in cut if are_tags or sets[cut[c]] > 1 or _is_joined(c, mark, labels)}
        # Among many names of two words, `baseball bat` beside `baseball` and `bat` is chance.
        found |= joined if 10 * len(joined) >= len(cut) else set()
    return found


def _is_joined(cell: str, mark: str, labels: set[str]) -> bool:
    """Whether it is made of other labels, or of numbers. Beside a comma, one label is enough."""
    parts = [part.strip() for part in cell.split(mark)]
    if mark == ",":
        return not labels.isdisjoint(parts)
    halves = ({mark.join(parts[:i]), mark.join(parts[i:])} for i in range(1, len(parts)))
    are_known = {*parts} <= labels or (mark == " " and all(map(str.isdecimal, parts)))
    return are_known or any(both <= labels for both in halves)


def _in_columns(text: str) -> str:
    """Where Excel expects semicolons, `path,label` is one column, and labels land in the next."""
    if not text.startswith("path,label;"):
        return text
    mended = io.StringIO()
    for first, *others in filter(None, csv.reader(text.splitlines(), delimiter=";")):
        path, comma, label = first.rpartition(",")
        csv.writer(mended).writerow([path, label or "".join(others[:1])] if comma else [first])
    return mended.getvalue()


def _header(file: Path, text: str, required: Collection[str], known: set[str]) -> _Header | None:
    """The first row among those that name the most columns."""
    candidates = []
    for delimiter in _DELIMITERS:
        for line, cells in itertools.islice(_lines(file, text, delimiter), _TITLE_ROWS + 1):
            headings = set(map(heading, cells))
            if not headings.isdisjoint(required):
                candidates.append((-len(known & headings), line, -len(cells), delimiter, cells))
    if not candidates:
        return None
    _, line, _, delimiter, cells = min(candidates)
    # Programs write a single column without quotes around its commas or semicolons.
    return line, delimiter if len(cells) > 1 else _NO_DELIMITER, cells


def _header_above_images(file: Path, text: str) -> _Header | None:
    """The row above the first image's name. Without one, a second column is the label."""
    for delimiter in _DELIMITERS + _NO_DELIMITER:
        line, above = 0, list[str]()
        for number, cells in itertools.islice(_lines(file, text, delimiter), _TITLE_ROWS + 2):
            is_cut = len(cells) > 1 or delimiter == _NO_DELIMITER
            if is_cut and any(map(walking.is_image, cells)):
                if len(above) != len(cells):
                    above = ["label" if len(cells) == 2 else f"#{i + 1}" for i in range(len(cells))]
                above[[*map(walking.is_image, cells)].index(True)] = "path"
                return line, delimiter, above
            line, above = number, cells
    return None


def _lines(file: Path, text: str, delimiter: str, header_line: int = 0) -> Iterator[tuple]:
    """Each line's number and cells, below the header. Until that is found, quotes may be faulty."""
    lines = itertools.islice(io.StringIO(text, newline=""), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=header_line > 0)
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield header_line + reader.line_num, cells
    except csv.Error as error:
        if header_line:
            raise UserError(
                f"{printable(file)} is not valid CSV at line {header_line + reader.line_num}. "
                "Look for a stray quote up to there."
            ) from error


def _headings_of(table: Table, column: str) -> list[str]:
    """The one heading that a manifest has for a column, if any."""
    found = [cell for cell in table.header if heading(cell) in _MANIFEST_COLUMNS[column]]
    found = [cell for cell in found if heading(cell) == column] or found
    if len(found) > 1:
        raise UserError(
            f"In {printable(table.file)} both {found[0]!r} and {found[1]!r} could be the {column}. "
            f"Head one of them {column!r}, and the other something else."
        )
    return [heading(cell) for cell in found]


def _as_splits(column: str, cells: list[str]) -> list[str]:
    """Each row's split. Empty if the column is about something else."""
    values = [cell.lower() for cell in cells]
    distinct = {*values} - {""}
    if (flag := _FLAG.fullmatch(column)) and distinct and distinct <= TRUTH.keys():
        sides = {True: flag[1], False: "test" if flag[1] == "train" else "train"}
        splits = [sides[TRUTH[value]] if value else "" for value in values]
        # Where most rows are `is_valid`, it speaks of their quality.
        return splits if 2 * splits.count("val") <= len(splits) else []
    if column == "partition" and distinct == CELEBA.keys():
        return [CELEBA.get(value, "") for value in values]
    found = set(map(names.split, distinct)) if len(distinct) <= len(names.TEST_NAMES) else set()
    if not found or any(rest or not split for split, rest in found):
        return []
    has_both_sides = len({split == "train" for split, _ in found}) == 2
    return values if has_both_sides or column in _SPLIT_HEADINGS else []
