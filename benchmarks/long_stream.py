"""Times the command that takes task 60 of `adapt_stream`, against the one that takes task 6.

    python benchmarks/long_stream.py [--config.KEY=VALUE ...]

Each task has 100 made-up images in four classes, and no folder is ever deleted. The encoder is a
tiny random ResNet, so that the work on a task's own images hides nothing.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

LENGTHS, ROUNDS = (6, 60), 3
TINY = {"encoder.init_from": "", "encoder.name": "resnet18", "encoder.pooling": "mean"}
TINY |= {"encoder.depths": "1,1", "encoder.width": "16", "data.image_size": "32"}
TINY |= {"data.mean": "0.5,0.5,0.5", "data.std": "0.25,0.25,0.25"}
KEYS = [f"--config.{key}={value}" for key, value in TINY.items()]


def deliver(inbox: Path, task: int, seed: int = 0) -> None:
    rng = np.random.default_rng([task, seed])
    for label in range(4):
        (folder := inbox / f"day{task}" / f"class{label}").mkdir(parents=True)
        pattern = np.random.default_rng(label).uniform(60, 190, (4, 4, 3))
        for i in range(25):
            pixels = (pattern + rng.normal(0, 40, pattern.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((32, 32)).save(folder / f"{i}.png")


def command(*arguments: object) -> str:
    main = [sys.executable, "-m", "cssl_jax.main", *map(str, arguments)]
    done = subprocess.run(main, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode not in (0, 3):
        sys.exit(done.stdout)
    return done.stdout


def measure(folder: Path) -> None:
    seconds: dict[int, list[float]] = {length: [] for length in LENGTHS}
    for length in LENGTHS:
        for task in range(length - 1):
            deliver(folder / f"inbox{length}", task)
        flags = f"--config.data.path={folder}/inbox{length}", f"--config.data.cache_dir={folder}"
        flags += (f"--workdir={folder}/run{length}", *KEYS, *sys.argv[1:])  # type: ignore[assignment]
        text = command("--config=adapt_stream", *flags)
        print(f"{length - 1} tasks at once print {len(text.splitlines())} lines.", flush=True)
    for seed in range(ROUNDS):  # In turns, and with new images each time.
        for length in LENGTHS:
            inbox, run = folder / f"inbox{length}", folder / f"run{length}"
            deliver(inbox, length - 1, seed)
            start = time.perf_counter()
            lines = len(command("train", f"--workdir={run}").splitlines())
            seconds[length].append(time.perf_counter() - start)
            size = (run / "report.html").stat().st_size / 1e6
            print(
                f"Task {length}: {seconds[length][-1]:.1f} s, {lines} lines, {size:.2f} MB report."
            )
            command("rollback", run, f"--to={length - 2}")
            shutil.rmtree(inbox / f"day{length - 1}")
    first, last = map(statistics.median, seconds.values())
    print(f"Task {LENGTHS[1]} costs {last / first:.2f} times task {LENGTHS[0]}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        measure(Path(name))
