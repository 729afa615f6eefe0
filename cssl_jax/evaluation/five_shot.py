"""Five-shot accuracy: the nearest mean of five labelled examples of each class."""

import numpy as np

from cssl_jax.data.shuffling import Purpose, generator
from cssl_jax.evaluation.features import unit
from cssl_jax.evaluation.metrics import top_k

SHOTS, DRAWS = 5, 100


def classify(stored: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Top predictions [draw, image, rank], by the cosine to each class's mean of unit features.

    Every encoder gets the same draws. A class with fewer than five examples gives all it has.
    """
    classes, rng = np.unique(labels), generator(Purpose.SHOTS)
    members, predictions = [np.flatnonzero(labels == label) for label in classes], []
    for _ in range(DRAWS):
        means = [unit(stored[rng.permutation(own)[:SHOTS]]).mean(axis=0) for own in members]
        predictions.append(top_k(test @ unit(np.stack(means)).T, classes))
    return np.stack(predictions)
