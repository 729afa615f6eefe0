"""Reads every file once, to learn whether and how it decodes, and to take a digest of it."""

import concurrent.futures
import hashlib
import io
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from cssl_jax.data.dataset import DataSettings, digest
from cssl_jax.data.images import cache, decode
from cssl_jax.data.images.pixels import Reading
from cssl_jax.errors import UserError, printable
from cssl_jax.system import console

Item = TypeVar("Item")
Result = TypeVar("Result")
_RECORD = np.dtype([("digest", np.uint64), ("remarks", np.uint8), ("extent", np.float64, 3)])
_AT_A_TIME = 1024
_BLOCK = 1 << 24  # A larger file is not held in memory, since its header may refuse it.


class Survey(NamedTuple):
    """What is known of each image."""

    digests: np.ndarray  # 0 for one that cannot be used.
    remarks: np.ndarray  # Of `Remark`.
    extents: np.ndarray  # Of `Extent`.
    faults: dict[int, str]


def inspect(
    content: Callable[[int], Path | bytes],
    name: Callable[[int], str],
    count: int,
    key: str,
    settings: DataSettings,
) -> Survey:
    """`content` gives an image's file or bytes, by its index. `key` changes with any of them."""
    reasons, reading = {}, Reading.of(settings)

    def examine(index: int) -> tuple:
        try:
            return _examined(content(index), name(index), reading)
        except UserError as error:
            reasons[index] = str(error)
            return 0, 0, (math.nan,) * 3

    def records(indices: Sequence[int]) -> np.ndarray:
        found = in_threads(examine, indices, settings.workers, "Checking the images")
        return np.fromiter(found, _RECORD, len(indices))

    key = digest([key, repr((reading.bands, reading.is_first_release))])
    found = cache.remember(f"{key}-survey", lambda: records(range(count)), settings)
    remembered = [i for i in np.flatnonzero(found["digest"] == 0).tolist() if i not in reasons]
    found[remembered] = records(remembered)  # Their fault may have passed.
    return Survey(found["digest"], found["remarks"], found["extent"], dict(sorted(reasons.items())))


def in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int, title: str
) -> Iterator[Result]:
    with concurrent.futures.ThreadPoolExecutor(workers) as pool:
        chunks = (items[start : start + _AT_A_TIME] for start in range(0, len(items), _AT_A_TIME))
        results = (result for chunk in chunks for result in pool.map(function, chunk))
        yield from console.track(results, title, len(items))


def _examined(file: Path | bytes, name: str, reading: Reading) -> tuple:
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
            total = hashlib.sha256(start := stream.read(_BLOCK))
            found = decode.verify(start if len(start) < _BLOCK else file, name, reading)
            while block := stream.read(_BLOCK):
                total.update(block)
    except OSError as error:
        is_link = isinstance(error, FileNotFoundError) and Path(name).is_symlink()
        reason = "it is a link that leads nowhere" if is_link else error.strerror or error
        raise UserError(f"Cannot open {printable(name)}: {reason}.") from error
    return int.from_bytes(total.digest()[:8]) | 1, found.remarks, found.extent
