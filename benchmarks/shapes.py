"""Compares three ways to make an image square, by `adapt`'s scores on validation images.

    python benchmarks/shapes.py DATA [--out=runs/shapes]

DATA is as for adapting.py. `everyday` has photographs of ordinary shape. A strip is three times as
wide as high, with one of those photographs in a random third and satellite tiles in the others.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
from adapting import PROBES, heading, row, stored, train
from PIL import Image, ImageOps

SIDE = 128
WAYS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "crop": lambda image: ImageOps.fit(image, (SIDE, SIDE)),
    "stretch": lambda image: image.resize((SIDE, SIDE)),
    "pad": lambda image: ImageOps.pad(image, (SIDE, SIDE), color=(124, 116, 104)),
}
KEYS = {"data.image_size": 112, "evaluation.report": False, "guard.mode": "off"}
KEYS |= {"train.whiten_from": "last_block"}
KEYS |= {"data.test_fraction": 0, "evaluation.split": "validation"}


def strip(image: Image.Image, tiles: list[Path], rng: np.random.Generator) -> Image.Image:
    parts = [image, *(Image.open(tiles[i]) for i in rng.integers(len(tiles), size=2))]
    squares = [np.asarray(WAYS["crop"](part.convert("RGB"))) for part in parts]
    return Image.fromarray(np.hstack([squares[i] for i in rng.permutation(3)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/shapes"))
    arguments = parser.parse_args()
    photos = sorted(arguments.data.glob("everyday/train/*/*"))
    tiles = sorted(arguments.data.glob("eurosat/train/*/*"))
    heading("k-NN", "Five-shot", "Linear")
    for kind in "photographs", "strips":
        for way, square in WAYS.items():
            folder, rng = arguments.out / f"{kind}-{way}-images", np.random.default_rng(0)
            for photo in [] if folder.exists() else photos:
                image = Image.open(photo).convert("RGB")
                image = strip(image, tiles, rng) if kind == "strips" else image
                (folder / photo.parent.name).mkdir(parents=True, exist_ok=True)
                square(image).save(folder / photo.parent.name / f"{photo.stem}.png")
            keys = KEYS | {"evaluation.validation_fraction": 0.5}
            run = train("adapt", folder, arguments.out / f"{kind}-{way}", keys)
            cells = (
                f"{stored(run, True, [name])} → {stored(run, False, [name])}" for name in PROBES
            )
            row(f"{kind}, {way}", *cells)


if __name__ == "__main__":
    main()
