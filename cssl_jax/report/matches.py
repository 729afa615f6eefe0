"""`search`'s page: each query beside its nearest stored images."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cssl_jax.data import DataSettings
from cssl_jax.data.images.pixels import Findings, Reading
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.data.sources import loose_images
from cssl_jax.errors import UserError
from cssl_jax.report import page
from cssl_jax.report.samples import Picture

_SIDE = 112


def html(
    data: DataSettings,
    queries: Sequence[Path | loose_images.Packed],
    matches: Sequence[Sequence[str]],
    similarities: np.ndarray,
    notes: list[str],
) -> bytes:
    """A stored image that is gone is a grey square, and `notes` gains their number."""
    square, gone = Preprocessing(_SIDE, _SIDE, (), ()), set()
    shard = functools.cache(functools.partial(loose_images.in_shard, settings=data))

    @functools.cache
    def pixels(image: str | Path | loose_images.Packed) -> np.ndarray:
        try:
            image = loose_images.named(image, shard) if isinstance(image, str) else image
            return square.centre(loose_images.shown(image, "", Reading.of(data), Findings()))
        except UserError:
            gone.add(image)
            return np.full((1, 1, 3), 225, np.uint8)

    rows = [
        [
            (Picture(pixels(image), str(image)), Path(str(image)).name, similarity)
            for image, similarity in [(query, None), *zip(names, own, strict=True)]
        ]
        for query, names, own in zip(queries, matches, similarities.tolist(), strict=True)
    ]
    if gone:
        notes.append(f"Stored images that cannot be read from here are grey: {len(gone):,}.")
    return page.environment().get_template("matches.html").render(rows=rows, notes=notes).encode()
