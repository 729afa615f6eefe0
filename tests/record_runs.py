"""Records a finished and an interrupted run, which every later release must open and resume.

    python tests/record_runs.py tests/data/runs/NAME.zip

Add an archive when a stored format changes. Never replace one.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import tiny

from cssl_jax import main
from cssl_jax.monitor import Monitor

METHODS = ("moco,augneg", "supervised,der")


def record(methods):
    def flags(name):
        changes = {"checkpoint.every_steps": 2, "data.cache_gb": 0}
        return tiny.flags("photos", f"{methods}/{name}", methods, changes)

    def advance(monitor):
        monitor.run_step += 1
        if monitor.run_step == 11:
            raise KeyboardInterrupt

    assert main.main(flags("finished")) == 0
    with mock.patch.object(Monitor, "advance", advance):
        assert main.main(flags("interrupted")) == 130
    Path(methods, "flags.json").write_text(json.dumps(flags("interrupted")))
    for file in Path(methods).glob("*/config.json"):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    for file in Path(methods).glob("*/checkpoints/*/state/commit_success.txt"):
        file.write_bytes(b"")  # It names the temporary directory. 0 is the checksum of nothing.
        record = json.loads((place := file.parents[1] / "position/metadata").read_text())
        record["files"]["state/commit_success.txt"] = 0
        place.write_text(json.dumps(record))


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    assert not archive.exists()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tiny.write_folders(Path("photos"))
        for each in METHODS:
            record(each)
        shutil.make_archive(str(archive.with_suffix("")), "zip")
