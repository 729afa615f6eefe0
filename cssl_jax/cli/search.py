"""`cssl-jax search`."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cssl_jax.cli import inputs, outputs
from cssl_jax.errors import UserError, number_of, printable, quoted
from cssl_jax.features import neighbours
from cssl_jax.features.encoder import Encoder
from cssl_jax.features.index import FeatureFile
from cssl_jax.report import sheets, tables
from cssl_jax.report.escaping import path_for_csv
from cssl_jax.runs.run import Run, when
from cssl_jax.system import console, paths

MAX_TOP, MAX_MATCHES, MAX_THUMBNAILS = 1000, 10_000_000, 10_000
_COLUMNS = ("query", "rank", "path", "similarity")


def search(
    run: str,
    index: str,
    images: Sequence[str],
    top: int,
    out: str | None,
    overwrite: bool = False,
    skip_unreadable: bool = False,
) -> str:
    """Writes each query's nearest stored images to `out`, and returns what to tell."""
    if not 1 <= top <= MAX_TOP:
        raise UserError(f"--top is {top}, but must be between 1 and {MAX_TOP:,}.")
    opened, file = inputs.open_run(run), FeatureFile.open(paths.locate(index))
    target = out and outputs.open_out(out, "search", overwrite, ".csv", ".html", inputs=images)
    encoder, file = opened.source_of(file)
    listed = inputs.Listing.of(opened, encoder, images)
    count = sum(1 for _ in listed.names())
    top, is_sheet = min(top, file.shape[0]), bool(target and target.path.suffix.lower() == ".html")
    if target and is_sheet:
        target.check(target.path)
    elif target:
        target.check_csv(listed.names())
    matches, limit = count * top, MAX_THUMBNAILS if is_sheet else MAX_MATCHES
    if matches > limit:
        raise UserError(
            f"The queries times --top make {matches:,} matches, and the limit is {limit:,}. Give "
            f"fewer queries or a lower --top{', or --out=FILE.csv' if is_sheet else ''}."
        )
    notes = _about(opened, encoder, file) + inputs.range_note(opened, encoder)
    shown = count if target else max(1, outputs.SHOWN_ROWS // top)
    if count > shown:
        notes.append(f"These are the first {shown} of {count:,} queries. See --out.")

    asked = listed.read(listed.encoder, skip_unreadable, shown)
    queries, features = asked.names, np.concatenate([*asked.blocks()])
    notes += asked.notes
    blocks = console.track(file.blocks("features"), "Searching", file.block_count)
    similarities, places = neighbours.nearest(blocks, features, top)
    stored = file.paths_at(places)

    def rows(as_text: Callable[[object], str]) -> Iterator[Sequence[str]]:
        yield _COLUMNS
        for (i, query), rank in itertools.product(enumerate(map(as_text, queries)), range(top)):
            similarity = f"{similarities[i, rank]:.{6 if target else 3}f}"
            yield query, str(rank + 1), as_text(stored[places[i, rank]]), similarity

    if not target:
        return "\n".join([*map(printable, notes), "", *tables.lines([*rows(str)], words=(0, 2))])
    if is_sheet:
        names = [[stored[place] for place in own] for own in places]
        page = sheets.matches(asked.encoder.data, queries, names, similarities, notes)
        target.write({target.path: page})
    else:
        target.write_csv(rows(path_for_csv))
    among = f"{top} nearest of {number_of(file.shape[0], 'image')}"
    notes.append(f"Wrote the {among} for each of {len(queries):,} to {target.path}")
    return "\n".join(map(printable, notes))


def _about(run: Run, source: Encoder, file: FeatureFile) -> list[str]:
    has_adapters = source.model.has_adapters and run.current_task() is not None
    chosen = run.select(None if run.trained_stages() else "start", has_adapters)
    current = chosen.encoder.with_data(**vars(source.data))
    lines = [f"The index is from the encoder {when(source.task)}, which embeds the queries too."]
    if current.fingerprint == source.fingerprint:
        return lines
    remedy = "To use it, embed the images again"
    if source.converter_to(current):
        command = f"cssl-jax embed {quoted(run.path)} {quoted(file.path)} --out=NEW.npz"
        remedy = f"`{command}` converts the index to it"
    since = (
        "been rolled back or trained further" if run.history.rollbacks else "been trained further"
    )
    return [*lines, f"The run has {since}, so its current encoder is another. {remedy}."]
