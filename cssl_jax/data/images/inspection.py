"""Reads every file once, to learn whether it decodes and to take a digest of its content."""

import concurrent.futures
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from cssl_jax.data.dataset import DataSettings
from cssl_jax.data.images import cache, decode
from cssl_jax.errors import UserError, printable
from cssl_jax.system import console

Item = TypeVar("Item")
Result = TypeVar("Result")
_AT_A_TIME = 1024
_BLOCK = 1 << 24  # A larger file is not held in memory, since its header may refuse it.


def inspect(
    root: Path, paths: Sequence[str], key: str, settings: DataSettings
) -> tuple[np.ndarray, dict[int, str]]:
    """Each file's digest, and by index why a file cannot be used. `key` changes with any file."""
    reasons = {}

    def examine(index: int) -> int:
        try:
            return _digest(root / paths[index])
        except UserError as error:
            reasons[index] = str(error)
            return 0

    def digests_of(indices: Sequence[int]) -> np.ndarray:
        found = in_threads(examine, indices, settings.workers, "Checking the images")
        return np.array(list(found), np.uint64)

    digests = cache.remember(f"{key}-digests", lambda: digests_of(range(len(paths))), settings)
    remembered = [i for i in np.flatnonzero(digests == 0).tolist() if i not in reasons]
    digests[remembered] = digests_of(remembered)  # Their fault may have passed.
    return digests, dict(sorted(reasons.items()))


def in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int, title: str
) -> Iterator[Result]:
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        chunks = (items[start : start + _AT_A_TIME] for start in range(0, len(items), _AT_A_TIME))
        results = (result for chunk in chunks for result in pool.map(function, chunk))
        yield from console.track(results, title, len(items))


def _digest(file: Path) -> int:
    """Never 0, which stands for a file that cannot be used."""
    try:
        with file.open("rb") as stream:
            digest = hashlib.sha256(start := stream.read(_BLOCK))
            decode.verify(start if len(start) < _BLOCK else file, str(file))
            while block := stream.read(_BLOCK):
                digest.update(block)
    except OSError as error:
        raise UserError(f"Cannot open {printable(file)}: {error.strerror or error}.") from error
    return int.from_bytes(digest.digest()[:8]) | 1
