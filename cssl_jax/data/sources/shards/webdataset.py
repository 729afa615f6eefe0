"""The layout `webdataset`: tar shards, in which the files of a sample share the start of a name."""

import itertools
import json
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from cssl_jax.data.images.pixels import MAX_BYTES
from cssl_jax.data.sources import entries, walking
from cssl_jax.data.sources.entries import Entry
from cssl_jax.data.sources.naming import names
from cssl_jax.data.sources.text import tables
from cssl_jax.errors import UserError, first_line, printable

_MAX_LABEL_BYTES = 1_000_000
_SEVERAL = (
    "Files whose names agree up to the first dot are one sample, and only one image of each is "
    "read. To read all, unpack the shards."
)


def is_shard(name: str) -> bool:
    return walking.suffix(name) == "tar"


def is_numbered(name: str) -> bool:
    """Beside images, another tar is the archive that they came from."""
    return bool(re.search(r"(^|[/_.-])(?!(19|20)\d\d\.)\d+(-of-\d+)?\.tar$", name, re.IGNORECASE))


class Shards:
    """An image's path is `SHARD/MEMBER`."""

    def __init__(self, root: Path, notes: list[str]) -> None:
        self._root, self._notes = root, notes
        self._spans: dict[str, tuple[str, int, int]] = {}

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
            images = sorted(filter(_is_image, parts), key=_is_another_view)
            if not images:
                continue
            if images[1:] and _SEVERAL not in self._notes:
                self._notes.append(_SEVERAL)
            image, said = parts[images[0]], _said(tar, parts)
            label, group = (
                entries.value_of(next(filter(None, map(said.get, headings)), ""))
                for headings in (("cls", *entries.LABELS), entries.GROUPS)
            )
            path = f"{shard}/{image.name.lstrip('/')}"
            self._spans[path] = shard, image.offset_data, image.size
            # A sample's folder may be its class, so the shard's name comes first.
            above = (part for part in key.split("/")[:-1] if not names.split(part)[1])
            split = names.split_in(shard) or names.split_in("/".join(above))
            yield Entry(path, label, split=split, group=group)


def _said(tar: tarfile.TarFile, parts: dict[str, tarfile.TarInfo]) -> dict[str, str]:
    """A sample's fields by their plain headings: from its JSON, its `.cls` or its `.label.txt`."""
    about = json.loads(_text(tar, parts.get("json")) or "{}")
    fields = about.items() if isinstance(about, dict) else ()
    said = {tables.heading(k): str(v) for k, v in fields if isinstance(v, str | int | float)}
    for ending, member in parts.items():
        heading = ending.removesuffix(".txt").rpartition(".")[2]
        if heading in entries.LABELS:
            said[heading] = _text(tar, member)
    return said


def _is_another_view(ending: str) -> bool:
    """`depth.png`, and not `jpg` or `rgb.png`."""
    return not names.holds_images(ending) and "." in ending


def _key(member: tarfile.TarInfo) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _is_image(ending: str) -> bool:
    """`jpg` and `input.png`, but not `mask.png`."""
    return walking.is_image(f".{ending}") and not names.speaks_of_masks(ending.rpartition(".")[0])


def _text(tar: tarfile.TarFile, member: tarfile.TarInfo | None) -> str:
    stream = member and member.size <= _MAX_LABEL_BYTES and tar.extractfile(member)
    return stream.read().decode("utf-8-sig").strip() if stream else ""
