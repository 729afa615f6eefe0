"""The package, built and installed outside the checkout."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import tiny

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_has_the_command_the_configs_and_the_digits(tmp_path):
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
    assert tiny.results(tmp_path / "run")["evaluations"]["linear"]["final"] > 60
    assert (tmp_path / "run/report.html").exists()
