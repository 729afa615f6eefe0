"""Has TFDS download and prepare a data set.

That takes TensorFlow, so it runs in a process of its own, which cannot hold the accelerator.
"""

import contextlib
import importlib.util
import logging
import os
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import filelock

from cssl_jax.errors import UserError, nearest, printable

log = logging.getLogger(__name__)

# Where we prepare, below TFDS's own directory: a copy there as TFRecords would stand in the way.
SUBFOLDER = "array_record"
_PATIENCE_SECONDS = 8


def home() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def prepare(name: str, download: bool) -> Path:
    """The directory of the prepared data set, or an error that says why there is none."""
    builder = _builder(name)
    if builder.is_prepared():
        return Path(builder.data_dir)
    manual = home() / "downloads" / "manual"
    needed = {
        url: info.filename or url.rpartition("/")[2]
        for url, info in (builder.url_infos or {}).items()
    }
    absent = [url for url, filename in needed.items() if not (manual / filename).exists()]
    if absent and builder.MANUAL_DOWNLOAD_INSTRUCTIONS:
        files = ", ".join(needed[url] for url in absent)
        raise UserError(
            f"TFDS cannot download {name} itself: it needs {files} in {printable(manual)}."
        )
    if absent or not needed:
        if not download:
            raise UserError(f"{name} is not in {printable(home())}, and data.download is False.")
        if absent and (reason := _why_unreachable(absent[0])):
            raise UserError(
                f"{name} is not in {printable(home())}, and {absent[0]} is out of reach ({reason})."
            )
    if importlib.util.find_spec("tensorflow") is None:
        raise UserError(
            f"TFDS needs TensorFlow to prepare {name}. "
            "In the checkout, run: pip install -e '.[download]'"
        )
    log.info("Preparing %s in %s. This happens once.", name, printable(builder.data_dir))
    quiet = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "TF_CPP_MIN_LOG_LEVEL": "3"}
    home().mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # A job's processes take turns, and the first does it.
            held.enter_context(filelock.FileLock(home() / ".cssl-jax.lock", fallback_to_soft=False))
        child = subprocess.run([sys.executable, "-m", __name__, name], env=os.environ | quiet)
    if child.returncode:
        raise UserError(f"TFDS could not prepare {name}, for the reason above. Run again to retry.")
    return Path(builder.data_dir)


def _builder(name: str) -> Any:
    import tensorflow_datasets as tfds  # Slow to import.

    family = name.partition("/")[0].partition(":")[0]
    # Checked here, since TFDS would look for an unknown name online.
    if family not in (known := tfds.list_builders(with_community_datasets=False)):
        guess = nearest(family, ["folder", "digits", "imagenet", "imagenet100", *known])
        raise UserError(f"There is no data set {name!r}. Did you mean {guess}?")
    try:
        return tfds.builder(name, data_dir=home() / SUBFOLDER, file_format="array_record")
    except (ValueError, AssertionError) as error:
        raise UserError(f"TFDS has no {name!r}: {str(error).splitlines()[0]}") from error


def _why_unreachable(url: str) -> str | None:
    """Asks once, and briefly. TFDS itself would retry for minutes."""
    reason: list[str | None] = [f"no answer in {_PATIENCE_SECONDS} seconds"]

    def ask() -> None:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD")).close()
            reason[0] = None
        except urllib.error.HTTPError:
            reason[0] = None  # The server is there. Some refuse only this kind of request.
        except OSError as error:
            reason[0] = str(getattr(error, "reason", error))

    # A thread, because a socket's timeout does not cover looking the name up.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    return reason[0]


if __name__ == "__main__":
    try:
        _builder(sys.argv[1]).download_and_prepare(download_dir=home() / "downloads")
    except Exception as failure:
        sys.exit(f"{type(failure).__name__}: {failure}")
