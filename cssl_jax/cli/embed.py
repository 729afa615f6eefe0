"""`cssl-jax embed`."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from cssl_jax.cli.encoding import choose
from cssl_jax.cli.outputs import check_out
from cssl_jax.data.sources import loose_images
from cssl_jax.errors import UserError, number_of, printable
from cssl_jax.runs.encoders import when
from cssl_jax.runs.features import earlier, files, journal, makers
from cssl_jax.runs.features.earlier import Carried
from cssl_jax.runs.features.embedding import Embedder, Survey, read_ahead
from cssl_jax.runs.features.files import FeatureFile
from cssl_jax.system import paths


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
    is_features, reuse = source.suffix.lower() == ".npz" and not source.is_dir(), update or append
    if is_features and reuse:
        raise UserError("--update and --append take images. To carry a file, leave them out.")
    listed = [] if is_features else loose_images.find(source, stored.run.plan.data, notes)
    embedder, target = Embedder.of(stored, adapters), check_out(out, ".npz")
    if is_features:
        count = _carry(Carried.of(stored.run, FeatureFile.open(source), embedder), target, notes)
    else:
        old, carried = FeatureFile.open(target) if reuse and target.exists() else None, None
        try:
            carried = Carried.of(stored.run, old, embedder) if old else None
        except UserError as error:
            if append:
                raise
            notes.append(f"No row is reused. {str(error).splitlines()[0]}")
        sums = _checksums(listed, embedder.data.workers)
        notes += earlier.changes(old, [*map(str, listed)], sums, append) if old else []
        if carried:
            notes += makers.range_note(stored.run, embedder := carried.embedder)
        count = _Job(listed, sums, target, carried, reuse, append).write(embedder, notes)
    if stored.has_adapters:
        words = "attached." if adapters else "not attached. To attach them, pass --adapters."
        notes.append(f"The task's adapters are {words}")
    shape = f"{count:,} × {embedder.model.feature_dim:,}"
    lines = [*notes, stored.about, f"Wrote features ({shape}) and paths to {target}"]
    return "\n".join(map(printable, lines))


def _carry(old: Carried, target: Path, notes: list[str]) -> int:
    _write(target, old.embedder, old.blocks(), old.file.names(), old.file.checksums(), old)
    notes.append(f"The features are carried over from the encoder {when(old.maker.task)}.")
    return old.file.shape[0]


def _checksums(images: Sequence, workers: int) -> np.ndarray:
    every = range(len(images))
    batches = read_ahead(lambda i: journal.checksum(images[i]), every, workers, "Reading")
    return np.array([each for batch in batches for each in batch], np.uint64)


@dataclasses.dataclass(frozen=True)
class _Job:
    images: Sequence
    checksums: np.ndarray
    target: Path
    old: Carried | None
    resumes: bool
    appends: bool

    def write(self, embedder: Embedder, notes: list[str]) -> int:
        """Returns the number of the file's rows."""
        images, sums, old, survey = self.images, self.checksums, self.old, Survey(self.images)
        with journal.Journal(self.target, embedder) as rows:
            if self.resumes:
                rows.resume()
            old_places = old.copy_to(rows) if old else np.zeros(0, int)
            places = np.array([rows.places.get(each, -1) for each in sums.tolist()])
            missing = np.flatnonzero(places < 0).tolist()
            for kept, features, _ in embedder.batches(images, missing, survey):
                # Those that a range is still to be estimated from must be read again after a stop.
                known = np.where(np.isnan(survey.extents[kept, 0]), sums[kept], journal.UNKNOWN)
                places[kept] = rows.add(known, features)
            if again := embedder.with_range_of(survey, notes):
                return self.write(again, notes)

            good = survey.readable()
            names, places, sums = [str(images[i]) for i in good], places[good], sums[good]
            if old := old if self.appends else None:
                new, old_names = {*names}, old.file.names()
                others = [i for i, name in enumerate(old_names) if name not in new]
                names = [old_names[i] for i in others] + names
                places = np.r_[old_places[others], places]
                sums = np.r_[old.file.checksums()[others], sums]
            _write(self.target, embedder, rows.blocks(places), names, sums, old)
            rows.discard()
        notes += survey.notes()
        if self.resumes:
            computed = number_of(len(missing) - len(survey.faults), "row")
            notes.append(f"Computed {computed}, and reused {len(images) - len(missing):,}.")
        return len(names)


def _write(
    target: Path,
    embedder: Embedder,
    rows: Iterable[np.ndarray],
    names: list[str],
    checksums: np.ndarray,
    old: Carried | None,
) -> None:
    record = embedder.as_stored() | {"adapters": embedder.model.has_adapters}
    if old and old.maker.is_presumed:  # So that every later use warns too.
        del record["fingerprint"]
    files.write(target, record, rows, embedder.model.feature_dim, names, checksums)
