"""`cssl-jax suggest`."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from cssl_jax.cli.examples import Examples
from cssl_jax.cli.inputs import Listing, open_run
from cssl_jax.cli.outputs import open_out
from cssl_jax.data import readers
from cssl_jax.data.dataset import File, digest
from cssl_jax.data.layouts import registry, walking
from cssl_jax.errors import UserError, number_of, printable, quoted
from cssl_jax.features import graph, suggestions
from cssl_jax.report import sheets
from cssl_jax.report.escaping import path_for_csv
from cssl_jax.system import paths

MAX_COUNT = 2000  # With the examples.


def suggest(
    run: str,
    images: Sequence[str],
    count: int,
    examples: Sequence[str],
    out: str,
    task: int | str | None,
    overwrite: bool = False,
    skip_unreadable: bool = False,
) -> str:
    """Lists or copies the images to label, writes a page that shows them, and says what is next."""
    opened, place = open_run(run), paths.absolute(out)
    chosen, is_table = opened.select(task), bool(place.suffix) and not place.is_dir()
    listed = Listing.of(opened, chosen.encoder, images)
    known = Examples.read(examples, listed.encoder, skip_unreadable, classes=1)
    if count < 1 or count + len(known.labels) > MAX_COUNT:
        raise UserError(
            f"--count is {count:,}, and there are {number_of(len(known.labels), 'example')}. Ask "
            f"for at least 1, and for at most {MAX_COUNT:,} together with the examples."
        )
    if is_table:
        target = open_out(out, "suggest", overwrite, ".csv", inputs=[*images, *examples])
        _require_paths([next(listed.names())], out)  # Before the long work.
    elif {*map(paths.absolute, images)} & {place, *place.parents}:
        raise UserError(
            f"--out is {printable(out)}, among the images, which would then be there twice. Choose "
            "a folder outside theirs, or --out=FILE.csv."
        )
    else:
        target = open_out(out, "suggest", overwrite)
    beside = target.path if target.path.name.strip(".") else place
    page = open_out(beside.parent / f"{beside.stem}.html", "suggest", overwrite, ".html")
    target.check(target.path)
    page.check(page.path)

    found = listed.read(known.encoder, skip_unreadable)
    places, features = found.sample(graph.MAX_IMAGES)
    names = [found.names[i] for i in places[suggestions.choose(features, known.features(), count)]]
    if not names:
        raise UserError("Each of the images is an example already. Give other images.")
    dataset, notes = readers.by_name(names, found.encoder.data), [*known.notes, *found.notes]
    if len(names) < count:
        notes.append(f"Only {len(names):,} of the images are neither copies nor examples.")

    if is_table:
        _require_paths(names, out)
        # A link to an image stays one, so only its folder is resolved.
        whole = (paths.absolute(Path(name).parent) / Path(name).name for name in names)
        cells = [path_for_csv(os.path.relpath(path, place.parent)) for path in whole]
        files = {target.path: _table(cells)}
        captions = [f"Row {row}: {Path(cell).name}" for row, cell in enumerate(cells, start=2)]
        step = "Fill in the column label, and leave it empty where you are unsure."
    else:
        files = dict(_copy(each, target.path) for each in dataset.images if isinstance(each, File))
        captions = [file.name for file in files]
        step = "Sort the copies into a subfolder for each class."
    sheet = sheets.to_label(found.encoder.data, dataset, captions, step, notes)
    target.write(files)
    page.write({page.path: sheet})

    given = dict.fromkeys(f"--examples={quoted(each)}" for each in [*examples, out])
    flags = [*given, *([] if task is None else [f"--task={task}"]), "--out=labels.csv"]
    shown = [*map(quoted, images)] if len(images) < 5 else ["IMAGES"]
    among = f"{len(names):,} of {number_of(len(found.names), 'image')}"
    wrote = f"Chose {among}. They are in {target.path}, and {page.path} shows them."
    lines = [*notes, chosen.about, wrote, f"{step} Then:"]
    lines.append(" ".join(["  cssl-jax classify", quoted(run), *shown, *flags]))
    return "\n".join(map(printable, lines))


def _require_paths(images: Sequence[str], out: str) -> None:
    above = {folder for image in images for folder in paths.locate(image).parents}
    shards = (each for each in above if each.is_file() and registry.shard_layout(each))
    if any(map(paths.is_remote, [out, *images])) or any(shards):
        raise UserError(
            "A CSV cannot name images in shards, or lead to or from a bucket. Give a folder as "
            "--out, and the images are copied there."
        )


def _table(cells: list[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([("path", "label"), *((cell, "") for cell in cells)])
    # Without the mark, Excel takes UTF-8 for the local code page, and saves other names.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig")


def _copy(image: File, folder: Path) -> tuple[Path, bytes]:
    """Its name gains a digest, since images of several folders may have one name."""
    source, name = image.content(), Path(image.path)
    if isinstance(source, Path | os.PathLike) and not source.is_file():
        raise UserError(
            f"{printable(source)} is not there to be copied. Give the images themselves, or work "
            "in the directory where `cssl-jax embed` ran."
        )
    content = source if isinstance(source, bytes) else source.read_bytes()
    suffix = name.suffix
    if image.unpack and not walking.is_image(name.name):
        suffix = f".{Image.open(io.BytesIO(content)).format}".lower()
    return folder / f"{name.stem[:50]}.{digest([str(image)])[:8]}{suffix}", content
