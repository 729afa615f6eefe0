"""Whether the time per step and the resident memory grow with the tasks, or with the data.

    python benchmarks/growth.py tasks [--config=folder:supervised,der]
    python benchmarks/growth.py images

It trains a small model on folders of noise. Times are medians, and comparable only within a run.
"""

import argparse
import collections
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import cssl_jax
from cssl_jax.system import console, process
from cssl_jax.training.monitor import Monitor

_BATCH = 32


def write_images(folder: Path, classes: int, each: int) -> None:
    rng = np.random.default_rng(0)
    for label in range(classes):
        (own := folder / str(label)).mkdir(parents=True)
        for i in range(each):
            Image.fromarray(rng.integers(0, 256, (64, 64, 3), np.uint8)).save(own / f"{i}.jpg")


def measure(name: str, tasks: int, images: int, steps: int) -> list[tuple[float, float]]:
    """For each task: the median milliseconds per step, and the resident megabytes at its end."""
    process.keep_freed_memory()  # As the command does.
    times, resident, advance = collections.defaultdict(list), {}, Monitor.advance
    per_epoch = images * 4 // 5 // tasks // _BATCH
    epochs = max(1, steps // per_epoch)

    def timed(monitor: Monitor) -> None:
        task = monitor.run_step // (per_epoch * epochs)
        times[task].append(time.perf_counter())
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident[task] = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
        advance(monitor)

    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder, "images"), 2 * tasks, images // tasks // 2)
        config = cssl_jax.load_config(name)
        config.data.update(path=f"{folder}/images", cache_dir=f"{folder}/cache", image_size=16)
        config.encoder.depths = (1,)
        config.scenario.num_tasks = tasks
        config.train.update(batch_size=_BATCH, epochs=epochs)
        # Scoring reads a task's images first, so even its one epoch finds them in the cache.
        config.evaluation.update(methods=("knn",), scope="per_task", tasks=(0, 1), report=False)
        with mock.patch.object(Monitor, "advance", timed), mock.patch.object(console, "show"):
            cssl_jax.run(config, f"{folder}/run")
    return [(1e3 * statistics.median(np.diff(times[i])), resident[i]) for i in range(tasks)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("tasks", "images"))
    parser.add_argument("--config", default="folder:moco,augneg")
    arguments = parser.parse_args()
    if arguments.what == "tasks":
        found = measure(arguments.config, tasks=50, images=8000, steps=24)
        rows = {f"task {i}": found[i] for i in (1, 10, 20, 30, 40, 49)}
    else:
        rows = {}
        for count in 5000, 50000:  # A process each, so that neither has the other's memory.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows[f"{count:,} images"] = pool.apply(measure, (arguments.config, 2, count, 625))[
                    1
                ]
    first_time, first_memory = next(iter(rows.values()))
    for label, (ms, memory) in rows.items():
        print(
            f"{label}: {ms:.1f} ms a step ({ms / first_time:.2f}×), "
            f"{memory:.0f} MB ({memory / first_memory:.2f}×)"
        )
