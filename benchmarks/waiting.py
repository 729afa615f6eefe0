"""What an engineer waits for and stores: `adapt`, `embed`, and a stream of small deliveries.

    python benchmarks/waiting.py time IMAGES [--config.KEY=VALUE ...]
    python benchmarks/waiting.py disk IMAGES
    python benchmarks/waiting.py memory

Each begins with an empty cache. Leave the machine otherwise idle.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from cssl_jax.features.encoder import BATCH_SIZE, joined_features
from cssl_jax.runs.run import Run
from cssl_jax.system import process

DELIVERIES, DELIVERY = 30, 20
TINY = {"encoder.init_from": "", "encoder.name": "vit_small", "encoder.pooling": "class_token"}
TINY |= {"encoder.depths": "6", "encoder.patch_size": "8", "data.image_size": "8"}
TINY |= {"data.mean": "0.5,0.5,0.5", "data.std": "0.25,0.25,0.25"}


def command(*arguments: object) -> tuple[float, float, str]:
    """Its seconds, its peak of resident gigabytes, and what it printed."""
    main, start = [sys.executable, "-m", "cssl_jax.main", *map(str, arguments)], time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(main, stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
        output.seek(0)
        if status:
            sys.exit(output.read())
        return time.monotonic() - start, usage.ru_maxrss / 1e6, output.read()


def times(folder: Path, images: Path, flags: list[str]) -> None:
    run = folder / "run"
    fit, _, text = command(
        "--config=adapt", f"--config.data.path={images}", f"--workdir={run}", *flags
    )
    announced = re.findall(r"should take about (.*) in all", text)[0]
    [task] = Run.open(run).tasks
    passes = 2 * task["train_images"] + task["test_images"]
    rate = forward_rate(Run.open(run))
    print(
        f"adapt took {fit:.0f} s, and announced {announced}. Its {passes:,} forward passes", end=""
    )
    print(f" alone take {passes / rate:.0f} s, which is {passes / rate / fit:.2f} of that.")
    for what, source, out in ("its images", images, "a.npz"), ("a.npz", folder / "a.npz", "b.npz"):
        task_flags = ["--task=start"] if what == "a.npz" else []
        seconds, *_ = command("embed", run, source, f"--out={folder / out}", *task_flags)
        print(f"embed of {what} took {seconds:.1f} s, which is {seconds / fit:.3f} of the fit.")


def forward_rate(run: Run) -> float:
    """Images a second, of the bare network on one batch that is on the device already."""
    model, size = jax.device_put(run.encoder(None).model), run.plan.data.image_size
    views = jax.device_put(np.zeros((1, BATCH_SIZE, size, size, 3), np.float32))
    forward = jax.jit(joined_features)
    ends = [forward(model, views).block_until_ready().size and time.monotonic() for _ in range(16)]
    return BATCH_SIZE / float(np.mean(np.diff(ends)))


def disk(folder: Path, images: Path, flags: list[str]) -> None:
    files = sorted(file for file in images.resolve().rglob("*") if file.is_file())
    chosen = np.random.default_rng(0).permutation(len(files))[: DELIVERIES * DELIVERY]
    for i, place in enumerate(chosen):
        (day := folder / f"inbox/day{i // DELIVERY}").mkdir(parents=True, exist_ok=True)
        (day / f"{i}{files[place].suffix}").symlink_to(files[place])
    given = f"--config.data.path={folder}/inbox", f"--workdir={folder}/run", *flags
    seconds, _, text = command("--config=adapt_stream", *given)
    announced = re.findall(r"should take about (.*) in all", text)[0]
    print(f"{DELIVERIES} deliveries of {DELIVERY} took {seconds:.0f} s. Announced: {announced}.")
    for name in "", "encoders", "transforms":
        size = sum(file.stat().st_size for file in (folder / "run" / name).rglob("*"))
        print(f"run/{name}: {size / 1e6:.0f} MB")


def memory(folder: Path, unused: Path, flags: list[str]) -> None:
    """A random ViT with DINOv2-S's 1,536 joined features, on tiny images of noise."""
    rng, keys = np.random.default_rng(0), [f"--config.{key}={v}" for key, v in TINY.items()]
    for count in 10_000, 100_000:
        (images := folder / f"{count}").mkdir()
        for i in range(count):
            Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(images / f"{i}.bmp")
        run, given = folder / f"run{count}", [f"--config.data.path={images}", *keys, *flags]
        _, fit, _ = command("--config=adapt", f"--workdir={run}", *given)
        _, embed, _ = command("embed", run, images, f"--out={run}.npz")
        print(f"{count:,} images: {fit:.2f} GB in adapt, and {embed:.2f} GB in embed.", flush=True)


if __name__ == "__main__":
    process.keep_freed_memory()  # As the command does.
    studies = {"time": times, "disk": disk, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=studies)
    parser.add_argument("images", type=Path, nargs="?", default=Path())
    arguments, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name:
        cache = f"--config.data.cache_dir={name}/cache"
        studies[arguments.what](Path(name), arguments.images, [cache, *rest])
