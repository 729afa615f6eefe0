"""`cssl-jax embed`."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from cssl_jax.cli.encoding import choose
from cssl_jax.cli.outputs import check_out
from cssl_jax.data.sources import loose_images
from cssl_jax.errors import UserError, number_of, printable, quoted
from cssl_jax.runs.directory import Run
from cssl_jax.runs.encoders import when
from cssl_jax.runs.features import files, journal, makers
from cssl_jax.runs.features.embedding import Embedder, Survey, read_ahead
from cssl_jax.runs.features.files import FeatureFile
from cssl_jax.system import paths


@dataclasses.dataclass(frozen=True)
class _Earlier:
    """A file of features, and the way from its rows to those that are wanted."""

    file: FeatureFile
    maker: Embedder
    carry: Callable[[np.ndarray], np.ndarray]

    def blocks(self) -> Iterable[np.ndarray]:
        return map(self.carry, self.file.blocks("features"))

    def names(self) -> list[str]:
        return [name for block in self.file.blocks("paths") for name in block.tolist()]

    def copy_to(self, rows: journal.Journal) -> tuple[list[str], np.ndarray, np.ndarray]:
        """Its paths, their checksums, and their places in the journal."""
        sums = self.file.checksums()
        parts = np.split(sums, range(files.BLOCK, len(sums), files.BLOCK))
        places = [rows.add(*pair) for pair in zip(parts, self.blocks(), strict=True)]
        return self.names(), sums, np.concatenate(places)


def embed(
    run: str,
    images: str,
    out: str,
    task: int | str | None,
    adapters: bool,
    update: bool = False,
    append: bool = False,
) -> str:
    """Writes the `features` and `paths` of the images to `out`, and returns what to tell."""
    stored, source, notes = choose(run, task), paths.locate(images), list[str]()
    is_features = source.suffix.lower() == ".npz" and not source.is_dir()
    if is_features and (update or append):
        raise UserError("--update and --append take images. To carry a file, leave them out.")
    listed = [] if is_features else loose_images.find(source, stored.run.plan.data, notes)
    embedder, target = Embedder.of(stored, adapters), check_out(out, ".npz")
    if is_features:
        count = _carry(*_earlier(stored.run, source, embedder), target, notes)
    else:
        earlier = None
        if (update or append) and target.exists():
            try:
                earlier, embedder = _earlier(stored.run, target, embedder)
            except UserError as error:
                if append:
                    raise
                notes.append(f"No row is reused. {str(error).splitlines()[0]}")
        count = _compute(embedder, listed, target, notes, earlier, update or append, append)
    if stored.has_adapters:
        words = "attached." if adapters else "not attached. To attach them, pass --adapters."
        notes.append(f"The task's adapters are {words}")
    shape = f"{count:,} × {embedder.model.feature_dim:,}"
    lines = [*notes, stored.about, f"Wrote features ({shape}) and paths to {target}"]
    return "\n".join(map(printable, lines))


def _earlier(run: Run, path: Path, embedder: Embedder) -> tuple[_Earlier, Embedder]:
    """The embedder takes the file's range of pixels, if it has none."""
    maker = makers.find(run, file := FeatureFile.open(path))
    embedder = embedder.with_data(pixel_range=embedder.data.pixel_range or maker.data.pixel_range)
    # Without a range, the file had no image that one would bear on.
    same = maker.with_data(pixel_range=maker.data.pixel_range or embedder.data.pixel_range)
    if carry := makers.carrier(same, embedder):
        return _Earlier(file, maker, carry), embedder
    flag = f"--task={'start' if maker.task is None else maker.task}"
    raise UserError(
        f"{printable(path)} is from the encoder {when(maker.task)}, which differs from this one in "
        "more than its whitening map, so its features cannot be carried over.\n"
        f"`cssl-jax search {quoted(run.path)} {quoted(path)} IMAGES` still works, with the old "
        f"encoder, as does embed with {flag} unless that task was rolled back. Or embed the images "
        "again."
    )


def _carry(earlier: _Earlier, embedder: Embedder, target: Path, notes: list[str]) -> int:
    _write(target, embedder, earlier.blocks(), earlier.names(), earlier.file.checksums())
    notes.append(f"The features are carried over from the encoder {when(earlier.maker.task)}.")
    return earlier.file.shape[0]


def _compute(
    embedder: Embedder,
    images: Sequence,
    target: Path,
    notes: list[str],
    earlier: _Earlier | None,
    resume: bool,
    append: bool,
) -> int:
    """Writes the file, and returns the number of its rows."""
    every, survey, workers = range(len(images)), Survey(images), embedder.data.workers
    batches = read_ahead(lambda i: journal.checksum(images[i]), every, workers, "Reading")
    sums = np.array([each for batch in batches for each in batch], np.uint64)
    if earlier and not append:
        _check_overlap(earlier, images, sums)
    with journal.Journal(target, embedder) as rows:
        if resume:
            rows.resume()
        old_names, old_sums, old_places = earlier.copy_to(rows) if earlier else ([], sums, sums)
        places = np.array([rows.places.get(each, -1) for each in sums.tolist()])
        missing = np.flatnonzero(places < 0).tolist()
        for kept, features, _ in embedder.batches(images, missing, survey):
            # Those that a range is still to be estimated from must be read again after a stop.
            known = np.where(np.isnan(survey.extents[kept, 0]), sums[kept], journal.UNKNOWN)
            places[kept] = rows.add(known, features)
        if again := embedder.with_range_of(survey, notes):
            return _compute(again, images, target, notes, earlier, resume, append)

        readable = survey.readable()
        names, places, sums = [str(images[i]) for i in readable], places[readable], sums[readable]
        now = {*names}
        others = [i for i, name in enumerate(old_names) if name not in now]
        if append and others:
            names = [old_names[i] for i in others] + names
            places, sums = np.r_[old_places[others], places], np.r_[old_sums[others], sums]
        _write(target, embedder, rows.blocks(places), names, sums)
        rows.discard()
    notes += survey.notes()
    if resume:
        computed = number_of(len(missing) - len(survey.faults), "row")
        notes.append(f"Computed {computed}, and reused {len(images) - len(missing):,}.")
    if others:
        fate = "kept" if append else "dropped. --append would have kept them"
        notes.append(f"The rows of {number_of(len(others), 'other path')} are {fate}.")
    return len(names)


def _check_overlap(earlier: _Earlier, images: Sequence, sums: np.ndarray) -> None:
    """Rows whose images are gone cannot be computed again."""
    same = np.isin(sums, earlier.file.checksums()) & (sums != journal.UNKNOWN)
    if same.any() or {*earlier.names()} & {*map(str, images)}:
        return
    raise UserError(
        f"{printable(earlier.file.path)} has none of these images, and --update would drop all its "
        "rows. To add to them, pass --append. To replace them, pass neither."
    )


def _write(
    target: Path, embedder: Embedder, rows: Iterable[np.ndarray], names: list[str], sums: np.ndarray
) -> None:
    record = embedder.as_stored() | {"adapters": embedder.model.has_adapters}
    files.write(target, record, rows, embedder.model.feature_dim, names, sums)
