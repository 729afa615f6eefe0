"""Which of a folder's images a table or a list means, and what their folders say of them."""

import collections
import posixpath
from collections.abc import Iterator

from cssl_jax.data.sources import folders, walking
from cssl_jax.data.sources.entries import Entry
from cssl_jax.data.sources.listing import composed
from cssl_jax.data.sources.naming import names
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import UserError, printable, some


class Finder:
    """`placed` has each image, with the label and the split of its folders. Either may be empty."""

    def __init__(self, top: Folder) -> None:
        self.placed = {entry.path: entry for entry in _placed(top, "", "")}
        self._whole, self._by_end = collections.defaultdict(list), collections.defaultdict(list)
        for path in self.placed:
            self._whole[parts := _parts(path)].append(path)
            for start in range(len(parts)):
                self._by_end[parts[start:]].append(path)

    def find(self, written: str, source: str, split: str) -> str | None:
        if len(found := self.candidates(written, source, split)) > 1:
            raise UserError(
                f"{printable(source)} names {printable(written)}, which could be any of "
                f"{some(found, 3)}. Write whole paths in it, or pass --config.data.layout=folders."
            )
        return found[0] if found else None

    def candidates(self, written: str, source: str, split: str) -> list[str]:
        """By its path or that path's end, with or without an extension, in the file `source`."""
        written = written.strip('"').replace("\\", "/").lstrip("/")
        parts, beside = _parts(written), _parts(posixpath.join(posixpath.dirname(source), written))
        # The last is for a path from another machine.
        longer = (self._whole.get(parts[start:]) for start in range(len(parts)))
        found = self._whole.get(beside) or self._by_end.get(parts) or next(filter(None, longer), [])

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


def _parts(path: str) -> tuple[str, ...]:
    """Without an image's extension, or the zeros that a spreadsheet drops from a number."""
    *above, name = composed(posixpath.normpath(path)).split("/")
    stem = name.rpartition(".")[0] if walking.is_image(name) else name
    return *above, (stem.lstrip("0") or "0") if stem.isdecimal() else stem


def _placed(folder: Folder, label: str, split: str) -> Iterator[Entry]:
    yield from (Entry(path, label, split=split) for path in folder.images())
    filled = folder.filled()
    of_split = names.splits([each.name for each in filled])
    if len(of_split) < len(filled) and (split or not folders.train_folder(folder, folder.settings)):
        # Among classes, `train` is one. So is `test`, within a split.
        of_split = {name: own for name, own in of_split.items() if own != "train" and not split}
    for each in filled:
        has_peers = len(filled) - len(of_split) > 1 or (split and not each.filled())
        is_class = has_peers and each.name not in of_split and not names.is_no_class(each.name)
        own = label or (composed(each.name) if is_class else "")
        yield from _placed(each, own, of_split.get(each.name, split))
