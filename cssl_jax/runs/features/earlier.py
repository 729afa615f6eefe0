"""A file of features that is carried, updated or added to. Its rows may be all that is left."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np

from cssl_jax.errors import UserError, number_of, printable, quoted
from cssl_jax.runs.directory import Run
from cssl_jax.runs.encoders import when
from cssl_jax.runs.features import files, makers
from cssl_jax.runs.features.embedding import Embedder
from cssl_jax.runs.features.files import FeatureFile
from cssl_jax.runs.features.journal import UNKNOWN, Journal


@dataclasses.dataclass(frozen=True)
class Carried:
    """A file's rows as `embedder` would give them."""

    file: FeatureFile
    maker: Embedder
    embedder: Embedder  # It has the file's range of pixels, if the run has none.
    carry: Callable[[np.ndarray], np.ndarray]

    @classmethod
    def of(cls, run: Run, file: FeatureFile, embedder: Embedder) -> Self:
        maker = makers.find(run, file)
        own, theirs = embedder.data.pixel_range, maker.data.pixel_range
        embedder = embedder.with_data(pixel_range=own or theirs)
        # Without a range, the file had no image that one would bear on.
        if carry := makers.carrier(maker.with_data(pixel_range=theirs or own), embedder):
            return cls(file, maker, embedder, carry)
        flags = f"--task={'start' if maker.task is None else maker.task}"
        if maker.model.has_adapters or embedder.model.has_adapters:
            flags += " and --adapters" if maker.model.has_adapters else " and without --adapters"
        raise UserError(
            f"{printable(file.path)} is from the encoder {when(maker.task)}, which differs from "
            "this one in more than its whitening map, so its features cannot be carried over.\n"
            f"`cssl-jax search {quoted(run.path)} {quoted(file.path)} IMAGES` still works, with "
            f"the old encoder, as does embed with {flags}, unless that task was rolled back. Or "
            "embed the images again."
        )

    def blocks(self) -> Iterable[np.ndarray]:
        return map(self.carry, self.file.blocks("features"))

    def copy_to(self, rows: Journal) -> np.ndarray:
        """Their places there."""
        sums = self.file.checksums()
        parts = np.split(sums, range(files.BLOCK, len(sums), files.BLOCK))
        return np.concatenate([rows.add(*pair) for pair in zip(parts, self.blocks(), strict=True)])


def changes(file: FeatureFile, names: Sequence[str], sums: np.ndarray, append: bool) -> list[str]:
    """What is to become of the file's rows. It refuses what looks like a loss by mistake."""
    given = dict(zip(names, sums.tolist(), strict=True))
    stored = dict(zip(file.names(), file.checksums().tolist(), strict=True))
    shared, contents = given.keys() & stored.keys(), {*given.values()} - {UNKNOWN}
    changed = sum(stored[name] not in (given[name], UNKNOWN) for name in shared)
    others = [stored[name] for name in stored.keys() - shared]
    moved = sum(each in contents for each in others)
    if not (append or shared or moved):
        raise UserError(
            f"{printable(file.path)} has none of these images, and --update would drop all its "
            "rows. To add to them, pass --append. To replace them, pass neither."
        )
    if append and changed == len(shared) > 1:
        raise UserError(
            f"{printable(file.path)} has other images under {changed:,} of these paths, whose rows "
            "would be lost. Move the new images to a folder of their own. If they are meant to "
            "replace those, pass --update with all the images."
        )
    notes = [f"The rows of {number_of(changed, 'changed file')} are replaced."] if changed else []
    if others:
        fate = "kept" if append else "dropped. --append would have kept them"
        notes.append(f"The rows of {number_of(len(others), 'other path')} are {fate}.")
    if append and moved:
        notes.append(f"Of those, {moved:,} are images that are now there under two paths.")
    return notes
