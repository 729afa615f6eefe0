"""Test folders that lie below the classes, as in `cat/test/`. They are never trained on."""

from collections.abc import Iterator, Sequence

from cssl_jax.data.dataset import UNLABELLED, DataSettings
from cssl_jax.data.sources import splits
from cssl_jax.data.sources.listing import Listing
from cssl_jax.data.sources.naming import names
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import some


def applied(listing: Listing, folders: Sequence[Folder], settings: DataSettings) -> Listing:
    """With the images of the test folders below `folders` scored on, or else left out."""
    inner = dict(pair for folder in folders for pair in _test_images(folder))
    if not inner:
        return listing
    rows = [*zip(listing.paths, listing.labels, listing.is_test, strict=True)]
    present = {inner.get(path) for path, label, _ in rows if label != UNLABELLED}
    offered = [] if any(listing.is_test) else [n for n in names.TEST_NAMES if n in present]
    chosen = splits.choose_test(offered, settings, listing.notes)
    found, scored, unused = Listing(listing.root, notes=listing.notes), [], []
    for path, label, is_test in rows:
        if path not in inner:
            found.add([path], label, is_test)
        elif inner[path] == chosen and label != UNLABELLED:
            found.add([path], label, True)
            scored.append(path)
        else:
            unused.append(path)
    for words, paths in ("Scored on", scored), ("Not used", unused):
        if paths:
            found.notes.append(
                f"{words}, as they are for testing ({len(paths):,}): {some(paths, 3)}."
            )
    return found


def _test_images(parent: Folder) -> Iterator[tuple[str, str]]:
    """Each with its split. A name such as `dev` or `Test Set` is one only beside a train folder."""
    of_split = names.splits([folder.name for folder in parent.filled()])
    has_train = "train" in of_split.values()
    for folder in parent.filled():
        split = of_split.get(folder.name, "train")
        if split != "train" and (has_train or folder.name.lower() in names.TEST_NAMES):
            yield from ((path, split) for path in folder.images(deep=True))
        else:
            yield from _test_images(folder)
