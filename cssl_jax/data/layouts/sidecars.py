"""Labels and splits in files beside the images, and the layout `tables`, which has such files."""

import collections
import functools
import json
import posixpath
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cssl_jax.data import names
from cssl_jax.data.layouts import folders, shards, tables, walking
from cssl_jax.data.layouts.tables import LABELS, TRUTH, Table
from cssl_jax.data.layouts.walking import Folder
from cssl_jax.data.manifest import Manifest, Row, in_splits
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError, printable, some

_PATHS = ["path", "filepath", "imagepath", "imgpath", "filename", "file", "image", "img", "fname"]
_PATHS += ["imagename", "imgname", "imagefile", "imageid", "imgid", "idcode", "id", "name"]
_IN_EVERY_FOLDER = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")
_MEANT = re.compile(
    r"label|metadata|_classes|truth|annot|split|manifest|^(train|test|val)[a-z]*\.|^project-\d+-at"
)
_MOST_OTHERS = 50  # More are a table for each image.
_NO_LABEL = re.compile(
    "text|caption|prompt|descr|url|width|height|date|time|size|licen|mask|pixels"
)
_BOXES = {"xmin", "bbox", "x1", "xcenter", "encodedpixels"}
_LABEL_STUDIO = ("annotationid", "annotator", "leadtime", "createdat", "updatedat", "agreement")
_URL = re.compile(r"://|/\?d=|^data/upload/")  # The last two are Label Studio's.
_HASH = re.compile(r"^[0-9a-f]{8}-")  # It puts one before the name of an upload.
_RECORDS = re.compile(rb"[^\[{]*\[[\s\0]*\{")  # How a JSON list of objects starts.
_WITHOUT = "pass --config.data.layout=folders"
PREDICTED = ("path", "label", "confidence", "similarity")  # The columns that `classify` writes.
Stated = Mapping[str, Mapping[str, Sequence[Row]]]  # The rows of each file, by its layout.


class Finder:
    """Finds the image that a table or a list means. It walks the folder only when first asked."""

    def __init__(self, top: Folder) -> None:
        self.top = top

    @functools.cached_property
    def placed(self) -> dict[str, Row]:
        """Each image, with the label and the split of its folders. Either may be empty."""
        return {row.path: row for row in tables.spelt_alike([*_placed(self.top, "", "")], [])}

    @functools.cached_property
    def _by_end(self) -> dict[tuple[str, ...], list[str]]:
        """The images by each end of their paths. A whole path also counts with "/" before it."""
        found = collections.defaultdict(list)
        for path in self.placed:
            parts = ("/", *_parts(path))
            for start in range(len(parts)):
                found[parts[start:]].append(path)
        return found

    def find(self, written: str, source: str, split: str) -> str:
        """Empty if there is none."""
        found = self.candidates(written, source, split)
        if len(found) > 1:
            raise UserError(
                f"{printable(source)} names {printable(written)}, which could be any of "
                f"{some(found, 3)}. Write whole paths in it, or {_WITHOUT}."
            )
        return found[0] if found else ""

    def candidates(self, written: str, source: str, split: str) -> list[str]:
        """By its path or that path's end, with or without an extension, in the file `source`."""
        written = written.strip('"').replace("\\", "/").lstrip("/")
        if is_url := _URL.search(written):
            written = urllib.parse.unquote(written.rpartition("/?d=")[2])
        parts, beside = _parts(written), _parts(posixpath.join(posixpath.dirname(source), written))
        # The last are for a path from another machine.
        keys = [("/", *beside), parts, *(("/", *parts[start:]) for start in range(len(parts)))]
        if is_url:
            keys += [*(parts[i:] for i in range(len(parts))), _parts(_HASH.sub("", parts[-1]))]
        found = next((self._by_end[key] for key in keys if key in self._by_end), [])

        def likelihood(path: str) -> tuple[bool, ...]:
            name, own = posixpath.basename(path), self.placed[path].split
            is_near, is_trained = path.startswith(posixpath.dirname(source)), own in ("", "train")
            is_exact = posixpath.basename(written) in (name, name.rpartition(".")[0])
            return is_near, own == split, is_exact, is_trained == (split in ("", "train"))

        best = max(map(likelihood, found)) if found[1:] else None
        return [path for path in found if best is None or likelihood(path) == best]


def is_id(written: str) -> bool:
    """Without a folder or an extension, it may match an image's name by chance."""
    return not (walking.is_image(written.strip('"')) or "/" in written or "\\" in written)


def tell_gone(file: str, gone: Sequence[str], notes: list[str]) -> None:
    if gone:
        notes.append(f"{file} names images that are not there ({len(gone):,}): {some(gone, 3)}.")


def joined(finder: Finder, stated: Stated, notes: list[str]) -> list[Row]:
    """What the files say of each image, and where they are silent what its folders say."""
    settings, listed = finder.top.settings, _merged(stated, notes)
    layout, files = next(iter(stated)), [file for own in stated.values() for file in own]
    rename = _agreement(finder, listed, layout, files[0])
    lists_training = any(row.split == "train" for row in listed.values())
    rows = []
    for path, place in finder.placed.items():
        row, is_for_testing = listed.get(path, Row(path)), place.split not in ("", "train")
        if row.split == "train" and is_for_testing and settings.layout == "auto":
            raise _disagreement(layout, "folders", f"{path} is listed for training")
        split = row.split or (place.split if is_for_testing or not lists_training else "")
        label = row.label if rename is None else rename.get(row.label, row.label) or place.label
        rows.append(row._replace(label=label, split=split))
    rows = in_splits(rows, notes)
    trained = {row.label for row in rows if row.split == "train"}
    if len(trained - {""}) < 2 or settings.labels == "none":  # Then nothing can be scored.
        return [row if row.split == "train" else row._replace(label="") for row in rows]
    if unknown := sorted({row.label for row in rows} - trained - {"", "-1"}):
        raise UserError(
            f"By {some(files, 3)}, test images have classes that the training images lack: "
            f"{some(unknown)}.\nName them alike, or {_WITHOUT}."
        )
    if any(row.task for row in rows) and (lacking := [r.path for r in rows if not r.task]):
        raise UserError(f"By {some(files, 3)}, {some(lacking, 3)} are in no task. Give them one.")
    return rows


def read_tables(finder: Finder, notes: list[str]) -> dict[str, list[Row]]:
    """By file, the rows of each table that is about these images, as Kaggle's are."""
    top, found = finder.top, {}
    files = [f for f in top.visible_others() if _is_table(f) and "submission" not in f.lower()]
    usual = {file for file in files if posixpath.basename(file) in _IN_EVERY_FOLDER}
    counts = collections.Counter(walking.suffix(file) for file in files if file not in usual)
    if not (files := [f for f in files if f in usual or counts[walking.suffix(f)] <= _MOST_OTHERS]):
        return {}
    # Beside class folders, a column such as `photographer` is no label.
    has_classes = len({row.label for row in finder.placed.values()} - {""}) > 1
    if has_classes and top.settings.layout == "auto":  # Nor is a model's output.
        files = [file for file in files if walking.suffix(file) != "json" or _is_meant(file)]
    for file in files:
        own = list[str]()
        try:
            table = _table(top.path / file, own)
        except UserError:
            if _is_meant(file):
                raise
            continue  # A note names it as not read.
        if table and _is_predicted(table):
            continue
        has_labels = _is_meant(file) and "metadata" not in file.lower()
        may_guess = has_labels or not has_classes or top.settings.layout == "tables"
        rows = _rows(file, table, finder, may_guess, own) if table else []
        if any(any(row[1:]) for row in rows):
            found[file] = rows
            notes += own
    return found


def read_alone(file: Path) -> Manifest | None:
    """A table as a manifest, whose images are looked for in its folder."""
    notes, finder = list[str](), Finder(Folder(file.parent, DataSettings()))
    table = _table(file, notes)
    if not table or not (rows := _rows(file.name, table, finder, True, notes)):
        return None
    has_split = "split" in table.columns  # A manifest's name does not give one.
    rows = [*_merged({"tables": {file.name: rows}}, notes).values()]
    rows = [row if has_split and row.split else row._replace(split="train") for row in rows]
    return Manifest(file.parent, rows, f"the manifest {file}", "manifest", notes, [file.name])


def _parts(path: str) -> tuple[str, ...]:
    """Without an image's extension, or the zeros that a spreadsheet drops from a number."""
    *above, name = names.composed(posixpath.normpath(path)).split("/")
    stem = name.rpartition(".")[0] if walking.is_image(name) else name
    return *above, (stem.lstrip("0") or "0") if stem.isdecimal() else stem


def _placed(folder: Folder, label: str, split: str) -> Iterator[Row]:
    yield from (Row(path, label, split=split) for path in folder.images())
    filled = folder.filled()
    of_split = names.splits([each.name for each in filled])
    if len(of_split) < len(filled) and (split or not folders.train_folder(folder)):
        # Among classes, `train` is one. So is `test`, within a split.
        of_split = {name: own for name, own in of_split.items() if own != "train" and not split}
    for each in filled:
        has_peers = len(filled) - len(of_split) > 1 or (split and not each.filled())
        is_class = has_peers and each.name not in of_split and not each.is_no_class
        own = label or (names.composed(each.name) if is_class else "")
        yield from _placed(each, own, of_split.get(each.name, split))


def _merged(stated: Stated, notes: list[str]) -> dict[str, Row]:
    found, sources = dict[str, Row](), dict[str, tuple[str, str]]()
    for layout, files in stated.items():
        for file, row in ((file, row) for file, rows in files.items() for row in rows):
            old = found.get(row.path, row)
            old_layout, old_file = sources.setdefault(row.path, (layout, file))
            for field, ours, theirs in zip(Row._fields, row, old, strict=True):
                is_test = field == "split" and "train" not in (ours, theirs)
                if not ours or not theirs or ours == theirs or is_test:
                    continue
                if field == "label" and file == old_file:  # A row for each class, or annotator.
                    old = old._replace(label=str(sorted({ours, *tables.items_of(theirs)})))
                    continue
                what = f"the {field} of {row.path} is {theirs} in {old_file}, and {ours} in {file}"
                raise _disagreement(layout, old_layout, what)
            found[row.path] = Row(*(a or b for a, b in zip(old, row, strict=True)))
    return {row.path: row for row in tables.with_classes([*found.values()], notes)}


def _agreement(
    finder: Finder, listed: Mapping[str, Row], layout: str, file: str
) -> dict[str, str] | None:
    """The folders' names for labels that are numbers. None if the folders are no classes."""
    settings, both = finder.top.settings, {}
    for path, row in listed.items():
        if row.label not in ("", "-1") and finder.placed[path].label:
            both[row.label, finder.placed[path].label] = path
    ours, theirs = {label for label, _ in both}, {folder for _, folder in both}
    is_renaming = len(both) == len(ours) == len(theirs)
    if is_renaming and all(label == folder or label not in theirs for label, folder in both):
        if all(label.isdecimal() for label in ours):
            return dict(both.keys())
        return {} if ours == theirs else None
    if len(theirs) > 1 and settings.layout == "auto" and settings.labels != "none":
        label, folder = next((label, folder) for label, folder in both if label != folder)
        what = f"{both[label, folder]} has the label {label} in {file}, and lies in the folder"
        raise _disagreement(layout, "folders", f"{what} {folder}")
    return None


def _disagreement(layout: str, other: str, what: str) -> UserError:
    remedy = f"choose with --config.data.layout={layout} or --config.data.layout={other}"
    remedy = _WITHOUT if layout == other else remedy
    return UserError(f"The data disagree: {printable(what)}.\nCorrect that, or {remedy}.")


def _is_table(file: str) -> bool:
    kind = walking.suffix(file)
    return kind in ("csv", "tsv", "json", "jsonl") or (kind == "parquet" and _is_meant(file))


def _is_predicted(table: Table) -> bool:
    """By its columns, which outlast an edit and a move. An earlier release wrote only three."""
    headings = table.columns.keys() - {""}
    return headings >= {*PREDICTED} or headings == {*PREDICTED[:3]}


def _is_meant(file: str) -> bool:
    """Whether its name says that it has labels or a split, and is not just any table."""
    return bool(_MEANT.search(posixpath.basename(file).lower()))


def _table(file: Path, notes: list[str]) -> Table | None:
    if tables.is_manifest(file.name):
        return tables.read_csv(file, _PATHS, {*_PATHS, "label", "class"}, notes, may_guess=True)
    read = {"json": _json, "jsonl": _json_lines}.get(walking.suffix(file.name), shards.records)
    cells = {i: tables.cells_of(record) for i, record in enumerate(read(file), start=1) if record}
    header = list(dict.fromkeys(key for row in cells.values() for key in row))
    rows = {line: [row.get(key, "") for key in header] for line, row in cells.items()}
    return Table(file, header, rows)


def _json_lines(file: Path) -> Iterator[dict]:
    for number, line in enumerate(tables.read_text(file).split("\n"), start=1):
        try:
            yield {**json.loads(line)} if line.strip() else {}
        except (ValueError, TypeError):
            place = f"{printable(file)}, line {number}"
            raise UserError(f"{place}, is not a JSON object. Correct it, or {_WITHOUT}.") from None


def _json(file: Path) -> list[dict]:
    """Empty unless it is a list of objects, which COCO's large files are not."""
    with file.open("rb") as stream:
        if not _RECORDS.match(stream.read(256)):
            return []
    try:
        return [_with_choices(record) for record in json.loads(tables.read_text(file))]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(
            f"{printable(file)} is not a JSON table. Correct it, or {_WITHOUT}."
        ) from None


def _with_choices(task: dict) -> dict:
    """A task of Label Studio gets a column for each question. Other objects stay as they are."""
    if not {"data", "annotations"} <= task.keys():
        return task
    answers = collections.defaultdict(set)
    for annotation in task["annotations"]:
        for result in () if annotation.get("was_cancelled") else annotation["result"]:
            if choices := result.get("value", {}).get("choices"):
                answers[str(result["from_name"])].update(choices)
    return task["data"] | {name: sorted(choices) for name, choices in answers.items()}


def _rows(file: str, table: Table, finder: Finder, may_guess: bool, notes: list[str]) -> list[Row]:
    """Empty unless the table names these images."""
    columns = [table.take([heading]) for heading in _PATHS if heading in table.columns]
    columns = columns[:1] if "annotationid" in table.columns else columns  # Not Label Studio's id.
    for heading in "unnamed0", *_LABEL_STUDIO:  # The first is pandas' index.
        table.take([heading])
    of_file = names.split(posixpath.basename(file).rpartition(".")[0])[0]
    splits = [split or of_file for split in table.take_split(notes)]
    sides = [names.split(split)[0] or of_file for split in splits]
    if not (written := next((c for c in columns if _names_images(c, sides, file, finder)), None)):
        return []
    found = [finder.find(name, file, side) for name, side in zip(written, sides, strict=True)]
    tasks, groups = table.take(["task"]), table.take(tables.GROUPS)
    labels = _labels(table, may_guess, notes)
    rows = table.rows(zip(found, labels, tasks, splits, groups, strict=True), notes)
    tell_gone(file, [name for name, path in zip(written, found, strict=True) if not path], notes)
    return rows


def _names_images(written: list[str], sides: list[str], file: str, finder: Finder) -> bool:
    found = [finder.candidates(w, file, side) for w, side in zip(written, sides, strict=True)]
    if any(own and not is_id(name) for name, own in zip(written, found, strict=True)):
        return True
    if _is_meant(file):
        return 2 * sum(map(bool, found)) >= min(len(written), len(finder.placed))
    # Any table may have the ids 0, 1 and 2, so they must be those of most of the images.
    trained = sum(row.split in ("", "train") for row in finder.placed.values())
    return 2 * len({own[0] for own in found if len(own) == 1}) > trained


def _labels(table: Table, may_guess: bool, notes: list[str]) -> list[str]:
    """From a column that is headed so. Otherwise from one for each class, or the only other one."""
    if _BOXES & table.columns.keys():
        return table.take([])  # They are of objects in the images.
    if table.columns.keys() & LABELS or not may_guess:
        return table.take(LABELS)
    unread = dict(table.unread)
    values = [table.columns[heading] for heading in unread]
    if len(unread) > 1 and all(value.lower() in TRUTH for own in values for value in own):
        classes: list[list[str]] = [[] for _ in table.lines]
        for heading, name in unread.items():
            for own, value in zip(classes, table.take([heading]), strict=True):
                if TRUTH[value.lower()] and name != "Unlabeled":  # Roboflow's column for none.
                    own.append(name)
        return [str(own) if own[1:] else "".join(own) for own in classes]
    repeats = len(unread) == 1 and 2 * len(set(values[0])) <= len(values[0])
    if repeats and not any(map(_NO_LABEL.search, unread)):
        notes.append(f"The column {some(unread.values())} is read as the label.")
        return table.take(unread)
    return table.take([])
