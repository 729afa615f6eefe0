"""A run that is stopped and started again ends exactly as one that was not."""

import json
import shutil

import kill_at_random
import numpy as np
import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import OFTEN, interrupt

from cssl_jax.runs.run import Run
from cssl_jax.system import accelerators
from cssl_jax.training.checkpoints import Checkpoints
from cssl_jax.training.loop import Trainer
from cssl_jax.training.monitor import Monitor


def test_resuming_in_the_middle_of_a_task(finished, photos, command, tmp_path, monkeypatch):
    run = tmp_path / "run"
    interrupt(monkeypatch, Monitor, "advance", lambda monitor: monitor.run_step == 9)
    assert "same command to resume" in command(*tiny.flags(photos, run, changes=OFTEN), status=130)
    assert len(tiny.results(run)["evaluations"]["knn"]["accuracy"]) == 1

    moved = shutil.copytree(photos, tmp_path / "moved")
    output = command(*tiny.flags(moved, run, changes={"data.workers": 1}))
    assert "Resuming task 1 at step 2 of 6" in output
    np.testing.assert_equal(tiny.outcome(run), tiny.outcome(finished))
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 6, 7, 12]


@pytest.mark.slow
@pytest.mark.parametrize(
    "methods",
    ["moco,augneg", "byol,ewc", "simclr,si", "vicreg,der", "supervised,der", "supervised,glad"],
)
def test_resuming_at_each_stage_of_a_tasks_end(methods, photos, command, tmp_path, monkeypatch):
    whole, broken = (tiny.flags(photos, tmp_path / name, methods, OFTEN) for name in "ab")
    command(*whole)
    for cls, method, when in (
        (Checkpoints, "save", lambda *_: True),
        (Checkpoints, "save", lambda _, state, position: position.ended),
        (Run, "write_tensors", lambda _, *where: where[:2] == ("encoders", 0)),
        (Run, "write_results", lambda *_: True),
        (Monitor, "advance", lambda monitor: monitor.run_step == 9),
        (Run, "write_results", lambda *_: True),
    ):
        interrupt(monkeypatch, cls, method, when)
        command(*broken, status=130)
    command(*broken)
    np.testing.assert_equal(tiny.outcome(tmp_path / "b"), tiny.outcome(tmp_path / "a"))


def test_scores_from_before_the_first_checkpoint_are_kept(photos, command, tmp_path, monkeypatch):
    interrupt(monkeypatch, Trainer, "begin", lambda *_: True)
    assert "Before training" in command(*tiny.flags(photos, tmp_path), status=130)
    interrupt(monkeypatch, Trainer, "begin", lambda *_: True)
    assert "Before training" not in command(*tiny.flags(photos, tmp_path), status=130)
    interrupt(monkeypatch, Trainer, "begin", lambda *_: True)
    assert "Before training" in command(
        *tiny.flags(photos, tmp_path, changes={"seed": 1}), status=130
    )


@pytest.mark.slow
@pytest.mark.long
def test_a_process_on_four_devices_that_is_killed_at_random(tmp_path):
    assert "the same after 4 kills" in kill_at_random.survives("moco,augneg", 4, 0, tmp_path)


@pytest.mark.slow
def test_a_run_keeps_its_precision_on_another_kind_of_machine(
    finished, photos, command, refused, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    interrupt(monkeypatch, Monitor, "advance", lambda monitor: monitor.run_step == 9)
    command(*tiny.flags(photos, run, changes=OFTEN), status=130)
    assert (
        json.loads((run / "config.json").read_text())["config"]["train"]["precision"] == "float32"
    )
    monkeypatch.setattr(accelerators, "has_bfloat16", lambda: True)
    assert "'float32' there" in refused(
        *tiny.flags(photos, run, changes={"train.precision": "bfloat16"})
    )
    assert "resumes in float32" in command(*tiny.flags(photos, run))
    np.testing.assert_equal(tiny.outcome(run), tiny.outcome(finished))
