"""The package, built and installed outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import tiny

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_has_the_command_the_configs_the_digits_and_the_templates(tmp_path):
    def run(*arguments, **options):
        return subprocess.run(arguments, check=True, capture_output=True, text=True, **options)

    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    [wheel], target = tmp_path.glob("*.whl"), tmp_path / "installed"
    run(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "-t", target, wheel)
    # With -S the dependencies are found, but not the link to the checkout that lies among them.
    path = [str(target), sysconfig.get_path("purelib"), os.environ["PYTHONPATH"]]
    command = [sys.executable, "-S", target / "bin/cssl-jax", "train", "--config=demo"]
    flags = ["--config.train.epochs=1", "--config.scenario.held_out=4", "--workdir=run"]
    run(*command, *flags, cwd=tmp_path, env=os.environ | {"PYTHONPATH": os.pathsep.join(path)})
    results, encoders, _ = tiny.outcome(tmp_path / "run")
    assert [(t["name"], t["train_images"]) for t in results["tasks"]][::4] == [
        ("0, 1", 800),
        ("8, 9", 800),
    ]
    start, trained = (encoders[f"{n}.safetensors"]["conv1.weight"] for n in ("untrained", "task-0"))
    assert (start != trained).all()
    assert "Nearest neighbours</h3>" in (tmp_path / "run/report.html").read_text()
    [entry] = json.loads((tmp_path / "run/provenance.json").read_text())["entries"]
    assert entry["commit"] is None  # The checkout's code would have found its commit.
