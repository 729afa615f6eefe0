"""`--examples`: the labelled images, the classifier that they give, and what is known of it."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from cssl_jax.cli.inputs import Images, blocks_of
from cssl_jax.data import names, readers
from cssl_jax.data.dataset import UNLABELLED, Dataset
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError, number_of, some
from cssl_jax.features import graph, labelling
from cssl_jax.features.encoder import Encoder
from cssl_jax.report import tables

MAX_EXAMPLES = 100_000
_ENOUGH = "two examples that are not copies or of one group"
_REMEDY = (
    "Give a folder with a subfolder for each of two or more classes, or a CSV with the columns "
    "path and label, in which some labels are filled in."
)


class Examples(NamedTuple):
    encoder: Encoder  # With their pixel range, if it had none.
    parts: list[Dataset]
    labels: np.ndarray  # The names of their classes.
    notes: list[str]

    @classmethod
    def read(cls, given: Sequence[str], encoder: Encoder, skips_all: bool, classes: int) -> Self:
        """All that have a label, whatever their split. They must be of so many `classes`."""
        parts, notes = [], list[str]()
        for path in given:
            parts.append(_labelled(path, encoder.data, notes, skips_all))
            encoder = encoder.with_data(pixel_range=parts[-1].pixel_range)
        written = [part.classes[label] for part in parts for label in part.labels]
        spelt = names.spellings(dict.fromkeys(written))
        if given and len(found := {*spelt.values()}) < classes:
            has = f"only the class {some(found)}" if found else "no labels"
            raise UserError(f"--examples is {some(given)}, which has {has}. {_REMEDY}")
        if len(written) > MAX_EXAMPLES or len({*spelt.values()}) > labelling.MAX_CLASSES:
            raise UserError(
                f"--examples has {len(written):,} labelled images of {len(spelt):,} classes, and "
                f"the limits are {MAX_EXAMPLES:,} and {labelling.MAX_CLASSES:,}. Give fewer, or "
                "fit a classifier of your own to the features from `cssl-jax embed`."
            )
        return cls(encoder, parts, np.array([spelt[name] for name in written], str), notes)

    def features(self) -> np.ndarray:
        blocks = itertools.chain(*(blocks_of(part, self.encoder) for part in self.parts))
        return np.concatenate([np.zeros((0, self.encoder.feature_dim), np.float32), *blocks])

    def fit(self, unlabelled: Images | None) -> tuple[labelling.Probe, list[str]]:
        """The classifier, and the lines that describe it."""
        stated = np.concatenate([p.groups for p in self.parts if p.groups is not None])
        groups = np.where(stated, stated, np.arange(len(stated), dtype=np.uint64))
        features = self.features()
        others = unlabelled.sample(graph.MAX_IMAGES)[1] if unlabelled else features[:0]
        probe, validation = labelling.fit(features, self.labels, groups, others)
        return probe, _described(probe, validation)


def _labelled(path: str, data: DataSettings, notes: list[str], skips_all: bool) -> Dataset:
    settings = data.for_other_images("folder", path)
    keys: dict = {"labels": "folders", "unreadable": "skip_all" if skips_all else "skip"}
    settings = dataclasses.replace(settings, test_fraction=0, groups_copies=False, **keys)
    try:
        dataset = readers.load(settings, key="--examples", quietly=True)
    except UserError as error:
        if "--config.data.unreadable" in str(error):
            raise UserError(f"{str(error).partition('--config.')[0]}--skip-unreadable.") from error
        if "--config." not in str(error):
            raise
        raise UserError(f"{error}\nThis command takes no --config keys. {_REMEDY}") from error
    for_training = "--config.", "nothing is scored"
    notes += [note for note in dataset.notes if not any(each in note for each in for_training)]
    labelled = np.flatnonzero(dataset.labels != UNLABELLED)
    if others := len(dataset.labels) - len(labelled):
        notes.append(f"In {path}, {others:,} of {len(dataset.labels):,} images have no label.")
    return dataset.subset(labelled)


def _described(probe: labelling.Probe, found: labelling.Validation) -> list[str]:
    first = (
        f"The classifier has learned from {found.examples.sum():,} examples of "
        f"{len(probe.classes):,} classes, and {number_of(found.unlabelled, 'unlabelled image')} "
        "like them."
    )
    if not found.groups.any():
        return [
            first,
            "Its accuracy is not known, its confidence is not calibrated, and it cannot "
            f"recognise images of unknown classes. To fix that, give each class {_ENOUGH}.",
        ]
    mean, low, high = found.mean()
    shown = (f"{each:.0%}" if each >= 0 else "-" for each in found.accuracy)
    rows = zip(probe.classes, map("{:,}".format, found.examples), shown, strict=True)
    tested, untested = np.count_nonzero(found.groups), probe.classes[found.groups == 0]
    return [
        first,
        f"On examples that were held out in turn, its mean accuracy over the {tested:,} tested "
        f"classes is {mean:.1%} (95% interval {low:.0%} to {high:.0%}).",
        *(
            [f"That estimate leaves out {some(untested)}. To be tested, a class needs {_ENOUGH}."]
            if len(untested)
            else []
        ),
        "",
        *tables.lines([("class", "examples", "accuracy"), *rows]),
    ]
