"""`cssl-jax search`."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from cssl_jax.cli import tables
from cssl_jax.cli.encoding import choose
from cssl_jax.cli.outputs import SHOWN_ROWS, check_out, write_csv
from cssl_jax.data.sources import loose_images
from cssl_jax.errors import UserError, number_of, printable, quoted
from cssl_jax.evaluation import knn
from cssl_jax.report.escaping import path_for_csv
from cssl_jax.runs.encoders import StoredEncoder, when
from cssl_jax.runs.features import makers
from cssl_jax.runs.features.embedding import Embedder
from cssl_jax.runs.features.files import FeatureFile
from cssl_jax.system import console, paths, storage

MAX_TOP, MAX_MATCHES, MAX_THUMBNAILS = 1000, 10_000_000, 10_000
_COLUMNS = ("query", "rank", "path", "similarity")


def search(run: str, index: str, images: str, top: int, out: str | None) -> str:
    """Writes each query's nearest stored images to `out`, and returns what to tell."""
    if not 1 <= top <= MAX_TOP:
        raise UserError(f"--top is {top}, but must be between 1 and {MAX_TOP:,}.")
    current, notes = choose(run, None), list[str]()
    file = FeatureFile.open(paths.locate(index))
    target = out and check_out(out, ".csv", ".html", inputs=[images])
    queries = loose_images.find(paths.locate(images), current.run.plan.data, notes)
    top, is_sheet = min(top, file.shape[0]), bool(target and target.suffix == ".html")
    _check_size(len(queries) * top, is_sheet)
    maker = makers.find(current.run, file)
    notes += _about(maker, current, file) + makers.range_note(current.run, maker)
    if not target and len(queries) > (shown := max(1, SHOWN_ROWS // top)):
        notes.append(f"These are the first {shown} of {len(queries):,} queries. --out takes all.")
        queries = queries[:shown]

    queries, features = maker.in_memory(queries, notes)
    blocks = console.track(file.blocks("features"), "Searching", file.block_count)
    similarities, places = knn.nearest(blocks, features, top)
    stored = file.paths_at(places)

    def rows(as_text: Callable[[object], str]) -> Iterator[Sequence[str]]:
        yield _COLUMNS
        for (i, query), rank in itertools.product(enumerate(map(as_text, queries)), range(top)):
            similarity = f"{similarities[i, rank]:.{6 if target else 3}f}"
            yield query, str(rank + 1), as_text(stored[places[i, rank]]), similarity

    if not target:
        return "\n".join([*map(printable, notes), "", *tables.lines([*rows(str)], words=(0, 2))])
    if is_sheet:
        from cssl_jax.report import matches  # Matplotlib is slow to import.

        names = [[stored[place] for place in own] for own in places]
        storage.write_bytes(target, matches.html(maker.data, queries, names, similarities, notes))
    else:
        write_csv(target, rows(path_for_csv))
    among = f"{top} nearest of {number_of(file.shape[0], 'image')}"
    notes.append(f"Wrote the {among} for each of {len(queries):,} to {target}")
    return "\n".join(map(printable, notes))


def _check_size(matches: int, is_sheet: bool) -> None:
    if matches > (limit := MAX_THUMBNAILS if is_sheet else MAX_MATCHES):
        raise UserError(
            f"The queries times --top make {matches:,} matches, and the limit is {limit:,}. Give "
            f"fewer queries or a lower --top{', or --out=FILE.csv' if is_sheet else ''}."
        )


def _about(maker: Embedder, current: StoredEncoder, file: FeatureFile) -> list[str]:
    latest = dataclasses.replace(maker, model=current.model(), task=current.task)
    if maker.model.has_adapters and current.has_adapters:
        latest = dataclasses.replace(latest, model=current.model(adapters=True))
    lines = [f"The index is from the encoder {when(maker.task)}, which embeds the queries too."]
    if latest.fingerprint == maker.fingerprint:
        return lines
    is_later = current.task is not None and (maker.task is None or maker.task <= current.task)
    remedy = "To use it, embed the images again"
    if makers.carrier(maker, latest):
        command = f"cssl-jax embed {quoted(current.run.path)} {quoted(file.path)} --out=NEW.npz"
        remedy = f"`{command}` carries the index to it"
    kind = "a newer one" if is_later else "gone back to an earlier one"
    return [*lines, f"The run has {kind}, from {when(current.task)}. {remedy}."]
