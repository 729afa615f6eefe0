"""`cssl-jax embed`, and the steps that `search` and `classify` share with it."""

import collections
import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from cssl_jax.cli.outputs import Output, has_content, open_out
from cssl_jax.data import cache, inspection, readers
from cssl_jax.data.dataset import Dataset
from cssl_jax.errors import UserError, number_of, printable
from cssl_jax.features import index
from cssl_jax.features.encoder import Encoder, batch_size
from cssl_jax.features.index import FeatureFile
from cssl_jax.features.store import FeatureStore
from cssl_jax.runs.run import Run, when
from cssl_jax.system import hosts, paths, process


def embed(
    run: str,
    images: str,
    out: str,
    task: int | str | None,
    adapters: bool,
    update: bool = False,
    append: bool = False,
    overwrite: bool = False,
    skip_unreadable: bool = False,
) -> str:
    """Writes the `features` and `paths` of the images to `out`, and returns what to tell."""
    opened, source = open_run(run), paths.locate(images)
    hosts.require_same((paths.locate(out).name, task, adapters), "flags")
    chosen = opened.select(task, adapters)
    with contextlib.ExitStack() as held:

        @functools.cache  # Only the first host calls it.
        def target() -> Output:
            own = open_out(out, "embed", overwrite, ".npz")
            held.enter_context(own.lock())
            return own

        if source.suffix.lower() != ".npz" or source.is_dir():
            how = update or append, append, skip_unreadable
            count, notes = _embed(opened, chosen.encoder, source, target, *how)
        elif update or append:
            raise UserError("--update and --append take images. To convert a file, leave them out.")
        else:
            count, notes = hosts.from_first(
                lambda: _convert(opened, chosen.encoder, source, target())
            )
    if chosen.can_attach:
        words = "attached." if adapters else "not attached. To attach them, pass --adapters."
        notes.append(f"The task's adapters are {words}")
    shape = f"{count:,} × {chosen.encoder.feature_dim:,}"
    lines = [*notes, chosen.about, f"Wrote features ({shape}) and paths to {paths.locate(out)}"]
    return "\n".join(map(printable, lines))


def _convert(run: Run, encoder: Encoder, source: Path, target: Output) -> tuple[int, list[str]]:
    old, encoder = run.converted(FeatureFile.open(source), encoder)
    names, digests = old.file.names(), old.file.digests()
    _check_rows(target, _earlier(target), encoder, names, digests)
    index.write(target.path, encoder, old.blocks(), names, digests, old.file)
    made = when(old.file.record.get("task"))
    return old.file.shape[0], [f"The features are converted from those of the encoder {made}."]


def _embed(
    run: Run,
    encoder: Encoder,
    source: Path,
    target: Callable[[], Output],
    reuse: bool,
    append: bool,
    skip_unreadable: bool,
) -> tuple[int, list[str]]:
    """The first host decides and writes. The others compute their share of each batch."""
    read = functools.cache(
        lambda: _read(run, encoder, source, target(), reuse, append, skip_unreadable)
    )
    ends, missing = hosts.from_first(
        lambda: (read()[0].pixel_range, index.missing(*read()[:2]).tolist())
    )
    own = encoder.with_data(pixel_range=tuple(ends))
    dataset = read()[0] if hosts.is_first() else readers.images(source, own.data, skip_unreadable)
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
    source: Path,
    target: Output,
    reuse: bool,
    append: bool,
    skip_unreadable: bool,
) -> tuple[Dataset, index.Converted | None, list[str]]:
    """The images, the rows to reuse, and notes. It refuses what would lose a row."""
    listed, notes, old = readers.find(source, encoder.data), list[str](), None
    if append and has_content(target.path):  # Its rows are wanted, so nothing may overwrite it.
        FeatureFile.open(target.path)
    earlier = _earlier(target)
    file = earlier if reuse else None
    if file:
        try:
            old, encoder = run.converted(file, encoder)
            notes += range_note(run, encoder)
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


def open_run(path: str) -> Run:
    """Also sets the process up to work beside the run's training, and to compile only once."""
    process.share_accelerator()
    run = Run.open(paths.locate(path))
    if run.plan.data.cache_gb:
        process.keep_compiled_code(cache.directory(run.plan.data))
    return run


def range_note(run: Run, encoder: Encoder) -> list[str]:
    """If the encoder has a file's range of pixels, which was estimated from its images alone."""
    if encoder.data.pixel_range in ((), run.plan.data.pixel_range):
        return []
    black, white = encoder.data.pixel_range
    return [
        f"As for the stored images, in those of more than 8 bits {black:g} is black and "
        f"{white:g} white. Values beyond are cut off, unless you embed all of them anew."
    ]


def features_of(dataset: Dataset, encoder: Encoder) -> np.ndarray:
    with FeatureStore(dataset, encoder.data, batch_size(len(dataset.labels))) as store:
        return store.features(encoder, np.arange(len(dataset.labels)))
