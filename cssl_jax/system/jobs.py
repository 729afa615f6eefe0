"""Runs commands side by side, each on its own share of the GPUs or cores."""

import os
import subprocess
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cssl_jax.errors import UserError
from cssl_jax.system import accelerators

_MOST_ON_CPU = 8  # Each run takes a few GB.


class Share(NamedTuple):
    gpus: list[str]
    cores: list[int]  # Empty for any.


def shares(jobs: int | None, runs: int) -> list[Share]:
    """By default one for each GPU, or without any for each core."""
    gpus = accelerators.gpus()
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    has_tpu = any(Path("/dev").glob("accel[0-9]*")) or any(Path("/dev/vfio").glob("[0-9]*"))
    most = len(gpus) or (1 if has_tpu else len(cores) or os.cpu_count() or 1)
    if jobs is not None and not 1 <= jobs <= most:
        raise UserError(f"--jobs is {jobs}, but this machine has room for 1 to {most} at a time.")
    count = min(jobs or len(gpus) or min(most, _MOST_ON_CPU), runs)
    if count == 1:
        return [Share([], [])]
    each = len(gpus) // count  # Alike, so that a batch that suits one run suits all.
    own_cores = np.array_split(cores if len(cores) >= count else [], count)
    return [Share(gpus[i * each : (i + 1) * each], own.tolist()) for i, own in enumerate(own_cores)]


def run(
    commands: Sequence[Sequence[str]], logs: Sequence[Path], shares: Sequence[Share]
) -> Generator[tuple[int, int]]:
    """Each command's index and exit status, as it ends. Closing this stops them, and waits."""
    free, waiting = list(shares), list(enumerate(commands))
    running: dict[subprocess.Popen, tuple[int, Share]] = {}
    try:
        while waiting or running:
            while waiting and free:
                (index, command), share = waiting.pop(0), free.pop(0)
                running[_start(command, logs[index], share)] = index, share
            for process in [each for each in running if each.poll() is not None]:
                index, share = running.pop(process)
                free.append(share)
                yield index, process.returncode
            time.sleep(0.1)
    finally:
        for process in running:
            process.terminate()  # It saves its state first.
        for process in running:
            process.wait()


def _start(command: Sequence[str], log: Path, share: Share) -> subprocess.Popen:
    own = {"CUDA_VISIBLE_DEVICES": ",".join(share.gpus)} if share.gpus else {}
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=os.environ | own
        )
    if share.cores:  # Long before it starts the threads that inherit this.
        os.sched_setaffinity(process.pid, share.cores)
    return process
