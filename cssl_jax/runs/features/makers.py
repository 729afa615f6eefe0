"""The encoder that made a file of features, and carrying its rows to another."""

import dataclasses
import logging
from collections.abc import Callable, Iterator

import jax
import numpy as np

from cssl_jax.errors import UserError, printable
from cssl_jax.models import WHITENING, Model
from cssl_jax.runs.directory import Run
from cssl_jax.runs.features.embedding import Embedder, Survey
from cssl_jax.runs.features.files import FeatureFile
from cssl_jax.system import formats

log = logging.getLogger(__name__)

_TRIED = 8  # Images, to test a file that has no fingerprint.


def find(run: Run, file: FeatureFile) -> Embedder:
    """It reads images as it did for the file."""
    candidates = (e for e in _candidates(run, file) if (e.model.feature_dim,) == file.shape[1:])
    if fingerprint := file.record.get("fingerprint"):
        found = next((each for each in candidates if each.fingerprint == fingerprint), None)
    else:
        found = next(filter(None, (_tested(each, file) for each in candidates)), None)
    if not found and not fingerprint:
        raise UserError(
            f"{printable(file.path)} has no fingerprint, and no encoder of {printable(run.path)} "
            "gives its first images their stored rows. It was not made by this run, or those "
            "images have changed.\nGive the run that made it, or embed the images again."
        )
    if not found:
        raise UserError(
            f"{printable(file.path)} was not made by any encoder that {printable(run.path)} has, "
            "so its features cannot be compared with this run's.\nGive the run that made it, "
            f"restore what was deleted from {formats.ENCODERS}/ or {formats.SET_ASIDE}/, or embed "
            "the images again."
        )
    return found


def range_note(run: Run, embedder: Embedder) -> list[str]:
    """If it has a file's range of pixels, which was estimated from that file's images alone."""
    if (ends := embedder.data.pixel_range) == run.plan.data.pixel_range or not ends:
        return []
    return [
        f"As for the stored images, in those of more than 8 bits {ends[0]:g} is black and "
        f"{ends[1]:g} white. Values beyond are cut off, unless you embed all of them anew."
    ]


def carrier(old: Embedder, new: Embedder) -> Callable[[np.ndarray], np.ndarray] | None:
    """From the features of `old` to those of `new`, if only their whitening maps differ.

    With features = x · kernel + bias for each, new = (old - bias) kernel⁻¹ kernel' + bias'.
    """
    if old.fingerprint == new.fingerprint:
        return lambda rows: rows
    below = [jax.tree.leaves(_below_map(each.model)) for each in (old, new)]
    if old.data != new.data or len(below[0]) != len(below[1]):
        return None
    if not all(map(np.array_equal, *below)):
        return None
    (kernel, bias), (new_kernel, new_bias) = _map(old.model), _map(new.model)
    both = np.linalg.solve(kernel, new_kernel)
    return lambda rows: ((rows - bias) @ both + new_bias).astype(np.float32)


def _candidates(run: Run, file: FeatureFile) -> Iterator[Embedder]:
    """All that were ever stored under the file's task, the oldest first, and the current one."""
    task, rollbacks = file.record.get("task"), range(1, len(run.history.rollbacks) + 1)
    reading = {key: tuple(file.record.get(key, ())) for key in formats.READING_KEYS}
    places = [
        (within, folder, task)
        for within in [*(f"{formats.SET_ASIDE}/rollback-{n}/" for n in rollbacks), ""]
        for folder in (formats.ENCODERS, formats.TURNED_DOWN)
    ]
    for within, folder, own in dict.fromkeys([*places, ("", formats.ENCODERS, run.current_copy())]):
        name = formats.weights_name(own)
        if run.files.has(f"{within}{folder}/{name}"):
            model = run.encoder(own, folder=within + folder)
            is_adapted = file.record.get("adapters") and folder == formats.ENCODERS
            if is_adapted and own is not None and run.files.has(f"{within}{formats.HEADS}/{name}"):
                model = run.attach(model, own, within + formats.HEADS)[0]
            yield Embedder(model, run.plan.data, own).with_data(**reading)


def _tested(embedder: Embedder, file: FeatureFile) -> Embedder | None:
    """For a file of the first release: if any of its first images still gets its row."""
    own, theirs = embedder.as_stored()["preprocessing"], file.record.get("preprocessing", {})
    if not all(np.array_equal(own[key], theirs.get(key)) for key in own):
        return None
    names, stored = (next(file.blocks(name))[:_TRIED] for name in ("paths", "features"))
    survey = Survey(images := names.tolist())
    for places, rows, _ in embedder.batches(images, range(len(images)), survey):
        errors = abs(rows - stored[places]).max(axis=1)
        return embedder if errors.min() < 1e-3 * abs(stored).max() else None
    if embedder.task != file.record.get("task"):
        return None
    log.warning(
        "%s has no fingerprint, and its first images are not found from this directory, so it is "
        "taken on trust that this run made it.",
        file.path,
    )
    return dataclasses.replace(embedder, is_presumed=True)


def _below_map(model: Model) -> Model:
    return model.only(*model.params.keys() - {WHITENING, "head"})


def _map(model: Model) -> tuple[np.ndarray, np.ndarray]:
    if not model.is_whitened:
        return np.eye(model.feature_dim), np.zeros(model.feature_dim)
    layer = model.params[WHITENING]
    return np.asarray(layer["kernel"], float), np.asarray(layer["bias"], float)
