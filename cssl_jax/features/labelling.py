"""Labels for new images, by whichever of k-NN and the linear probe cross-validates better."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy

from cssl_jax.data.shuffling import folds
from cssl_jax.features import linear, neighbours

# From examples, their labels and groups, and other images to blocks [image, class] of probability.
Method = Callable[..., Iterator[np.ndarray]]


class Labelling(NamedTuple):
    labels: np.ndarray
    confidences: np.ndarray
    method: str
    hits: dict[str, np.ndarray]  # For each method, whether each held-out example got its label.
    groups: int  # How many were held out.
    untested: np.ndarray  # The classes of which none was held out.


def label(
    examples: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    images: np.ndarray,
    knn: tuple[int, float],
    is_whitened: bool,
) -> Labelling:
    """Examples of one group, such as copies, are held out together. A tie goes to k-NN.

    `knn` is the number of neighbours, and the temperature of their votes.
    """
    methods: dict[str, Method] = {
        "k-NN": functools.partial(_by_votes, knn),
        "linear probe": functools.partial(_by_logits, is_whitened),
    }
    fold_of, hits = folds(labels, groups), {name: np.zeros(0, bool) for name in methods}
    for held in (fold_of == fold for fold in np.setdiff1d(fold_of, [-1])):
        learned = examples[~held], labels[~held], groups[~held]
        for name, method in methods.items():
            found, _ = _predict(method, *learned, examples[held])
            hits[name] = np.append(hits[name], found == labels[held])
    best = max(methods, key=lambda name: hits[name].sum())
    found, confidences = _predict(methods[best], examples, labels, groups, images)
    untested = np.setdiff1d(labels, labels[fold_of >= 0])
    return Labelling(found, confidences, best, hits, len({*groups[fold_of >= 0]}), untested)


def _predict(
    method: Method, examples: np.ndarray, labels: np.ndarray, *more: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    blocks = [(p.argmax(axis=1), p.max(axis=1)) for p in method(examples, labels, *more)]
    places, confidences = map(np.concatenate, zip(*blocks, strict=True))
    return np.unique(labels)[places], confidences


def _by_votes(knn: tuple[int, float], *given: np.ndarray) -> Iterator[np.ndarray]:
    examples, labels, _, images = given
    votes = neighbours.knn_votes(examples, labels, images, *knn)
    return (each / each.sum(axis=1, keepdims=True) for each in votes)


def _by_logits(is_whitened: bool, *given: np.ndarray) -> Iterator[np.ndarray]:
    examples, labels, groups, images = given
    logits = linear.logits(examples, labels, groups, images, is_whitened)
    return (scipy.special.softmax(each, axis=1) for each in logits)
