"""Checks cssl-jax on a GPU, and writes what it finds to OUT/results.json.

It stops after --minutes, with the status 75, and the same command goes on from there. The status is
0 once every part has passed, and 1 if one has failed. That one is tried again by the next call.
"""

import argparse
import contextlib
import datetime
import json
import math
import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

from cssl_jax.errors import nearest, printable
from cssl_jax.system import storage

from .parts import GROUPS, ROOT, Part, Setting

UNFINISHED = 75
_DEVICE = "import jax; device = jax.devices()[0]; print(device.platform, device.device_kind)"


def main() -> int:
    parser = argparse.ArgumentParser("launch/gpu-check.sh", description=__doc__)
    parser.add_argument("--out", required=True, type=Path, help="a folder for the runs and results")
    parser.add_argument("--cifar20", type=Path, help="train/<class>/ and test/<class>/, at 32 px")
    parser.add_argument("--photos", type=Path, help="the same layout, with larger images")
    parser.add_argument("--only", help=f"some of {', '.join(GROUPS)}")
    parser.add_argument("--minutes", type=float, default=9, help="0 for no limit (default: 9)")
    parser.add_argument("--tiny", action="store_true", help="one tiny part of each kind, anywhere")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Ends the part too.
    data = {"cifar20": given.cifar20, "photos": given.photos}
    chosen = given.only.split(",") if given.only else [g for g in GROUPS if data.get(g, True)]
    for group in chosen:
        if group not in GROUPS:
            parser.error(f"There is no group {group!r}. Did you mean {nearest(group, GROUPS)}?")
        if group in data and not (data[group] and data[group].is_dir()):
            parser.error(f"The group {group} needs a folder of images. Give it as --{group}.")
    for group in (group for group in data if not (given.only or data[group])):
        print(f"The group {group} is left out, for want of --{group}.")

    # In a process of its own, since JAX would keep the GPU's memory from the parts.
    device = subprocess.check_output([sys.executable, "-c", _DEVICE], text=True).strip()
    if not (device.startswith("gpu") or given.tiny):
        parser.error(f"JAX finds no GPU, only {device}. Install jax[cuda12], or give --tiny.")
    folders = (path and path.resolve() for path in (given.out, *data.values()))
    setting = Setting(*folders, tiny=given.tiny)  # type: ignore[misc]
    header = {"device": device, "tiny": given.tiny, "jax": metadata.version("jax")}
    file = setting.out / "results.json"
    results = json.loads(file.read_bytes()) if file.exists() else header | {"parts": {}}
    if any(results.get(key) != value for key, value in header.items()):
        parser.error(f"{printable(file)} is of another device, JAX or size. Choose another --out.")
    parts = [part for group in chosen for part in GROUPS[group](setting)]
    return run_all(parts, results, file, 60 * given.minutes or math.inf)


def run_all(parts: list[Part], results: dict[str, Any], file: Path, seconds: float) -> int:
    done, end = results["parts"], time.monotonic() + seconds
    waiting = [part for part in parts if not done.get(part.name, {}).get("passed")]
    waiting.sort(key=lambda part: part.name in done)  # Failures must not hold up the rest.
    for part in waiting:
        log, start = file.parent / "logs" / f"{part.name}.log", time.monotonic()
        status = _run(part, log, end - start)
        if status is None and (part.resumes or part is not waiting[0]):
            if part.name in done and not part.resumes:  # Only failures are left.
                break
            print(f"The time is up, in {part.name}. The same command goes on.")
            return UNFINISHED
        passed = status in part.passes
        done[part.name] = {"passed": passed, "status": "out of time" if status is None else status}
        done[part.name] |= {"date": str(datetime.date.today()), **(part.read() if passed else {})}
        storage.write_bytes(file, f"{json.dumps(results, indent=1)}\n".encode())
        verdict = "passed" if passed else f"FAILED, see {printable(log)}"
        verdict = "out of time, so give --minutes=0" if status is None else verdict
        print(f"{part.name}: {verdict} ({time.monotonic() - start:.0f} s)", flush=True)
    failed = sum(not done[part.name]["passed"] for part in parts)
    print(f"{len(parts) - failed} of {len(parts)} parts passed. See {printable(file)}.")
    return int(failed > 0)


def _run(part: Part, log: Path, seconds: float) -> int | None:
    """The exit status, or None if the time ran out."""
    if seconds <= 0:
        return None
    log.parent.mkdir(parents=True, exist_ok=True)
    options: dict[str, Any] = {"cwd": ROOT, "env": os.environ | part.environment}
    with (
        log.open("ab") as file,
        subprocess.Popen(part.command, stdout=file, stderr=file, process_group=0, **options) as job,
    ):
        try:
            return job.wait(None if math.isinf(seconds) else seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:  # Also on Ctrl-C, and with any processes of its own. A run saves its state first.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(main())
