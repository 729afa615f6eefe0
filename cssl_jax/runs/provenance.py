"""What a run was trained with: versions, devices, the code's commit and the data."""

import contextlib
import datetime
import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from cssl_jax.data.dataset import digest
from cssl_jax.errors import UserError
from cssl_jax.ops import parallel
from cssl_jax.system import formats
from cssl_jax.system.shared_folder import SharedFolder

_PACKAGES = ["cssl-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy"]
_PACKAGES += ["scipy", "pillow", "tensorflow-datasets"]


def record_start(files: SharedFolder, record: formats.StartRecord | None) -> None:
    files.write_json(formats.PROVENANCE, _stored(files) | {"start": record})


def start(files: SharedFolder) -> formats.StartRecord | None:
    """None for a run from scratch, and for one of the first release."""
    with contextlib.suppress(UserError):  # It is damaged.
        return _stored(files).get("start")
    return None


def record(files: SharedFolder, tasks: list[formats.TaskRecord], run_step: int) -> None:
    """Adds an entry for the training from `run_step` on, unless the last entry still holds."""
    devices, hosts = parallel.devices(), jax.process_count()
    now = {
        "versions": {"python": platform.python_version(), **_versions()},
        "devices": {"kind": devices[0].device_kind, "count": len(devices), "hosts": hosts},
        "commit": _commit(),
        "data": digest(task["fingerprint"] for task in tasks),
    }
    entries = (stored := _stored(files))["entries"]
    if not entries or any(entries[-1].get(key) != value for key, value in now.items()):
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        entries.append({"from_step": run_step, "time": time, **now})
    files.write_json(formats.PROVENANCE, stored)  # Always: hosts may differ.


def precision(files: SharedFolder) -> str | None:
    """What `auto` came to on the devices that the run last trained on."""
    with contextlib.suppress(UserError, IndexError):  # It is damaged or missing.
        return (
            "float32" if _stored(files)["entries"][-1]["devices"]["kind"] == "cpu" else "bfloat16"
        )
    return None


def _stored(files: SharedFolder) -> dict[str, Any]:
    stored = files.read_json(formats.PROVENANCE) if files.has(formats.PROVENANCE) else {}
    return {"entries": []} | {key: stored[key] for key in ("entries", "start") if key in stored}


def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _commit() -> Any:
    """Of a checkout, marked where it has changes, or the one that pip installed from."""
    root = Path(__file__).parents[2]
    with contextlib.suppress(OSError, subprocess.SubprocessError, ImportError, KeyError):
        if (root / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            output = subprocess.check_output(command, cwd=root, stderr=subprocess.PIPE)
            return output.decode().strip()
        source = metadata.distribution("cssl-jax").read_text("direct_url.json")
        return json.loads(source or "{}")["vcs_info"]["commit_id"]
    return None
