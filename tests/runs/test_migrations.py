"""What an engineer stored with format 1. `record_adapting.py` made the archive with its code."""

import csv
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tiny

import cssl_jax
from cssl_jax.runs.run import Run
from cssl_jax.system import storage

ARCHIVE = Path(__file__).parents[1] / "recorded/runs/format-1-4b957e2.zip"
RUNS = ["adapt", "simclr", "stream", "augneg", "constants", "stopped"]
QUERY = "photos/test/class2/1.png"


@pytest.fixture(autouse=True)
def _unpacked(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(ARCHIVE)


def assert_features(run, expected, atol=1e-4):
    found = cssl_jax.load_encoder(f"runs/{run}")(sorted(Path("photos/test").rglob("*.png")))
    np.testing.assert_allclose(found, np.load("expected.npz")[expected], atol=atol)


def assert_finds_the_query(command, run, index):
    command("search", f"runs/{run}", index, QUERY, "--out=found.csv")
    first = next(csv.DictReader(Path("found.csv").read_text().splitlines()))
    assert first["path"] == QUERY and float(first["similarity"]) > 0.99999


@pytest.mark.parametrize("run", RUNS)
def test_a_run_gives_its_features_and_knows_its_index_without_being_changed(run, command):
    before = tiny.contents(Path("runs"))
    assert_features(run, run)
    assert_finds_the_query(command, run, f"{run}.npz")
    assert json.loads(command("status", f"runs/{run}", "--json"))["is_finished"] == (
        run not in ("stopped", "stream")
    )
    assert tiny.contents(Path("runs")) == before


@pytest.mark.parametrize(
    "run", ["stream", *(pytest.param(run, marks=pytest.mark.slow) for run in RUNS[3:])]
)
def test_a_stream_goes_on_as_that_release_did_though_its_first_images_are_gone(run, command):
    scores = tiny.results(Path("runs", run))["evaluations"]["knn"]["accuracy"]
    flags = json.loads(Path("commands.json").read_text())[run]
    # The command that began it, without the keys that have become constants.
    flags = [flag for flag in flags if "objective." not in flag or run != "constants"]
    command(*(flag for flag in flags if "knn_temperature" not in flag))
    assert_features(run, f"{run} continued", atol=2e-3 if run == "augneg" else 1e-4)
    [(name, entry)] = [*tiny.results(Path("runs", run))["evaluations"].items()][:1]
    assert name == "knn" or run == "augneg"
    kept = tiny.results(Path("runs", run))["evaluations"]["knn"]["accuracy"][: len(scores)]
    assert [row[:4] for row in kept] == [row[:4] for row in scores] and len(entry["rows"]) == 6
    assert_finds_the_query(command, run, f"{run}.npz")


def test_a_finished_run_keeps_its_results_and_curves(command):
    for run in map(Path, ["runs/adapt", "runs/simclr"]):
        results, curves = tiny.results(run), Run.open(run).curves()
        assert "has finished" in command("train", f"--workdir={run}")
        assert json.loads((run / "config.json").read_text())["format_version"] == 3
        found = tiny.results(run)
        for also in (entry["also"] for entry in found["evaluations"].values()):
            [[gain]], [[margin]] = also["gain"]["trained"], also["gain_margin"]["trained"]
            assert also.pop("gain_interval")["trained"] == [[[gain - margin, gain + margin]]]
        assert (found, Run.open(run).curves()) == (results | {"format_version": 3}, curves)
        assert_features(run.name, run.name)


@pytest.mark.parametrize("run", RUNS[:2])
def test_the_command_that_began_a_run_still_fits_it_though_the_defaults_have_changed(run, command):
    command(*json.loads(Path("commands.json").read_text())[run])
    plan = Run.open(Path("runs", run)).plan
    assert (plan.strategy_name, plan.train.whiten_from) == ("finetune", "last_block")
    assert_features(run, run)


def test_a_migration_that_is_killed_at_any_write_is_finished_by_the_next(monkeypatch):
    def migrated(name):
        with Run.lock(run := Path("runs", name)):
            return {file.relative_to(run): data for file, data in tiny.contents(run).items()}

    shutil.copytree("runs/stream", "original")
    expected = migrated("stream")
    assert Path("transforms/task-3.safetensors") in expected
    for step in "write_bytes", "move":
        for calls in itertools.count():
            name, count = f"{step}-{calls}", itertools.count()
            shutil.copytree("original", f"runs/{name}")
            with monkeypatch.context() as patch:
                tiny.interrupt(patch, storage, step, lambda *_, n=calls, c=count: next(c) == n)
                try:
                    migrated(name)
                    break
                except KeyboardInterrupt:
                    assert_features(name, "stream")
            assert migrated(name) == expected
        assert calls


def test_an_index_of_a_task_that_was_rolled_back_is_converted_and_updated(command):
    assert_finds_the_query(command, "stream", "set-aside.npz")
    text = command("embed", "runs/stream", "photos/test", "--out=set-aside.npz", "--update")
    assert "Computed 0 rows" in text
    found = np.load("set-aside.npz")["features"]
    np.testing.assert_allclose(found, np.load("expected.npz")["stream"], atol=1e-4)


def test_exports_keep_their_fingerprint_and_serve_as_pretrained_models(command):
    command("export", "runs/adapt", "--out=now.onnx")
    old, new = (onnxruntime.InferenceSession(f"{name}.onnx") for name in ("adapt", "now"))
    metadata = [each.get_modelmeta().custom_metadata_map for each in (old, new)]
    then, now = (json.loads(each.pop("encoder")) for each in metadata)
    assert then.items() <= now.items() and metadata[0] | {"format_version": "3"} == metadata[1]
    images = {"images": np.random.default_rng(0).normal(size=(2, 3, 8, 8)).astype(np.float32)}
    np.testing.assert_allclose(old.run(None, images), new.run(None, images), atol=1e-5)
    for name in "adapt.safetensors", "hub":
        keys = {"encoder.init_from": name, "data.path": "photos", "train.epochs": 0}
        keys |= {"evaluation.methods": "", "evaluation.report": False, "data.fit": "crop"}
        flags = [f"--config.{key}={value}" for key, value in keys.items()]
        command("--config=adapt", f"--workdir=runs/{name}", *flags)
        assert_features(name, "adapt")


@pytest.mark.parametrize("arguments", [["--help"], ["status", "runs/stream"]])
def test_help_and_status_import_no_jax(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "cssl_jax.main", *arguments]
    child = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in child.stderr.splitlines()}
    assert "cssl_jax.errors" in imported and not imported & {"jax", "flax", "matplotlib"}
