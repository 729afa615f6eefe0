"""A task's encoder is kept, pulled back or turned down."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import streams
import tiny
from PIL import Image
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from streams import arrive, spoil, weights
from tiny import interrupt

import cssl_jax
from cssl_jax.runs import guard
from cssl_jax.runs.run import Run
from cssl_jax.training.checkpoints import Checkpoints

pytestmark = pytest.mark.slow

GENTLE = {"optimizer.learning_rate": 1e-4, "train.batch_norm": "frozen"}
RUINED, DENTED = 30, 0.4


@pytest.fixture(scope="module")
def precious(tmp_path_factory):
    return tiny.write_folders(tmp_path_factory.mktemp("guard") / "precious", classes=8, train=30)


@pytest.fixture
def guarded(precious, tmp_path):
    def flags(*days, folder=tmp_path, changes=None, methods="simclr,finetune"):
        arrive(folder / "inbox", *days)
        return streams.flags(folder, GENTLE | {"guard.path": precious} | (changes or {}), methods)

    return flags


def verdicts(run):
    return tiny.results(run)["verdicts"]


def outcomes(run):
    return [verdict["outcome"] for verdict in verdicts(run)]


def accuracy(run, task, folder):
    files = sorted((folder / "train").rglob("*.png"))
    rows, labels = cssl_jax.load_encoder(run, task)(files), [file.parent.name for file in files]
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    return 100 * np.mean(cross_val_predict(knn, rows, labels, cv=LeaveOneOut()) == labels)


def test_a_harmful_task_is_turned_down_and_the_stream_goes_on(
    guarded, precious, command, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    spoil(monkeypatch, {1: RUINED})
    text = command(*guarded("day1", "day2", changes={"evaluation.report": True}), status=3)
    assert outcomes(run) == ["accepted", "turned down"]
    judged = verdicts(run)[1]["sets"][0]
    expected = [accuracy(run, task, precious) for task in ("start", None, 1)]
    assert [judged[k] for k in ("start", "current", "candidate")] == pytest.approx(
        expected, abs=0.5
    )
    assert expected[2] < expected[1] - 10 and judged["images"] == 240  # No test image.

    words = f"on precious (240 images) from the current encoder's {judged['current']:.1f}%"
    page = (run / "report.html").read_text().replace("&#39;", "'").partition("<h2")[0]
    for shown in text, command("status", run), page:
        assert "Task 1 (day2) was rejected" in shown and words in " ".join(shown.split())
        assert "The current encoder is the one after task 0." in shown
    assert json.loads(command("status", run, "--json"))["current"]["task"] == 0
    assert "after task 0" in command("export", run, f"--out={tmp_path}/a.safetensors")
    assert "rejected it" in command("export", run, f"--out={tmp_path}/b.safetensors", "--task=1")

    command("train", f"--workdir={run}")  # The status is of this command's own tasks.
    arrive(tmp_path / "inbox", "day3")
    command("train", f"--workdir={run}")
    assert outcomes(run)[2] == "accepted"
    moved = abs(weights(run, 2)["conv1.weight"] - weights(run, 0)["conv1.weight"]).max()
    assert 0 < moved < 1e-3


def test_a_task_is_pulled_back_towards_the_current_weights(guarded, command, tmp_path, monkeypatch):
    spoil(monkeypatch, {1: DENTED})
    command(*guarded("day1", "day2", folder=tmp_path / "off", changes={"guard.mode": "off"}))
    assert "verdicts" not in tiny.results(tmp_path / "off/run")
    command(*guarded("day1", "day2"))
    verdict = verdicts(tmp_path / "run")[1]
    assert (verdict["outcome"], verdict["fraction"] in (0.5, 0.25)) == ("pulled back", True)
    current, whole = (weights(tmp_path / "off/run", task) for task in (0, 1))
    for name, found in weights(tmp_path / "run", 1).items():
        expected = (1 - verdict["fraction"]) * current[name] + verdict["fraction"] * whole[name]
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_without_labels_a_task_is_not_judged(command, tmp_path):
    arrive(tmp_path / "inbox", "day1", "day2", labelled=False, numbers=range(20))
    assert "not judged" in command(*streams.flags(tmp_path, {"guard.mode": "on"}))
    first, second = (verdict["novelty"] for verdict in verdicts(tmp_path / "run"))
    assert first is None and second["nearer_to_own"] < 90


def test_a_delivery_unlike_all_before_it_is_named_though_those_are_gone(command, tmp_path):
    inbox = arrive(tmp_path / "inbox", "a", "b", labelled=False)
    command(*(flags := streams.flags(tmp_path, GENTLE | {"guard.mode": "on"})))
    for name in "ab":
        shutil.rmtree(inbox / name)
    for file in arrive(inbox, "c", "d", labelled=False).rglob("*.png"):
        Image.fromarray(np.asarray(Image.open(file)) // np.uint8([1, 9, 9])).save(file)  # Red.
    assert re.findall(r"cssl-jax rollback .* --to=(\w+)", command(*flags)) == ["1"]
    found = verdicts(tmp_path / "run")
    assert [each["novelty"]["is_unlike"] for each in found[1:]] == [False, True, False]
    rows = re.findall(r"^ +\d .*", command("status", tmp_path / "run"), re.MULTILINE)
    assert ["unlike" in row for row in rows] == [False, False, True, False]
    assert " ".join(command("status", tmp_path / "run").split()).count(found[2]["words"]) == 1


def test_divergence_and_collapse_do_not_end_the_stream(guarded, command, tmp_path, monkeypatch):
    run = tmp_path / "run"
    command(*guarded("day1"))
    arrive(tmp_path / "inbox", "day2")
    text = command("train", f"--workdir={run}", "--config.optimizer.learning_rate=1e30", status=3)
    assert re.search("Task 1 .day2. was rejected.*diverged", text, re.DOTALL)
    np.testing.assert_equal(weights(run, 1), weights(run, 0))
    assert "begins again" in command(
        "train", f"--workdir={run}", "--config.optimizer.learning_rate=1e-4"
    )
    assert outcomes(run) == ["accepted"] * 2

    def flooded(self, state, images, train=streams.Trainer.train):
        state = jax.tree.map(np.array, train(self, state, images))
        state.model.params["encoder"]["bn1"]["bias"] += 1e6
        return state

    monkeypatch.setattr(streams.Trainer, "train", flooded)
    arrive(tmp_path / "inbox", "day3")
    command("train", f"--workdir={run}", status=3)
    assert verdicts(run)[2]["cause"] == "collapsed"


@pytest.mark.parametrize("methods", ["moco,augneg", "byol,ewc"])
def test_a_stop_at_any_stage_of_a_verdict_loses_nothing(
    methods, guarded, command, tmp_path, monkeypatch
):
    spoil(monkeypatch, {0: RUINED, 1: DENTED})
    days = "day1", "day2", "day3"
    whole, broken = (guarded(*days, folder=tmp_path / name, methods=methods) for name in "ab")
    command(*whole, status=3)
    for cls, method, when in (
        (Run, "write_tensors", lambda _, folder, *rest: folder == "turned-down"),
        (guard, "_record", lambda *_: True),
        (Checkpoints, "save", lambda _, state, at: at.ended),
        (Run, "write_tensors", lambda _, *where: where[:2] == ("encoders", 0)),
        (guard, "_record", lambda *_: True),
        (Checkpoints, "save", lambda _, state, at: at.ended),
        (Run, "write_tensors", lambda _, *where: where[:2] == ("encoders", 1)),
    ):
        interrupt(monkeypatch, cls, method, when)
        command(*broken, status=130)
    command(*broken)
    assert outcomes(tmp_path / "b/run")[0] == "turned down"
    np.testing.assert_equal(tiny.outcome(tmp_path / "b/run"), tiny.outcome(tmp_path / "a/run"))


def test_the_default_is_never_a_candidate_that_was_turned_down(
    guarded, photos, command, tmp_path, monkeypatch
):
    """With the supervised objective, whose state grows with each task, turned down or not."""
    run, images = tmp_path / "run", tiny.pixels(photos / "test")
    spoil(monkeypatch, {1: RUINED})
    head = {"evaluation.methods": "knn,head", "encoder.name": "resnet18", "encoder.depths": "1"}
    command(*guarded("day1", "day2", methods="supervised,finetune", changes=head), status=3)
    assert outcomes(run) == ["accepted", "turned down"]
    expected = cssl_jax.load_encoder(run, 0)(images)
    (run / "encoders/task-0.safetensors").unlink()  # All but the start and the last may go.
    np.testing.assert_equal(cssl_jax.load_encoder(run)(images), expected)
    assert not np.allclose(cssl_jax.load_encoder(run, 1)(images), expected)
    current = json.loads(command("status", run, "--json"))["current"]
    assert current == {"task": 0, "file": f"{run}/encoders/task-1.safetensors"}

    arrive(tmp_path / "inbox", "day10")
    command("train", f"--workdir={run}")
    assert outcomes(run)[2] == "accepted"
    assert 0 < abs(weights(run, 2)["conv1.weight"] - weights(run, 1)["conv1.weight"]).max() < 1e-2
    assert weights(run, 2, "heads")["classes"].tolist() == [0, 3]
