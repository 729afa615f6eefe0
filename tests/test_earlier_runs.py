"""Runs that earlier releases stored still open and resume. `record_runs.py` makes the archives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny

import cssl_jax
from cssl_jax.run_directory import RunDirectory

ARCHIVES = sorted((Path(__file__).parent / "data/runs").glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem)
def _unpacked(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("_unpacked")
@pytest.mark.parametrize(
    "methods", ["moco,augneg", pytest.param("supervised,der", marks=pytest.mark.slow)]
)
def test_an_interrupted_run_ends_as_the_finished_one_did(methods, command):
    output = command(*json.loads(Path(methods, "flags.json").read_text()))
    assert "Resuming task 1 at step 4 of 6" in output
    resumed, finished = Path(methods, "interrupted"), Path(methods, "finished")
    ours, theirs = tiny.last_state(resumed), tiny.last_state(finished)
    for name in theirs:  # Another processor or JAX rounds differently.
        np.testing.assert_allclose(ours[name], theirs[name], 1e-3, 1e-3, err_msg=name)
    assert list(RunDirectory(resumed).curves()["loss"]) == [1, 6, 7, 12]


@pytest.mark.usefixtures("_unpacked")
def test_a_finished_run_opens_whole(command):
    run = Path("moco,augneg/finished")
    stored = tiny.results(run)["evaluations"]
    assert f"Final accuracy {stored['linear']['final']:.1f}" in command("evaluate", run)
    (run / "results.json").unlink()
    command("evaluate", run)
    assert tiny.results(run)["evaluations"]["knn"] == stored["knn"]
    assert cssl_jax.load_encoder(run, 0)(["photos/test/class0/0.png"]).shape == (1, 6)


def test_there_is_an_archive():
    assert ARCHIVES[0].name == "format-1.zip"
