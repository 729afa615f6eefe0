"""The inputs that both PyTorch and the tests are given."""

import itertools
import zlib

import numpy as np

BOXES = [(0, 0, 32, 32), (3, 5, 27, 20), (20, 0, 9, 11), (7, 16, 16, 16)]
SIGMAS = [0.1, 0.8, 2.0]
SHAPES = [(336, 336), (300, 500), (900, 100)]  # Height and width.
_FACTORS = itertools.cycle([(1.4, 0.6, 1.2, 0.1), (0.7, 1.8, 0.3, -0.2)])
JITTERS = list(zip(_FACTORS, itertools.permutations(range(4)), strict=False))


def image():
    """[3, 32, 32]: ramps of colour with noise, and a grey, a black and a white square."""
    y, x = np.mgrid[:32, :32] / 31
    pixels = np.stack([x, y, abs(x - y)]) + np.random.RandomState(0).normal(0, 0.1, (3, 32, 32))
    for i, value in enumerate([0.4, 0, 1]):
        pixels[:, 4:8, 8 * i : 8 * i + 4] = value
    return pixels.clip(0, 1).astype(np.float32)


def summary(views):
    """Numbers for each of [view, 3, 16, 16] that between them notice every operation."""
    across = np.diff(views, axis=-1)
    each = [*views.swapaxes(0, 1), views.std(axis=1), abs(across), across[:, 0], views**2]
    return np.stack([x.reshape(len(views), -1).mean(axis=1) for x in each], axis=1)


def resnet_input():
    return np.random.RandomState(0).normal(size=(2, 3, 36, 36, 3))


def weights(name, shape):
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    if len(shape) == 1:
        return rng.uniform(0.5, 1.5, shape) - name.endswith(("bias", "mean"))
    return rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)


def transformer_input():
    return np.random.RandomState(0).normal(size=(1, 3, 32, 32, 3))


def hidden_squares():
    """[image, square]: three quarters of 4 × 4."""
    return np.random.RandomState(0).rand(3, 16).argsort(axis=1) < 12
