"""Test images for data that came without any."""

import dataclasses

import numpy as np

from cssl_jax.data.dataset import UNLABELLED, Dataset
from cssl_jax.data.shuffling import Purpose, generator, share_of_each_class


def hold_out(dataset: Dataset, fraction: float) -> Dataset:
    """Sets `fraction` of each class aside, in each domain.

    The choice depends only on the class's own images: not on the seed, nor on other classes.
    """
    labelled = np.flatnonzero(dataset.labels != UNLABELLED)
    if not fraction or not len(labelled):
        return dataset
    groups = dataset.labels[labelled].astype(np.int64)
    if dataset.domains is not None:
        groups += dataset.domains[labelled].astype(np.int64) * len(dataset.classes)
    order, is_test = np.argsort(groups, kind="stable"), dataset.is_test.copy()
    for members in np.split(labelled[order], np.flatnonzero(np.diff(groups[order])) + 1):
        rng = generator(Purpose.HOLD_OUT)
        is_test[members] = share_of_each_class(0 * members, fraction, rng, spare_one=True)
    note = (
        f"There is no test set, so {100 * fraction:g}% of each class is held out to score on, the "
        "same images in every run. --config.data.test_fraction sets that share."
    )
    return dataclasses.replace(dataset, is_test=is_test, notes=(*dataset.notes, note))
