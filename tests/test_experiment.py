"""The command, from its flags to what it leaves in a run's directory."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file
from stored_runs import knn_accuracy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cssl_jax.runs import preflight
from cssl_jax.training.step import TrainStep


def test_results_have_the_documented_form(finished):
    results = tiny.results(finished)
    assert results["format_version"] == 3
    counts = {"train_images": 24, "test_images": 8, "held_out": False}
    assert results["tasks"] == [{"name": n, **counts} for n in ("class0, class1", "class2, class3")]
    assert list(results["evaluations"]) == ["linear", "knn"]
    for entry in results["evaluations"].values():
        accuracy = np.array(entry["accuracy"])
        assert entry["rows"] == [[0], [0, 1]]
        assert (accuracy.shape, len(entry["untrained"])) == ((2, 2), 2)
        assert entry["final"] == accuracy[1].mean()
        assert entry["backward_transfer"] == accuracy[1, 0] - accuracy[0, 0]
        assert (np.array(entry["also"]["top5"]["trained"]) >= accuracy).all()


def test_each_row_is_the_accuracy_of_its_own_encoder(finished, photos):
    knn = tiny.results(finished)["evaluations"]["knn"]
    means = np.mean([knn["untrained"], *knn["accuracy"]], axis=1).tolist()
    assert means == [knn_accuracy(finished, task, photos) for task in (None, 0, 1)]
    assert len(set(means)) > 1  # So a row from another encoder would show.


def test_tensorboard_reads_the_losses_the_applied_rate_and_the_accuracies(finished):
    events = EventAccumulator(str(finished / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 6, 7, 12]
    assert [event.step for event in events.Scalars("loss/distill")] == [7, 12]
    # 0.6 for 16 images is 0.3 for 8. The last of 6 steps is two thirds into the cosine.
    rates = [event.value for event in events.Scalars("learning_rate")]
    assert rates == pytest.approx([0.003, 0.075] * 2)
    final = tiny.results(finished)["evaluations"]["knn"]["final"]
    assert events.Scalars("accuracy/knn")[-1].value == final


def test_a_finished_run_prints_its_results_and_trains_no_more(
    finished, photos, command, monkeypatch
):
    before = tiny.contents(finished)
    monkeypatch.delattr(TrainStep, "apply")
    output = command(*tiny.flags(photos, finished))
    linear = tiny.results(finished)["evaluations"]["linear"]
    assert f"Final accuracy {linear['final']:.1f}" in output
    assert "".join(f"{value:8.1f}" for value in linear["accuracy"][1]) in output
    assert "the percentage of each task's test images" in output
    assert tiny.contents(finished) == before


@pytest.mark.slow
def test_joint_has_one_row_and_a_held_out_task_is_scored_but_not_trained(photos, command, tmp_path):
    changes = {"scenario.num_tasks": 3, "scenario.held_out": 1}
    output = command(*tiny.flags(photos, tmp_path, "moco,joint", changes))
    entry = tiny.results(tmp_path)["evaluations"]["linear"]
    assert entry["rows"] == [[0, 1]]
    [row] = entry["accuracy"]
    assert len(row) == 3
    assert entry["final"] == pytest.approx(np.mean(row[:2]), abs=1e-3)
    assert "8 steps of 8 images" in output  # Twice 36 // 8.


@pytest.mark.slow
def test_evaluation_has_no_effect_on_the_weights(finished, photos, command, tmp_path):
    command(*tiny.flags(photos, tmp_path / "run", changes={"evaluation.methods": ""}))
    ours, theirs = (
        load_file(r / "encoders/task-1.safetensors") for r in (finished, tmp_path / "run")
    )
    np.testing.assert_equal(ours, theirs)


@pytest.mark.slow
def test_a_domain_incremental_run(command, tmp_path):
    data = tiny.write_domains(tmp_path / "data", ("sketch", "art", "photo"))
    changes = {"scenario.kind": "domain", "evaluation.scope": "per_task"}
    command(*tiny.flags(data, tmp_path / "run", changes=changes))
    results = tiny.results(tmp_path / "run")
    assert [task["name"] for task in results["tasks"]] == ["art", "photo", "sketch"]
    assert np.shape(results["evaluations"]["knn"]["accuracy"]) == (3, 3)


@pytest.mark.slow
def test_the_default_directory_is_named_after_the_run(photos, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import tiny\n\ndef get_config(methods):\n    return tiny.config(methods)\n"
    )
    flags = [f"--config.data.path={photos}", "--config.seed", "3", "--config.data.workers=1"]
    command("train", "--config=mine.py:moco,augneg", *flags)
    [run] = (tmp_path / "runs").iterdir()
    assert run.name == "mine-moco-augneg-photos-seed=3"
    assert json.loads((run / "config.json").read_text())["config"]["seed"] == 3


@pytest.mark.slow
@pytest.mark.long
def test_the_readmes_demo_keeps_learning_without_loading_tensorflow(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    program = (
        "import sys; from cssl_jax.main import main; "
        "sys.exit(main(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    )
    # The recipe was not tuned on this seed.
    flags = ["--config=demo:simclr,replay", "--config.seed=0", f"--workdir={tmp_path}"]
    subprocess.run([sys.executable, "-c", program, *flags], check=True)
    for probe in tiny.results(tmp_path)["evaluations"].values():
        assert probe["final"] >= max(np.mean(probe["untrained"]) + 5, np.mean(probe["accuracy"][0]))


@pytest.mark.parametrize(
    "methods", ["moco,augneg", pytest.param("supervised,der", marks=pytest.mark.slow)]
)
def test_a_long_run_tells_its_cost_first_and_trains_as_it_would_have(
    methods, photos, command, tmp_path, monkeypatch
):
    command(*tiny.flags(photos, tmp_path / "plain", methods))
    monkeypatch.setattr(preflight, "_LONG", 1)
    timed = TrainStep.seconds
    monkeypatch.setattr(TrainStep, "seconds", lambda *given: 0 * timed(*given) + 1800)
    text = command(*tiny.flags(photos, tmp_path / "told", methods)).partition("Before training")[0]
    assert "6.0 hours" in text  # Two tasks of two epochs of three steps.
    assert 0 < float(re.search(r"(\S+) of each device", text)[1]) < 0.01
    np.testing.assert_equal(*(tiny.outcome(tmp_path / name) for name in ("plain", "told")))
