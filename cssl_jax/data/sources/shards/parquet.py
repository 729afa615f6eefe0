"""The layout `parquet`: shards with a column of encoded images, as on Hugging Face."""

import contextlib
import json
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cssl_jax.data.images import formats
from cssl_jax.data.sources import entries, walking
from cssl_jax.data.sources.entries import Entry
from cssl_jax.data.sources.naming import names
from cssl_jax.data.sources.text import tables
from cssl_jax.errors import UserError, first_line, printable, some

MAX_ROW_GROUP_BYTES = 2_000_000_000
_ROWS = 32  # Read at a time.
_KEPT = 8  # Such batches, since threads ask slightly out of order.


def is_shard(name: str) -> bool:
    return walking.suffix(name) == "parquet" and not name.endswith("metadata.parquet")


def holds_images(file: Path) -> bool:
    """Beside images, another is a table."""
    with contextlib.suppress(UserError), _opened(file) as opened:
        return bool(_image_column(opened.schema_arrow))
    return False


def records(file: Path) -> list[dict[str, Any]]:
    """The rows of a table, without its bytes and nested values."""
    with _opened(file) as opened:
        plain = [
            f.name for f in opened.schema_arrow if not (f.type.num_fields or _is_bytes(f.type))
        ]
        return opened.read(plain).to_pylist()


class Shards:
    """An image's path is `SHARD/ROW`. Reading in order goes on from where it last stopped."""

    def __init__(self, root: Path, notes: list[str]) -> None:
        self._root, self._notes, self._lock = root, notes, threading.Lock()
        self._kept: dict[tuple[str, int], bytes | None] = {}
        self._rows: Iterator[tuple[int, bytes | None]] = iter(())
        self._next = "", 0

    def entries(self, shard: str) -> list[Entry]:
        """Without reading any image."""
        with _opened(self._root / shard) as file:
            _image_column(file.schema_arrow)
            sizes = (file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
            if max(sizes, default=0) > MAX_ROW_GROUP_BYTES:
                raise UserError(
                    f"has a row group of more than {MAX_ROW_GROUP_BYTES:,} bytes. Write it again "
                    "with a lower row_group_size."
                )
            typed = [tables.heading(name) for name in _class_names(file)]
            wanted = [*entries.LABELS, *typed], ["task"], ["split"], entries.GROUPS
            labels, tasks, splits, groups = (_column(file, headings) for headings in wanted)
            # The path's split stands in for a value such as `restval`.
            own = names.split_in(shard)
            sides = {
                s: names.split(s)[0] or own or entries.split_of(s, "has a row") for s in splits
            }
            if not any(labels) and (note := _unlabelled(file)) not in self._notes:
                self._notes.append(note)
        rows = enumerate(zip(labels, tasks, map(sides.__getitem__, splits), groups, strict=True))
        return [Entry(f"{shard}/{row}", *cells) for row, cells in rows]

    def unpack(self, path: str) -> bytes:
        shard, _, number = path.rpartition("/")
        with self._lock:
            if (key := (shard, int(number))) not in self._kept:
                if shard != self._next[0] or not 0 <= key[1] - self._next[1] <= _ROWS * _KEPT:
                    self._rows = self._from(*key)
                self._next = "", 0  # In case that it fails.
                for row, content in self._rows:
                    self._kept[shard, row] = content
                    if len(self._kept) > _ROWS * _KEPT:
                        del self._kept[next(iter(self._kept))]
                    if row == key[1]:
                        break
                self._next = shard, key[1] + 1
            if not (content := self._kept.get(key)):
                raise UserError(
                    f"{printable(self._root / path)} holds no image's bytes. "
                    "If the shard has only paths, give the images' folder."
                )
            return content

    def _from(self, shard: str, wanted: int) -> Iterator[tuple[int, bytes | None]]:
        """Each row, from the start of the row group that has `wanted`."""
        with _opened(self._root / shard) as file:
            row, column = 0, _image_column(file.schema_arrow)
            for group in range(file.num_row_groups):
                if (end := row + file.metadata.row_group(group).num_rows) > wanted:
                    for batch in file.iter_batches(_ROWS, [group], [column], use_threads=False):
                        for cell in batch[0].to_pylist():
                            yield row, cell["bytes"] if isinstance(cell, dict) else cell
                            row += 1
                row = end


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    """Within it, a `UserError` is the rest of a sentence that starts with the file's name."""
    name = printable(file)
    try:
        parquet = formats.extra("pyarrow.parquet", "Parquet", "parquet")
        with file.open("rb") as stream:
            yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    except UserError as error:
        raise UserError(f"{name} {error}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {name}: {first_line(error)} Copy it again.") from error


def _class_names(file: Any) -> dict[str, list[str]]:
    """For each column that is a `ClassLabel`."""
    about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    return {name: feature["names"] for name, feature in features.items() if "names" in feature}


def _column(file: Any, headings: Sequence[str]) -> list[str]:
    """The values of the first of these that it has, or empty ones."""
    plain = [f for f in file.schema_arrow if not (f.type.num_fields or _is_bytes(f.type))]
    columns = {tables.heading(field.name): field.name for field in plain}
    if not (name := next(filter(None, map(columns.get, headings)), None)):
        return [""] * file.metadata.num_rows
    classes = dict(enumerate(_class_names(file).get(name) or ()))
    values = file.read([name])[0].to_pylist()
    return ["" if v is None else entries.value_of(str(classes.get(v, v))) for v in values]


def _unlabelled(file: Any) -> str:
    return f"Shards with the columns {some(file.schema_arrow.names, 8)} give no single label."


def _is_bytes(kind: Any) -> bool:
    inner = {kind.field(i).name: kind.field(i).type for i in range(kind.num_fields)}
    return "binary" in str(inner.get("bytes", kind if not inner else ""))


def _image_column(schema: Any) -> str:
    found = [field.name for field in schema if _is_bytes(field.type)]
    if found := [name for name in found if not names.speaks_of_masks(name)]:
        return next(filter(names.holds_images, found), found[0])
    raise UserError(
        "has no column of encoded images. If it only lists them, save it as CSV, and move it away."
    )
