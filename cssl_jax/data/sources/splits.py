"""Which images are scored on: those of a named split, or some that are held out."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cssl_jax.data.dataset import UNLABELLED, Dataset, DataSettings
from cssl_jax.data.shuffling import Purpose, fraction_by_group, fraction_of_each_class, generator
from cssl_jax.data.sources.naming import names
from cssl_jax.errors import UserError, printable, some


def choose_test(present: Sequence[str], settings: DataSettings, notes: list[str]) -> str | None:
    """The split to score on, of those `present`, which are in the order of `names.TEST_NAMES`."""
    if not present:  # Also with `test_split`, which may be meant for other tasks.
        return None
    wanted = settings.test_split
    matches = [name for name in present if name.lower() == (wanted or present[0]).lower()]
    matches = matches or [name for name in present if names.split(name)[0] == wanted.lower()][:1]
    if len(matches) > 1:
        raise UserError(f"The data have both {matches[0]} and {matches[1]}. Keep one.")
    if not matches:
        raise UserError(
            f"data.test_split is {printable(wanted)}, but the labelled splits to score on are: "
            f"{some(present)}. Name one of them, or leave it empty."
        )
    if len(present) > 1 and not wanted:
        notes.append(
            f"{present[0]} is scored, and {some(present[1:])} is not used. To score on that, pass "
            f"--config.data.test_split={present[1]}."
        )
    return matches[0]


def hold_out(
    dataset: Dataset, settings: DataSettings, is_task: bool, has_test: Sequence[int] = ()
) -> Dataset:
    """Sets `test_fraction` of each class aside, in each domain but those in `has_test`.

    The choice depends only on the class's own images: not on the seed, nor on other classes.
    """
    fraction = settings.test_fraction
    if len(dataset.classes) < 2 and not (
        is_task or dataset.domain_names or settings.is_first_release
    ):
        return dataset
    domains = 0 * dataset.labels if dataset.domains is None else dataset.domains
    labelled = np.flatnonzero((dataset.labels != UNLABELLED) & ~np.isin(domains, has_test))
    if not fraction or not len(labelled):
        return dataset
    groups = domains[labelled].astype(np.int64) * len(dataset.classes) + dataset.labels[labelled]
    order, is_test = np.argsort(groups, kind="stable"), dataset.is_test.copy()
    for members in np.split(labelled[order], np.flatnonzero(np.diff(groups[order])) + 1):
        rng = generator(Purpose.HOLD_OUT)
        is_test[members] = fraction_of_each_class(0 * members, fraction, rng, spare_one=True)
    if dataset.groups is not None:
        own = np.flatnonzero(~np.isin(domains, has_test))
        for images in (own[domains[own] == domain] for domain in np.unique(domains[own])):
            labels, rng = dataset.labels[images], generator(Purpose.HOLD_OUT)
            is_test[images] = fraction_by_group(labels, dataset.groups[images], fraction, rng)
    if (is_test == dataset.is_test).all():  # No class has an image to spare.
        return dataset
    lacking = (dataset.domain_names[i] for i in np.unique(domains[labelled]))
    note = (
        f"There is no test set{f' for {some(lacking, 3)}' if has_test else ''}, so "
        f"{100 * fraction:g}% of each class is held out to score on, the same images in every run. "
        "--config.data.test_fraction sets that fraction."
    )
    dataset = dataclasses.replace(dataset, is_test=is_test, notes=(*dataset.notes, note))
    # An image without a label, whose group is held out, can be neither trained nor scored on.
    is_idle = is_test & (dataset.labels == UNLABELLED)
    return dataset.subset(np.flatnonzero(~is_idle)) if is_idle.any() else dataset
