"""A classifier from a few labelled examples and many unlabelled images.

Its constants were chosen on validation images, with equal classes and with classes of 20 to 1.
"""

from typing import NamedTuple

import numpy as np
import scipy

from cssl_jax.data.dataset import firsts
from cssl_jax.data.shuffling import FOLDS, folds, sample
from cssl_jax.errors import UserError
from cssl_jax.features import graph
from cssl_jax.features.neighbours import l2_normalize, nearest, nearest_others

MAX_CLASSES = 1000
_ALPHA, _ITERATIONS = 0.9, 60
_SIZE_POWER, _SHARPNESS, _WEIGHT_POWER, _PENALTY = 0.25, 10, 3, 1.0
_MEANS_IMAGES, _MOST_MEANS_WEIGHT = 10, 2
_USUAL_SCALE, _SCALE_SPREAD = 12.0, 0.25
_FOLDS, _FEW_EXAMPLES = 20, 500  # Of few, a fifth is too much to go without.
_REJECTED, _REJECTED_OF_ALL = 0.05, 0.02


class Probe(NamedTuple):
    """With z the features at unit length, the probabilities are softmax(z · kernel + bias)."""

    classes: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    examples: np.ndarray  # At unit length.
    threshold: float  # An image whose similarity is lower is of no known class.

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        return scipy.special.softmax(l2_normalize(features) @ self.kernel + self.bias, axis=1)

    def similarity(self, features: np.ndarray) -> np.ndarray:
        """The cosine to the nearest example."""
        return nearest([self.examples], features, 1)[0][:, 0]


class Validation(NamedTuple):
    """What a probe has learned from, and how it did. Each array has an entry for each class."""

    unlabelled: int
    examples: np.ndarray
    groups: np.ndarray  # How many groups of examples were held out.
    accuracy: np.ndarray  # NaN where none was. An example below the threshold counts as wrong.

    def mean(self) -> tuple[float, float, float]:
        """Over the classes, and its 95% interval, which is Clopper and Pearson's.

        Where the classes are unequal, it is for the effective count (Korn and Graubard, 1998).
        """
        groups, mean = self.groups[self.groups > 0], float(np.nanmean(self.accuracy))
        hits, misses = np.array([mean, 1 - mean]) * len(groups) ** 2 / np.sum(1 / groups)
        ends = scipy.stats.beta.ppf([0.025, 0.975], [hits, hits + 1], [misses + 1, misses])
        low, high = np.where(np.isnan(ends), [0, 1], ends)
        return mean, low, high


def fit(
    examples: np.ndarray, labels: np.ndarray, groups: np.ndarray, unlabelled: np.ndarray
) -> tuple[Probe, Validation]:
    """Spreads the labels over the images, and fits a probe to those guesses.

    The probe's temperature and threshold come from examples that are held out in turn, a group at
    a time. Copies count once, and the order of the rows makes no difference.
    """
    classes, labels = np.unique(labels, return_inverse=True)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise UserError(
            f"The examples need 2 to {MAX_CLASSES:,} classes, and have {len(classes):,}."
        )
    kept = _evenly(examples, labels)
    examples, labels, groups = l2_normalize(examples[kept]), labels[kept], firsts(groups[kept])
    others = l2_normalize(unlabelled[sample(np.arange(len(unlabelled)), graph.MAX_IMAGES)])
    cosines, index = (each[:, 0] for each in nearest([examples], others, 1))
    new = graph.distinct(others)
    new = new[~graph.are_copies(others[new], examples[index[new]])]

    fold_of = folds(labels, groups, _FOLDS if len(labels) <= _FEW_EXAMPLES else FOLDS)
    [held] = np.nonzero(fold_of >= 0)
    apart = nearest_others(examples, 1, groups)[0][:, 0]
    threshold = by_examples = _threshold(apart[held], labels[held])
    if len(held):  # Suggested examples lie far apart, so they alone would let nearly all through.
        among_all = np.r_[apart, cosines[new]], np.r_[labels, labels[index[new]]]
        threshold = max(by_examples, _quantile(*among_all, _REJECTED_OF_ALL))
    # Just below the image that set it, and between the CSV's decimals, so no rounding decides.
    threshold = max(-1.0, round(round(threshold, 4) - 1.5e-4, 5))

    z = np.vstack([examples, others[new[cosines[new] >= threshold]]])
    axes = graph.principal_axes(z, graph.AXES + len(examples))
    axes /= np.sqrt(z.var(axis=0).sum()) or 1  # So that one penalty suits every encoder.
    x, seeds = z @ axes, np.eye(len(classes))[labels]
    links, scores = graph.adjacency(x[:, : graph.AXES]), np.zeros_like(seeds)
    for fold in np.unique(fold_of[held]):
        [out] = np.nonzero(fold_of == fold)
        kernel, bias = _linear_scores(x, links, seeds, out)
        scores[out] = x[out] @ kernel + bias
    scale = _inverse_temperature(scores[held], labels[held])
    kernel, bias = _linear_scores(x, links, seeds, held[:0])
    kernel, bias = ((scale * each).astype(np.float32) for each in (axes @ kernel, bias))

    hits = (scores.argmax(axis=1) == labels) & (apart >= by_examples)
    tested = np.bincount(np.unique([labels[held], groups[held]], axis=1)[0], minlength=len(classes))
    accuracy = np.bincount(labels[held], hits[held] * _shares(labels[held]), len(classes))
    accuracy = np.where(tested, accuracy, np.nan)
    validation = Validation(len(z) - len(examples), np.bincount(labels), tested, accuracy)
    return Probe(classes, kernel, bias, examples, threshold), validation


def spread(
    links: scipy.sparse.csr_array, seeds: np.ndarray, cosines: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's guess and its weight, by label spreading (Zhou et al., 2004).

    `seeds` has the first images' one-hot labels, or zeros, and `cosines` each image's to the mean
    example of each class. Y has the seeds, scaled so that each column sums to 1.

        P = (I - 0.9 S)⁻¹ Y
        Q = P · (1 + the number of images in which P's column is the largest)^¼ · exp(10 · cosine)
        guess = the largest entry of Q's row,   weight = (that entry / the row's sum)³
    """
    start = np.zeros((links.shape[0], seeds.shape[1]))
    start[: len(seeds)] = seeds / np.maximum(seeds.sum(axis=0), 1)
    found = start
    for _ in range(_ITERATIONS):  # Unlike conjugate gradients, this leaves no entry negative.
        found = _ALPHA * (links @ found) + start
    sizes = np.bincount(found.argmax(axis=1), found.any(axis=1), seeds.shape[1])
    found *= (1 + sizes) ** _SIZE_POWER * np.exp(_SHARPNESS * cosines)
    is_example = start.any(axis=1)
    found[is_example] = start[is_example]
    shares = found.max(axis=1) / np.maximum(found.sum(axis=1), np.finfo(float).tiny)
    return found.argmax(axis=1), shares**_WEIGHT_POWER


def _linear_scores(
    x: np.ndarray, links: scipy.sparse.csr_array, seeds: np.ndarray, held_out: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A ridge regression to the guesses, plus a multiple of each class's mean example.

    The first minimises Σ weight ‖x · kernel + bias - one-hot guess‖² + ‖kernel‖², where all classes
    weigh the same. Among few images it passes over the classes with the fewest examples. So the
    means, at unit length, are added min(2, 10 / the number of images to a class) times.
    """
    seeds = seeds.copy()
    seeds[held_out] = 0
    means = l2_normalize(seeds.T @ x[: len(seeds)])
    guesses, weights = spread(links, seeds, l2_normalize(x) @ means.T)
    weights[held_out] = 0
    totals = np.bincount(guesses, weights, seeds.shape[1])
    weights *= totals.mean() / np.where(totals, totals, 1)[guesses]
    targets, shares = np.eye(len(totals))[guesses], weights / (weights.sum() or 1)
    centred = x - shares @ x
    weighted = centred.T * weights
    kernel = np.linalg.solve(weighted @ centred + _PENALTY * np.eye(x.shape[1]), weighted @ targets)
    multiple = min(_MOST_MEANS_WEIGHT, _MEANS_IMAGES * len(means) / len(x))
    return kernel + multiple * means.T, shares @ (targets - x @ kernel)


def _inverse_temperature(scores: np.ndarray, labels: np.ndarray) -> float:
    """Temperature scaling (Guo et al., 2017), with a log-normal prior, as there are few scores."""
    shares = _shares(labels)
    counts = shares * shares.sum() / (shares @ shares or 1)  # They sum to the effective count.

    def loss(log_scale: float) -> float:
        own = scipy.special.log_softmax(np.exp(log_scale) * scores, 1)[range(len(labels)), labels]
        return ((log_scale - np.log(_USUAL_SCALE)) / _SCALE_SPREAD) ** 2 / 2 - own @ counts

    return np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-3, 6)).x)


def _threshold(cosines: np.ndarray, labels: np.ndarray) -> float:
    """The 5% quantile, as in conformal prediction. Of too few, a normal's prediction bound."""
    count, found = len(cosines), _quantile(cosines, labels, _REJECTED)
    if found > -1 or count < 2:
        return found
    margin = scipy.stats.t.isf(_REJECTED, count - 1) * cosines.std(ddof=1) * np.sqrt(1 + 1 / count)
    return float(max(-1, min(cosines.min(), cosines.mean() - margin)))


def _quantile(cosines: np.ndarray, labels: np.ndarray, fraction: float) -> float:
    """The highest of the lowest `fraction`, or -1 if that has none. Each class counts the same."""
    order, shares = np.argsort(cosines), _shares(labels)
    is_low = shares[order].cumsum() <= (fraction + 1e-9) * shares.sum()
    return float(cosines[order][is_low].max(initial=-1))


def _shares(labels: np.ndarray) -> np.ndarray:
    """Each one's part of its class."""
    return 1 / np.bincount(labels)[labels]


def _evenly(examples: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The places of the distinct examples. Of too many, the largest classes lose some."""
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    members = [own[graph.distinct(l2_normalize(examples[own]))] for own in members]
    members = [sample(own, len(own)) for own in members]
    turns = np.concatenate([np.arange(len(own)) for own in members])
    return np.concatenate(members)[np.argsort(turns, kind="stable")[: graph.MAX_IMAGES]]
