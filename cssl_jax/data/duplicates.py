"""What the pixels of a data set show: test images that are also trained on, and blank images."""

import collections
import hashlib
from typing import NamedTuple

import numpy as np
import scipy.fft
from PIL import Image

from cssl_jax.data.dataset import Dataset
from cssl_jax.data.images.inspection import in_threads

_SIDE = 32
_BLANK = 2.0  # The std of its 8-bit pixels.
_DARK = 24  # Its brightest pixel.
_ALIKE = 0.9  # The correlation of two thumbnails' gradients.
_PARTS, _MOST_BITS, _MOST_CANDIDATES = 4, 8, 32
_RECORD = np.dtype([("exact", np.uint64), ("hashes", np.uint64, 2), ("is_blank", bool)])


class Found(NamedTuple):
    identical: list[tuple[int, int]]  # Each a test image, and a training image.
    alike: list[tuple[int, int]]
    blank: list[int]


def find(dataset: Dataset, train: np.ndarray, test: np.ndarray, workers: int) -> Found:
    """Alike are those that were resized, saved again, mirrored or changed in brightness."""
    images = np.union1d(train, test)
    looks = in_threads(
        lambda i: _look(dataset, i)[0], images.tolist(), workers, "Comparing the images"
    )
    records = np.zeros(len(dataset.labels), _RECORD)
    records[images] = np.fromiter(looks, _RECORD, len(images))
    found = Found([], [], images[records["is_blank"][images]].tolist())

    exact = dict(zip(records["exact"][train[::-1]].tolist(), train[::-1].tolist(), strict=True))
    # Hashes that differ in few bits most often share a quarter, so no image meets all the others.
    parts = records["hashes"].copy().view(np.uint16).reshape(-1, 2, _PARTS)
    buckets: dict[tuple[int, int], list[int]] = collections.defaultdict(list)
    for index in train[~records["is_blank"][train]].tolist() if len(test) else ():
        for key in enumerate(parts[index, 0].tolist()):
            if len(buckets[key]) < _MOST_CANDIDATES:
                buckets[key].append(index)
    candidates = []
    for index in test.tolist():
        if (twin := exact.get(int(records["exact"][index]))) is not None:
            found.identical.append((index, twin))
            continue
        keys = (key for own in parts[index].tolist() for key in enumerate(own))
        if near := sorted({other for key in keys for other in buckets.get(key, ())}):
            bits = np.bitwise_count(records["hashes"][near, :1] ^ records["hashes"][index]).min(1)
            candidates += [(index, near[bits.argmin()])] if bits.min() <= _MOST_BITS else []
    for pair in candidates:
        ours, theirs = (_look(dataset, index)[1] for index in pair)
        if max(_correlation(ours, theirs), _correlation(ours[:, ::-1], theirs)) >= _ALIKE:
            found.alike.append(pair)
    return found


def _look(dataset: Dataset, index: int) -> tuple[tuple, np.ndarray]:
    """An image's record, and its grey thumbnail."""
    whole = dataset.read(index, np.asarray).pixels
    exact = hashlib.sha256(whole.tobytes() + str(whole.shape).encode()).digest()
    small = Image.fromarray(whole).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    grey = np.asarray(small.convert("L"), np.float32)
    is_blank = (
        np.asarray(small).std(axis=(0, 1)).max() < _BLANK
        and np.ptp(whole, axis=(0, 1)).max() < _DARK
    )
    # pHash: the signs of the lowest frequencies, as it is and mirrored.
    lowest = scipy.fft.dctn(grey)[:8, :8]
    hashes = np.packbits([lowest > 0, lowest * (-1) ** np.arange(8) > 0]).view(np.uint64)
    return (int.from_bytes(exact[:8]), hashes, is_blank or whole.max() < _DARK), grey


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    a, b = (np.ravel(np.gradient(each)) for each in (first, second))
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-9))
