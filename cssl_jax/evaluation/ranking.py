"""A classifier's five best guesses for each image, and the accuracy that follows from them."""

import numpy as np


def best_guesses(scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The labels of the five highest scores in each row. A score of -inf is no guess, -1."""
    order = np.argsort(-scores, axis=1, kind="stable")[:, :5]
    return np.where(np.take_along_axis(scores, order, 1) > -np.inf, classes[order], -1)


def accuracy(guesses: np.ndarray, labels: np.ndarray, top: int) -> float | None:
    """In percent; None without images."""
    if not len(labels):
        return None
    return round(100 * float((guesses[:, :top] == labels[:, None]).any(axis=1).mean()), 4)
