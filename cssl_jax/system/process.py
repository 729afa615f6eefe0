"""What the command sets up in its own process. The Python API leaves a user's process alone."""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path

import jax
from PIL import Image

_COMPILED_BYTES = 10**9


def quieten_pillow() -> None:
    """It warns of damaged metadata, which a viewer passes over, and of sizes below our limit."""
    warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|JpegImagePlugin)")
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def keep_compiled_code(cache: Path) -> None:
    """Turns on JAX's compilation cache, unless the user has.

    Machines may share the directory, so each set of the processor's instructions has a folder.
    """
    info = Path("/proc/cpuinfo")
    lines = info.read_bytes().splitlines() if info.exists() else []
    flags = next((line for line in lines if line.startswith((b"flags", b"Features"))), b"")
    folder = cache / "compiled" / hashlib.sha256(flags + b"\n").hexdigest()[:16]
    if jax.config.jax_compilation_cache_dir is None:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
                jax.config.update("jax_compilation_cache_max_size", _COMPILED_BYTES)
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
                _remove_damaged_code(folder)


def _remove_damaged_code(folder: Path) -> None:
    """JAX writes an entry in place and never replaces one, so it would warn of it for ever.

    Unpacking all would be slow, so only those changed or used since the last look are unpacked.
    """
    stamp, decompress = folder / ".checked", _decompressor()
    checked = stamp.stat().st_mtime if stamp.exists() else 0
    for entry in folder.glob("*-cache"):
        used = entry.with_name(f"{entry.name.removesuffix('-cache')}-atime")
        try:
            if max(entry.stat().st_ctime, used.stat().st_mtime) >= checked:
                decompress(entry.read_bytes())
        except Exception:  # The decompressors' errors have no common base.
            with contextlib.suppress(OSError):
                entry.unlink()
                used.unlink()
    stamp.touch()


def _decompressor() -> Callable[[bytes], bytes]:
    """The one that JAX chooses."""
    for name in "compression.zstd", "zstandard":
        with contextlib.suppress(ImportError):
            return importlib.import_module(name).decompress
    return zlib.decompress


def leave_accelerator() -> None:
    """For a command that needs none. Opening it would claim it, or most of its memory."""
    jax.config.update("jax_platforms", "cpu")


def share_accelerator() -> None:
    """Takes memory as it is needed, and not three quarters at once, so that training can go on."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def keep_freed_memory() -> None:
    """Otherwise glibc returns a step's buffers to the system, and the next step faults them in.

    To be called before JAX starts its threads. It leaves a machine with an accelerator alone.
    """
    has_plugin = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    if has_plugin and jax.config.jax_platforms != "cpu":
        return
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, -1)  # M_TRIM_THRESHOLD
        mallopt(-8, 1)  # M_ARENA_MAX: only the main arena can hold a large block.
