"""Seeded choices among images. They use `RandomState`, whose numbers NumPy never changes."""

import enum

import numpy as np

FOLDS = 5


class Purpose(enum.IntEnum):
    """Keeps the streams apart. Changing a number changes what a seed gives."""

    BATCHES = 0
    CLASS_ORDER = 1
    PARTITION = 2
    FRACTION = 3
    VALIDATION = 4
    LABELS = 5
    PROBE = 6
    HOLD_OUT = 7
    SAMPLE = 8
    SHOTS = 9


def generator(purpose: Purpose, *seeds: int) -> np.random.RandomState:
    return np.random.RandomState([purpose, *seeds])


def fraction_of_each_class(
    labels: np.ndarray, fraction: float, rng: np.random.RandomState, *, spare_one: bool = False
) -> np.ndarray:
    """A mask that picks `fraction` of each class, rounded, and at least one image.

    With `spare_one` it never picks a whole class, so it picks nothing from a class of one.
    """
    chosen = np.zeros(len(labels), bool)
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    for members in np.split(by_class, np.flatnonzero(np.diff(labels[by_class])) + 1):
        count = min(max(1, round(fraction * len(members))), len(members) - spare_one)
        chosen[members[:count]] = True
    return chosen


def held_out(
    labels: np.ndarray, groups: np.ndarray, fraction: float, rng: np.random.RandomState
) -> np.ndarray:
    """A mask of about `fraction` of each class, which cuts no group and takes no whole class."""
    if len(np.unique(groups)) < len(groups):
        return fraction_by_group(labels, groups, fraction, rng)
    return fraction_of_each_class(labels, fraction, rng, spare_one=True)


def fraction_by_group(
    labels: np.ndarray, groups: np.ndarray, fraction: float, rng: np.random.RandomState
) -> np.ndarray:
    """A mask of whole groups, with about `fraction` of each class, and never all of one."""
    _, groups = np.unique(groups, return_inverse=True)
    pairs, sizes = np.unique(np.stack([groups, labels])[:, labels >= 0], axis=1, return_counts=True)
    total = np.bincount(pairs[1], sizes)
    wanted, held = np.maximum(1, np.round(fraction * total)), np.zeros_like(total)
    starts = np.searchsorted(pairs[0], np.arange(groups.max(initial=0) + 2))
    chosen = np.zeros(len(starts) - 1, bool)
    for group in rng.permutation(len(chosen)):
        own, more = (x[starts[group] : starts[group + 1]] for x in (pairs[1], sizes))
        lack = wanted[own] - held[own]
        is_nearer = abs(lack - more).sum() < abs(lack).sum() or not held[own].all()
        if is_nearer and (held[own] + more < total[own]).all():
            chosen[group], held[own] = True, held[own] + more
    return chosen[groups]


def folds(labels: np.ndarray, groups: np.ndarray, count: int = FOLDS) -> np.ndarray:
    """Each class is dealt round the folds. A class's only group is never held out, and has -1."""
    _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
    own = labels[firsts]
    order = np.lexsort((generator(Purpose.PROBE).random(len(own)), own))
    return np.where(np.bincount(own)[own] > 1, np.argsort(order) % count, -1)[groups]


def sample(images: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the images, in a random order that is the same in every run."""
    return generator(Purpose.SAMPLE).permutation(images)[:count]
