"""Reads every file once, to learn whether it decodes and to take a digest of its content."""

import concurrent.futures
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from cssl_jax.data import cache
from cssl_jax.data.dataset import DataSettings
from cssl_jax.data.decode import decode
from cssl_jax.errors import UserError

_AT_A_TIME = 1024


def inspect(
    root: Path, paths: Sequence[str], key: str, settings: DataSettings
) -> tuple[np.ndarray, dict[int, str]]:
    """Each file's digest, and by index why a file cannot be used. `key` changes with any file."""

    def digest_all() -> np.ndarray:
        digests = np.zeros(len(paths), np.uint64)
        bar = tqdm(None, "Checking the images", len(paths), leave=False, disable=None, delay=2)
        with bar, concurrent.futures.ThreadPoolExecutor(settings.workers) as pool:
            for start in range(0, len(paths), _AT_A_TIME):
                files = [root / path for path in paths[start : start + _AT_A_TIME]]
                for i, (digest, _) in enumerate(pool.map(_examine, files), start):
                    digests[i] = digest
                    bar.update()
        return digests

    digests, faults = cache.remember(f"{key}-digests", digest_all, settings), {}
    for i in np.flatnonzero(digests == 0).tolist():  # Their fault may have passed.
        digests[i], fault = _examine(root / paths[i])
        if fault:
            faults[i] = fault
    return digests, faults


def _examine(file: Path) -> tuple[int, str]:
    try:
        decode(file, 8, str(file))
    except UserError as error:
        return 0, str(error)
    with file.open("rb") as stream:
        digest = hashlib.sha256()
        while block := stream.read(1 << 20):
            digest.update(block)
    return int.from_bytes(digest.digest()[:8]) | 1, ""
