"""The layout `webdataset`: tar shards, in which the files of a sample share the start of a name."""

import itertools
import json
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from cssl_jax.data.images.pixels import MAX_BYTES
from cssl_jax.data.sources import entries, names, tables, walking
from cssl_jax.data.sources.entries import Entry
from cssl_jax.data.sources.listing import composed
from cssl_jax.errors import UserError, first_line, printable

_MAX_LABEL_BYTES = 1_000_000


def is_shard(name: str) -> bool:
    return walking.suffix(name) == "tar"


def is_numbered(name: str) -> bool:
    """Beside images, another tar is the archive that they came from."""
    return bool(re.search(r"(^|[/_.-])(?!(19|20)\d\d\.)\d+(-of-\d+)?\.tar$", name, re.IGNORECASE))


class Shards:
    """An image's path is `SHARD/MEMBER`."""

    def __init__(self, root: Path) -> None:
        self._root, self._spans = root, dict[str, tuple[str, int, int]]()

    def entries(self, shard: str) -> list[Entry]:
        """From the headers and the labels, without reading any image."""
        try:
            with (self._root / shard).open("rb") as stream, tarfile.TarFile(fileobj=stream) as tar:
                return [*self._samples(shard, tar)]
        except (tarfile.TarError, OSError, ValueError) as error:
            raise UserError(
                f"Cannot read {printable(self._root / shard)}: {printable(first_line(error))}. "
                "If it is compressed, decompress it. Otherwise copy it again."
            ) from error

    def unpack(self, path: str) -> bytes:
        shard, start, size = self._spans[path]
        if size > MAX_BYTES:
            name = printable(self._root / path)
            raise UserError(f"{name} has more than {MAX_BYTES:,} bytes. Cut it into tiles.")
        with (self._root / shard).open("rb") as stream:
            stream.seek(start)
            return stream.read(size)

    def _samples(self, shard: str, tar: tarfile.TarFile) -> Iterator[Entry]:
        members = [m for m in tar if m.isfile() and not walking.is_clutter(m.name)]
        for key, own in itertools.groupby(sorted(members, key=_key), _key):
            parts = {member.name[len(key) + 1 :].lower(): member for member in own}
            images = [m for ending, m in parts.items() if _is_image(ending)]
            if not images:
                continue
            said = {"cls": _text(tar, parts.get("cls") or parts.get("cls.txt"))}
            if isinstance(about := json.loads(_text(tar, parts.get("json")) or "{}"), dict):
                plain = {k: v for k, v in about.items() if isinstance(v, str | int | float)}
                said = {tables.heading(k): str(v) for k, v in plain.items()} | {
                    k: v for k, v in said.items() if v
                }
            label, group = (
                composed(next((said[h] for h in headings if said.get(h)), ""))
                for headings in (("cls", *entries.LABELS), entries.GROUPS)
            )
            path = f"{shard}/{images[0].name.lstrip('/')}"
            self._spans[path] = shard, images[0].offset_data, images[0].size
            split = names.split_in(f"{shard}/{key.rpartition('/')[0]}")
            yield Entry(path, label, split=split, group=group)


def _key(member: tarfile.TarInfo) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _is_image(ending: str) -> bool:
    """`jpg` and `input.png`, but not `mask.png`."""
    return walking.is_image(f".{ending}") and not names.speaks_of_masks(ending.rpartition(".")[0])


def _text(tar: tarfile.TarFile, member: tarfile.TarInfo | None) -> str:
    stream = member and member.size <= _MAX_LABEL_BYTES and tar.extractfile(member)
    return stream.read().decode("utf-8-sig").strip() if stream else ""
