"""Paths on a disk or in a bucket. Code that takes either keeps to what both kinds can do."""

import os
from pathlib import Path
from typing import Any, cast

from etils import epath

from cssl_jax.errors import UserError, printable
from cssl_jax.system.buckets import BucketPath

# epath would reach a bucket through TensorFlow, where that is installed. Its only switch is this
# variable, which it reads once, on first use. The user's environment is then put back.
if "EPATH_USE_TF" not in os.environ:
    os.environ["EPATH_USE_TF"] = "0"
    epath.Path("/").exists()
    del os.environ["EPATH_USE_TF"]


def is_remote(path: str | os.PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def locate(path: str | os.PathLike) -> Path:
    """What a user's text names: a `pathlib.Path`, or for `gs://` a `BucketPath`."""
    if is_remote(path):
        return cast(Path, BucketPath(path))
    if "://" in os.fspath(path):
        raise UserError(
            f"{printable(path)} cannot be opened. Give a local path, or one that starts gs://."
        )
    return Path(path).expanduser()


def absolute(path: str | os.PathLike) -> Path:
    return locate(path) if is_remote(path) else locate(path).resolve()


def refresh(path: Path) -> None:
    """Before reading what another process may have written since this one last looked."""
    if isinstance(path, BucketPath):
        path.refresh()


def size_and_time(path: Path) -> tuple[int, int]:
    """Two numbers that change when the file does."""
    status: Any = path.stat()
    if is_remote(path):
        return status.length, status.mtime
    return status.st_size, status.st_mtime_ns
