"""`cssl-jax classify`."""

import itertools
from collections.abc import Sequence

import numpy as np

from cssl_jax.cli.examples import Examples
from cssl_jax.cli.inputs import Listing, open_run, range_note
from cssl_jax.cli.outputs import SHOWN_ROWS, open_out
from cssl_jax.data.layouts.sidecars import PREDICTED
from cssl_jax.errors import number_of, printable
from cssl_jax.features import graph
from cssl_jax.report import tables
from cssl_jax.report.escaping import for_csv, path_for_csv

_DOUBTFUL = 5  # Shown beside a file of them all.


def classify(
    run: str,
    images: Sequence[str],
    examples: Sequence[str],
    unlabelled: Sequence[str],
    out: str | None,
    task: int | str | None,
    overwrite: bool = False,
    skip_unreadable: bool = False,
) -> str:
    """Writes each image's label, confidence and similarity to `out`, and returns what to tell."""
    opened, inputs = open_run(run), [*images, *examples, *unlabelled]
    chosen = opened.select(task)
    target = open_out(out, "classify", overwrite, ".csv", inputs=inputs) if out else None
    listed = Listing.of(opened, chosen.encoder, images)
    others = Listing.of(opened, listed.encoder, unlabelled)
    if target:
        target.check_csv(listed.names())
    known = Examples.read(examples, others.encoder, skip_unreadable, classes=2)
    asked = listed.read(known.encoder, skip_unreadable)
    learned = others.read(asked.encoder, skip_unreadable) if unlabelled else asked
    probe, about = known.fit(learned)

    def predict(features: np.ndarray) -> tuple[np.ndarray, ...]:
        probabilities = probe.probabilities(features)
        return probabilities.argmax(axis=1), probabilities.max(axis=1), probe.similarity(features)

    best, confidences, similarities = map(
        np.hstack, zip(*map(predict, asked.blocks()), strict=True)
    )
    is_known, count = similarities >= probe.threshold, len(best)
    classes, labels = [*probe.classes.tolist(), ""], np.where(is_known, best, -1)

    notes = [*range_note(opened, others.encoder), *known.notes, *asked.notes, *learned.notes]
    lines = [*map(printable, dict.fromkeys(notes)), chosen.about, *about, ""]
    if not unlabelled and 2 * count < min(opened.trained_images, graph.MAX_IMAGES):
        lines.append("To learn from more images than these, add --unlabelled=IMAGES.")
    if unknown := count - is_known.sum():
        lines.append(
            f"No label is given to {unknown:,} of {number_of(count, 'image')}, whose similarity "
            f"to every example is below {probe.threshold:.5f}."
        )
    doubtful = np.lexsort([np.where(is_known, confidences, similarities), is_known])
    rows = [
        [asked.names[i], classes[labels[i]], f"{confidences[i]:.2f}", f"{similarities[i]:.2f}"]
        for i in doubtful[: _DOUBTFUL if target else SHOWN_ROWS]
    ]
    lines += ["The most doubtful first:", "", *tables.lines([PREDICTED, *rows], words=(0, 1))]
    if target:
        names = map([*map(for_csv, classes)].__getitem__, labels)
        numbers = (map("{:.4f}".format, each) for each in (confidences, similarities))
        cells = zip(map(path_for_csv, asked.names), names, *numbers, strict=True)
        target.write_csv(itertools.chain([PREDICTED], cells))
        lines += ["", f"Wrote {number_of(count, 'row')} to {printable(target.path)}"]
    elif len(rows) < count:
        lines += ["", f"To write the labels of all {count:,} images, pass --out=FILE.csv."]
    return "\n".join(lines)
