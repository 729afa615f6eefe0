"""Image files that their names tell apart, and what a data set made of them."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from cssl_jax.data.dataset import UNLABELLED
from cssl_jax.data.scenarios import Scenario
from cssl_jax.data.settings import DataSettings
from cssl_jax.runs import stream


def write(root, *names):
    for name in names:
        rng = np.random.default_rng(zlib.crc32(ascii(name).encode()))
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).save(root / name, "PNG")
    return root


def numbered(*folders, count=5):
    return [f"{folder}/{i}.png" for folder in folders for i in range(count)]


def read(path, history=None, **settings):
    scenario = Scenario("stream" if history else "auto")
    return stream.read(
        DataSettings(path=str(path), **settings), scenario, history or stream.History()
    )


def listed(data, root, images=None):
    """Each image's path, class and split."""
    return [
        (
            Path(data.name(i)).relative_to(root).as_posix(),
            None if data.labels[i] == UNLABELLED else data.classes[data.labels[i]],
            "test" if data.is_test[i] else "train",
        )
        for i in (range(len(data.labels)) if images is None else images)
    ]


def told(data):
    return "\n".join(data.notes)
