"""The time and peak memory of `search`, `suggest` and `classify`, on up to a million stored rows.

    python benchmarks/searching.py RUN IMAGES

IMAGES is a few dozen images in class folders. They are the queries and the examples, and the stored
rows are their features with noise added.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from cssl_jax.features import index
from cssl_jax.runs.run import Run


def main(run: str, images: str) -> None:
    encoder, rng = Run.open(Path(run)).select(None).encoder, np.random.default_rng(0)
    features = encoder(sorted(Path(images).glob("*/*")))
    with tempfile.TemporaryDirectory() as folder:
        for count in 10_000, 100_000, 1_000_000:
            parts = (rng.choice(features, 1000) for _ in range(count // 1000))
            rows = (x + features.std() * rng.standard_normal(x.shape, np.float32) for x in parts)
            names, file = [f"photos/{i}.jpg" for i in range(count)], Path(folder, "index.npz")
            index.write(file, encoder, rows, names, np.zeros(count, np.uint64))
            given = {"search": [images], "suggest": [], "classify": [f"--examples={images}"]}
            for name, flags in given.items():
                command = [name, run, str(file), *flags, f"--out={folder}/{name}{count}.csv"]
                began, line = time.perf_counter(), [sys.executable, "-m", "cssl_jax.main", *command]
                child = subprocess.Popen(line, stdout=subprocess.DEVNULL)
                _, status, usage = os.wait4(child.pid, 0)
                spent = f"{time.perf_counter() - began:.0f} s, {usage.ru_maxrss / 1e6:.2f} GB"
                print(f"{name}, {count:,} rows: {'failed' if status else spent}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
