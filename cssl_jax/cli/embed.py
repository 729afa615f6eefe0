"""`cssl-jax embed`."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from cssl_jax.cli.inputs import Listing, is_stored, open_run, range_note
from cssl_jax.cli.outputs import Output, has_content, open_out
from cssl_jax.data import inspection, readers
from cssl_jax.data.dataset import Dataset
from cssl_jax.errors import UserError, number_of, printable
from cssl_jax.features import index
from cssl_jax.features.encoder import Encoder, batch_size
from cssl_jax.features.index import FeatureFile
from cssl_jax.features.store import FeatureStore
from cssl_jax.runs.run import Run, when
from cssl_jax.system import hosts, paths


def embed(
    run: str,
    images: str | Path | Sequence[str],
    out: str,
    task: int | str | None,
    adapters: bool,
    update: bool = False,
    append: bool = False,
    overwrite: bool = False,
    skip_unreadable: bool = False,
) -> str:
    """Writes the `features` and `paths` of the images to `out`, and returns what to tell."""
    opened = open_run(run)
    given = [*map(paths.locate, [images] if isinstance(images, str | Path) else images)]
    hosts.require_same((paths.locate(out).name, task, adapters), "flags")
    chosen = opened.select(task, adapters)
    with contextlib.ExitStack() as held:

        @functools.cache  # Only the first host calls it.
        def target() -> Output:
            own = open_out(out, "embed", overwrite, ".npz")
            held.enter_context(own.lock())
            return own

        if not any(map(is_stored, given)):
            how = update or append, append, skip_unreadable
            count, notes = _embed(opened, chosen.encoder, given, target, *how)
        elif update or append:
            raise UserError("--update and --append take images. To convert a file, leave them out.")
        elif hosts.are_several() and not all(map(is_stored, given)):
            raise UserError("Several hosts take either images or files of features. Give one kind.")
        else:
            count, notes = hosts.from_first(
                lambda: _convert(opened, chosen.encoder, given, target(), skip_unreadable)
            )
    if chosen.can_attach:
        words = "attached." if adapters else "not attached. To attach them, pass --adapters."
        notes.append(f"The task's adapters are {words}")
    shape = f"{count:,} × {chosen.encoder.feature_dim:,}"
    lines = [*notes, chosen.about, f"Wrote features ({shape}) and paths to {paths.locate(out)}"]
    return "\n".join(map(printable, lines))


def _convert(
    run: Run, encoder: Encoder, given: list[Path], target: Output, skip_unreadable: bool
) -> tuple[int, list[str]]:
    """Joins the rows of stored files, and those of any images among them."""
    listed = Listing.of(run, encoder, given)
    found = listed.read(listed.encoder, skip_unreadable)
    files = [part.file for part in found.parts if isinstance(part, index.Converted)]
    _check_rows(target, _earlier(target), found.encoder, found.names, found.digests)
    index.write(target.path, found.encoder, found.blocks(), found.names, found.digests, files)
    made = " and ".join(dict.fromkeys(when(file.record.get("task")) for file in files))
    note = f"The features are converted from those of the encoder {made}."
    return len(found.names), [*found.notes, note]


def _embed(
    run: Run,
    encoder: Encoder,
    given: list[Path],
    target: Callable[[], Output],
    reuse: bool,
    append: bool,
    skip_unreadable: bool,
) -> tuple[int, list[str]]:
    """The first host decides and writes. The others compute their share of each batch."""
    read = functools.cache(
        lambda: _read(run, encoder, given, target(), reuse, append, skip_unreadable)
    )
    ends, missing = hosts.from_first(
        lambda: (read()[0].pixel_range, index.missing(*read()[:2]).tolist())
    )
    own = encoder.with_data(pixel_range=tuple(ends))
    if hosts.is_first():
        dataset = read()[0]
    else:
        dataset = readers.images(readers.find_all(given, own.data), own.data, skip_unreadable)
    hosts.require_same(dataset.digests.tolist(), "images")
    count, written, notes = len(dataset.labels), 0, list[str]()
    with FeatureStore(dataset, own.data, batch_size(count) * jax.process_count()) as store:
        new = store.blocks(own, np.array(missing, int))
        if hosts.is_first():
            _, old, notes = read()
            written = index.embed(target().path, own, dataset, new, old, append)
        else:
            collections.deque(new, maxlen=0)
    if reuse:
        computed = number_of(store.computed, "row")
        notes.append(f"Computed {computed}, and reused {count - store.computed:,}.")
    return hosts.from_first(lambda: (written, notes))


def _read(
    run: Run,
    encoder: Encoder,
    given: list[Path],
    target: Output,
    reuse: bool,
    append: bool,
    skip_unreadable: bool,
) -> tuple[Dataset, index.Converted | None, list[str]]:
    """The images, the rows to reuse, and notes. It refuses what would lose a row."""
    listed, notes, old = readers.find_all(given, encoder.data), list[str](), None
    if append and has_content(target.path):  # Its rows are wanted, so nothing may overwrite it.
        FeatureFile.open(target.path)
    earlier = _earlier(target)
    file = earlier if reuse else None
    if file:
        try:
            old, encoder = run.converted(file, encoder)
            notes += range_note(run, encoder)
            if old.file.record["fingerprint"] != encoder.fingerprint:
                notes.append("The file's stored rows are converted to this encoder, and so change.")
        except UserError as error:
            if append:
                raise
            notes.append(f"No row is reused. {str(error).splitlines()[0]}")
    dataset = readers.images(listed, encoder.data, skip_unreadable)
    notes += dataset.notes
    if file:
        notes += index.changes(file, dataset, append)
    else:
        _check_rows(target, earlier, encoder, [*map(str, dataset.images)], dataset.digests)
    return dataset, old, notes


def _earlier(target: Output) -> FeatureFile | None:
    """The file that is there. It says itself whether `embed` wrote it."""
    if not has_content(target.path):
        return None
    reason = f"{printable(target.path)} has been edited, so it is not replaced."
    try:
        if (file := FeatureFile.open(target.path)).is_as_written() or target.overwrite:
            return file
    except UserError as error:
        reason = str(error)
    target.refuse(reason)
    return None


def _check_rows(
    target: Output, file: FeatureFile | None, encoder: Encoder, names: list[str], kept: np.ndarray
) -> None:
    """Each of the file's images must be among those `kept`, or still be where it was."""
    if not file or target.overwrite:
        return
    digests, old = file.digests(), file.names()
    is_unknown = digests == index.UNKNOWN
    is_kept = np.where(is_unknown, np.isin(old, names), np.isin(digests, kept))
    dropped = np.flatnonzero(~is_kept).tolist()
    lost = {i: old[i] for i in dropped}
    for i, image in zip(dropped, readers.by_name(lost.values(), encoder.data).images, strict=True):
        with contextlib.suppress(UserError, OSError):
            if digests[i] in (inspection.sha256(image), index.UNKNOWN):
                del lost[i]
    remedy = "--append keeps the rows of other paths, and --update replaces those of changed files"
    target.check_rows([*lost.values()], f"{remedy}.\nOtherwise choose another --out")
