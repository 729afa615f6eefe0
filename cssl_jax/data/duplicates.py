"""Finds test images that are also trained on, whatever their names and formats."""

import hashlib

import numpy as np

from cssl_jax.data.dataset import Dataset
from cssl_jax.data.images.decode import decode_whole
from cssl_jax.data.images.inspection import in_threads
from cssl_jax.system import paths

_SIZE = 96  # For images that are no files. CIFAR's and STL-10's lose nothing at this size.


def in_both(
    dataset: Dataset, train: np.ndarray, test: np.ndarray, workers: int
) -> list[tuple[int, int]]:
    """Each test image that has the pixels of a training image, with the first of those."""

    def pixels(index: int) -> bytes:
        if dataset.are_files:  # Whole, since a JPEG decodes to a canvas by a short cut.
            array = np.asarray(decode_whole(paths.locate(dataset.name(index))))
        else:
            array = dataset.read(index, _SIZE).pixels
        return hashlib.sha256(array.tobytes()).digest() + str(array.shape).encode()

    if not len(test):
        return []
    images = np.concatenate([train, test]).tolist()
    digests = list(in_threads(pixels, images, workers, "Comparing the images"))
    keyed = list(zip(digests, images, strict=True))
    trained = dict(reversed(keyed[: len(train)]))
    return [(index, trained[key]) for key, index in keyed[len(train) :] if key in trained]
