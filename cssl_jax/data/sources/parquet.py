"""The layout `parquet`: shards with a column of encoded images, as on Hugging Face."""

import contextlib
import json
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cssl_jax.data.images import formats
from cssl_jax.data.sources import entries, names, tables, walking
from cssl_jax.data.sources.entries import Entry
from cssl_jax.data.sources.listing import composed
from cssl_jax.errors import UserError, first_line, printable

MAX_ROW_GROUP_BYTES = 2_000_000_000
_ROWS = 32  # Read at a time.
_KEPT = 8  # Such batches, since threads ask slightly out of order.


def is_shard(name: str) -> bool:
    return walking.suffix(name) == "parquet" and not name.endswith("metadata.parquet")


class Shards:
    """An image's path is `SHARD/ROW`. Reading in order goes on from where it last stopped."""

    def __init__(self, root: Path) -> None:
        self._root, self._lock = root, threading.Lock()
        self._kept: dict[tuple[str, int], bytes | None] = {}
        self._rows: Iterator[tuple[int, bytes | None]] = iter(())
        self._next = "", 0

    def entries(self, shard: str) -> list[Entry]:
        """Without reading any image."""
        with self._opened(shard) as file:
            schema, count = file.schema_arrow, file.metadata.num_rows
            _image_column(schema)
            sizes = (file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
            if max(sizes, default=0) > MAX_ROW_GROUP_BYTES:
                raise UserError(
                    f"has a row group of more than {MAX_ROW_GROUP_BYTES:,} bytes. Write it again "
                    "with a lower row_group_size."
                )
            columns = {tables.heading(f.name): f.name for f in schema if not f.type.num_fields}
            about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            features = about.get("info", {}).get("features", {})

            def column(headings: Sequence[str]) -> list[str]:
                name = next((columns[each] for each in headings if each in columns), None)
                values = file.read([name])[0].to_pylist() if name else [None] * count
                classes = dict(enumerate(features.get(name, {}).get("names") or ()))
                return ["" if v is None else composed(str(classes.get(v, v))) for v in values]

            typed = [tables.heading(n) for n, f in features.items() if "names" in f]
            cells = map(column, [[*entries.LABELS, *typed], ["task"], ["split"], entries.GROUPS])
            own = names.split_in(shard)
            return [
                Entry(
                    f"{shard}/{row}",
                    label,
                    task,
                    entries.split_of(split, "has a row") or own,
                    group,
                )
                for row, (label, task, split, group) in enumerate(zip(*cells, strict=True))
            ]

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
                raise UserError(f"{printable(self._root / path)} holds no image's bytes.")
            return content

    def _from(self, shard: str, wanted: int) -> Iterator[tuple[int, bytes | None]]:
        """Each row, from the start of the row group that has `wanted`."""
        with self._opened(shard) as file:
            row, column = 0, _image_column(file.schema_arrow)
            for group in range(file.num_row_groups):
                if (end := row + file.metadata.row_group(group).num_rows) > wanted:
                    for batch in file.iter_batches(_ROWS, [group], [column], use_threads=False):
                        for cell in batch[0].to_pylist():
                            yield row, cell["bytes"] if isinstance(cell, dict) else cell
                            row += 1
                row = end

    @contextlib.contextmanager
    def _opened(self, shard: str) -> Iterator[Any]:
        name = printable(self._root / shard)
        try:
            parquet = formats.extra("pyarrow.parquet", "Parquet", "parquet")
            with (self._root / shard).open("rb") as stream:
                yield parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        except UserError as error:
            raise UserError(f"{name} {error}") from None
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {name}: {first_line(error)} Copy it again.") from error


def _image_column(schema: Any) -> str:
    def is_bytes(kind: Any) -> bool:
        inner = {kind.field(i).name: kind.field(i).type for i in range(kind.num_fields)}
        return "binary" in str(inner.get("bytes", kind if not inner else ""))

    found = [field.name for field in schema if is_bytes(field.type)]
    if found := [name for name in found if not names.speaks_of_masks(name)]:
        return next(filter(names.holds_images, found), found[0])
    raise UserError(
        "has no column of encoded images. If it only lists them, save it as CSV, and move it away."
    )
