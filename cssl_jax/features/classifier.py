"""The classifier of `cssl-jax classify`, for Python."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from cssl_jax.errors import UserError
from cssl_jax.features import labelling


class Classifier:
    """Learns classes from the features of a few labelled images and many unlabelled ones.

    Features are [image, feature], from `load_encoder` or from a file of `cssl-jax embed`.

    >>> classifier = Classifier().fit(encoder(examples), labels, unlabelled=encoder(photos))
    >>> classifier.predict(encoder(["new.jpg"]))
    """

    def __init__(self) -> None:
        self._fitted: labelling.Probe | None = None

    def fit(
        self,
        features: ArrayLike,
        labels: ArrayLike,
        unlabelled: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Replaces what it has learned, and returns itself.

        Args:
            features: Of the examples.
            labels: Each example's class, as a name or as an integer from 0 up.
            unlabelled: The features of other images. Of more than 10,000 it takes a sample.
            groups: For each example a value that it shares with those of the same patient or the
                like. They are held out together when the confidence and the threshold are set.
        """
        rows, given = _rows(features), np.asarray(labels, object)
        names = np.array(given.tolist())
        units = np.arange(len(rows)) if groups is None else np.asarray(groups)
        if not names.shape == units.shape == (len(rows),):
            raise UserError(
                f"There are {len(rows):,} examples. Give each one label, and one group."
            )
        is_plain = names.dtype.kind in "Ui" and np.all(names.astype(object) == given)  # No NaN.
        if not is_plain or np.any(names <= _no_label(names)):
            raise UserError(
                "Each label must be a name, or an integer from 0 up. Give the features of images "
                "without one as `unlabelled`."
            )
        others = rows[:0] if unlabelled is None else _rows(unlabelled, rows.shape[1])
        self._fitted = labelling.fit(rows, names, units, others)[0]
        return self

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted, which is the order of `predict_proba`'s columns."""
        return self._probe.classes

    @property
    def threshold_(self) -> float:
        """The `similarity` below which an image is of no known class."""
        return self._probe.threshold

    def predict(self, features: ArrayLike) -> np.ndarray:
        """Each image's label. For one that is unlike every class it is "", or among integers -1."""
        labels = self.classes_[self.predict_proba(features).argmax(axis=1)]
        is_known = self.similarity(features) >= self.threshold_
        return np.where(is_known, labels, _no_label(labels))

    def predict_proba(self, features: ArrayLike) -> np.ndarray:
        """[image, class]. They are calibrated for images of the known classes."""
        return self._probe.probabilities(_rows(features, len(self._probe.kernel)))

    def similarity(self, features: ArrayLike) -> np.ndarray:
        """Each image's cosine to the nearest example."""
        return self._probe.similarity(_rows(features, len(self._probe.kernel)))

    @property
    def _probe(self) -> labelling.Probe:
        if not self._fitted:
            raise UserError("The classifier has learned nothing yet. Call its `fit` first.")
        return self._fitted


def _no_label(labels: np.ndarray) -> str | int:
    return "" if labels.dtype.kind == "U" else -1


def _rows(features: ArrayLike, width: int | None = None) -> np.ndarray:
    rows = np.asarray(features)
    is_table = rows.ndim == 2 and rows.dtype.kind in "fiu" and width in (None, rows.shape[1])
    if not (is_table and np.isfinite(rows.sum(dtype=float))):
        raise UserError(
            f"Features must be finite numbers [image, {width or 'feature'}], and these are "
            f"{rows.dtype} {list(rows.shape)}. Give what one encoder from `load_encoder` returns."
        )
    return rows.astype(np.float32, copy=False)
