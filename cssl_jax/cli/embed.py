"""`cssl-jax embed`."""

import dataclasses
import io
import json
import zipfile

import jax
import numpy as np

from cssl_jax.cli.outputs import check_out
from cssl_jax.data.images import pixels
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.data.sources import loose_images
from cssl_jax.errors import UserError, printable
from cssl_jax.runs.encoders import StoredEncoder, encode
from cssl_jax.system import formats, paths, storage


def embed(run: str, images: str, out: str, task: int | str | None, adapters: bool) -> str:
    """Writes the `features` and `paths` of the images to `out`, and returns what to tell."""
    stored, notes, faults = StoredEncoder.choose(run, task), list[str](), dict[int, str]()
    files = loose_images.find(paths.locate(images), data := stored.run.plan.data, notes)
    model = jax.device_put(stored.model(adapters))
    target = check_out(out, ".npz")
    features, found = encode(model, data, files, faults)
    if ends := pixels.estimate(np.array([each.extent for each in found]), whole_bits=True):
        features, found = encode(
            model, data := dataclasses.replace(data, pixel_range=ends), files, faults
        )
        notes.append(
            f"The run has no data.pixel_range, so in these images of more than 8 bits "
            f"{ends[0]:g} is black and {ends[1]:g} white. Other images may get another range."
        )
    notes += pixels.told(np.array([each.remarks for each in found]), lambda i: str(files[i]))
    if not len(features):
        raise UserError(faults[0] if len(files) == 1 else f"No image can be read. {faults[0]}")
    kept = np.array([str(file) for i, file in enumerate(files) if i not in faults])
    preprocessing = Preprocessing.of(data).as_stored()
    record: dict = {"task": stored.task, "adapters": adapters, "preprocessing": preprocessing}
    record |= pixels.Reading.of(data).as_stored()
    storage.write_bytes(target, _npz(features, kept, record))

    if faults:
        notes.append(f"Left out, as they cannot be read: {len(faults):,} of {len(files):,} files.")
        notes += [f"  {faults[i]}" for i in sorted(faults)]
    if stored.has_adapters:
        words = "attached." if adapters else "not attached. To attach them, pass --adapters."
        notes.append(f"The task's adapters are {words}")
    shape = f"{len(features):,} × {features.shape[1]:,}"
    lines = [*notes, stored.about, f"Wrote features ({shape}) and paths to {target}"]
    return "\n".join(map(printable, lines))


def _npz(features: np.ndarray, names: np.ndarray, record: dict) -> bytes:
    np.savez(buffer := io.BytesIO(), features=features, paths=names)
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = json.dumps({"format_version": formats.VERSION, **record}).encode()
    return buffer.getvalue()
