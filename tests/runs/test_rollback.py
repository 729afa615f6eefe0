"""Going back to an earlier task, and going on with other keys."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import streams
import tiny
from streams import arrive, weights
from tiny import interrupt

import cssl_jax
from cssl_jax import main
from cssl_jax.runs.run import Run
from cssl_jax.system import storage
from cssl_jax.training.monitor import Monitor

pytestmark = pytest.mark.slow

METHODS = "moco,cassle"
STILL = "--config.optimizer.learning_rate=1e-12", "--config.optimizer.warmup_from=0"


@pytest.fixture(scope="module")
def _three_days(tmp_path_factory, _own_directories_and_one_device):
    folder = tmp_path_factory.mktemp("days")
    arrive(folder / "inbox", "day1", "day2", "day3")
    assert main.main(streams.flags(folder, methods=METHODS)) == 0
    return folder


@pytest.fixture
def run(_three_days, command, tmp_path):
    shutil.copytree(_three_days, tmp_path, dirs_exist_ok=True)
    command(*streams.flags(tmp_path, methods=METHODS))  # It learns where its images are now.
    return tmp_path / "run"


def status(command, run):
    return json.loads(command("status", run, "--json"))


@pytest.mark.parametrize("to", [1, "start"])
def test_a_task_that_is_rolled_back_trains_again_bit_for_bit(to, run, photos, command):
    expected, before = tiny.outcome(run), set(tiny.contents(run).values())
    images = tiny.pixels(photos / "test")
    earlier = cssl_jax.load_encoder(run, to)(images)
    text = command("rollback", run, f"--to={to}")
    assert "again, unless" in text and "new heads" not in text
    assert before <= set(tiny.contents(run).values())
    np.testing.assert_equal(cssl_jax.load_encoder(run)(images), earlier)
    assert status(command, run)["current"]["task"] == to
    command(*text.partition("To continue: cssl-jax ")[2].split())
    np.testing.assert_equal(tiny.outcome(run), expected)


def test_a_rollback_that_is_stopped_is_finished_by_the_next_command(
    run, command, tmp_path, monkeypatch
):
    expected = tiny.outcome(run)
    for name, places in ("move", (0, 1, 3)), ("write_bytes", (1, 4, 6, 7)):
        for calls in places:
            copy, count = shutil.copytree(run, tmp_path / f"{name}{calls}"), iter(range(99))
            interrupt(monkeypatch, storage, name, lambda *_, n=calls, c=count: next(c) == n)
            command("rollback", copy, "--to=0", status=130)
            assert status(command, copy)["current"]["task"] == 0
            command("evaluate", copy)
            aside = copy / "set-aside/rollback-1"
            assert storage.names(aside / "encoders") == ["task-1.safetensors", "task-2.safetensors"]
            assert tiny.results(aside) == expected[0]
    command("train", f"--workdir={copy}")
    np.testing.assert_equal(tiny.outcome(copy), expected)


def test_skipped_tasks_leave_no_trace(run, command, tmp_path):
    command("rollback", run, "--to=0")
    assert "skips them" in command("rollback", run, "--to=0", "--skip")
    shutil.rmtree(tmp_path / "inbox/day2")
    command("train", f"--workdir={run}")
    found = status(command, run)
    assert [task["state"] for task in found["tasks"]] == ["trained", "skipped", "skipped"]
    assert found["current"]["task"] == 0 and found["is_finished"]
    np.testing.assert_equal(weights(run, 2), weights(run, 0))
    assert "learns them again" in command("rollback", run, "--to=0")
    command("train", f"--workdir={run}")
    assert [task["name"] for task in status(command, run)["tasks"]] == ["day1", "day3"]


def test_status_tells_which_folders_are_gone_after_a_rollback(run, command, tmp_path):
    command("rollback", run, "--to=0")
    names = [task["name"] for task in Run.open(run).tasks]
    shutil.rmtree(tmp_path / "inbox" / names[1])
    tasks = json.loads(command("status", run, "--json"))["tasks"]
    assert [task["name"] for task in tasks if task["is_gone"]] == [names[1]]
    for name in names[::2]:
        shutil.rmtree(tmp_path / "inbox" / name)
    assert all(task["is_gone"] for task in status(command, run)["tasks"])


def test_status_lists_the_rollbacks(run, command):
    assert status(command, run)["rollbacks"] == []
    for task in 1, "start":
        command("rollback", run, f"--to={task}")
    assert [each["to"] for each in status(command, run)["rollbacks"]] == [1, "start"]
    assert command("status", run).count("rolled back") == 2


def test_beyond_the_kept_ends_a_run_goes_on_from_the_encoder(run, command, tmp_path):
    arrive(tmp_path / "inbox", "day4")
    command("train", f"--workdir={run}")
    assert "from its encoder, with new heads" in command("rollback", run, "--to=0")
    text = command("train", f"--workdir={run}", *STILL)
    assert "resumes from its encoder alone" in text
    np.testing.assert_allclose(*(weights(run, t)["conv1.weight"] for t in (0, 3)), atol=1e-7)
    assert abs(weights(run, 0)["conv1.weight"] - weights(run, None)["conv1.weight"]).max() > 1e-3


def test_a_damaged_checkpoint_whose_folders_are_gone(run, command, tmp_path):
    shutil.rmtree(tmp_path / "inbox")
    arrive(tmp_path / "inbox", "day4")
    newest = run / "checkpoints/9"
    max(tiny.contents(newest).items(), key=lambda pair: len(pair[1]))[0].write_bytes(b"cut")
    damaged, last = [*tiny.contents(newest).values()], weights(run, 2)
    text = command("train", f"--workdir={run}")
    assert "from task 2 on is lost" in text
    assert [*tiny.contents(run / "set-aside/damaged-1").values()] == damaged
    np.testing.assert_equal(weights(run, 2), last)
    assert status(command, run)["current"]["task"] == 3


def test_keys_hold_from_the_next_task_that_has_not_begun(run, command, tmp_path, monkeypatch):
    expected = weights(run, 1)
    command("rollback", run, "--to=0")
    interrupt(monkeypatch, Monitor, "advance", lambda monitor: monitor.run_step == 3)
    command("train", f"--workdir={run}", "--config.checkpoint.every_steps=1", status=130)
    changes = {"optimizer.name": "adamw", "optimizer.learning_rate": 0.004, "train.steps": 3}
    changes |= {"objective.temperature": 0.5, "train.batch_norm": "frozen"}
    flags = [f"--config.{key}={value}" for key, value in changes.items()]
    assert "Task 1 has begun, and keeps its keys" in command("train", f"--workdir={run}", *flags)
    np.testing.assert_equal(weights(run, 1), expected)
    np.testing.assert_equal(weights(run, 2)["bn1.running_mean"], expected["bn1.running_mean"])
    rates = Run.open(run).curves()["learning_rate"]
    assert max(rates) == 7 and rates[5] == pytest.approx(0.004 * 8 / 16)
    assert tiny.results(run)["changes"] == [
        {"from_task": 2, "keys": changes | {"train.epochs": -1}}
    ]

    expected = tiny.outcome(run)
    command("rollback", run, "--to=1")
    command(*streams.flags(tmp_path, methods=METHODS))  # The first command still works.
    np.testing.assert_equal(tiny.outcome(run), expected)


def test_what_cannot_change_is_refused(run, refused, tmp_path):
    before = tiny.contents(run)
    for flag in "encoder.width=8", "seed=1", "objective.queue_size=9", "train.epochs=0":
        assert "cannot change" in refused("train", f"--workdir={run}", f"--config.{flag}")
    other = streams.flags(tmp_path, {"optimizer.learning_rate": 1}, METHODS)
    assert f"cssl-jax train --workdir={run} --config.KEY" in refused(*other)
    assert "task 0, 1, 2." in refused("rollback", run, "--to=7")
    assert tiny.contents(run) == before
    assert "is not a run yet" in refused("train", f"--workdir={tmp_path}/none")


def test_a_lower_rate_rescues_a_task_that_diverged(run, command, refused):
    expected, rate = weights(run, 2), Run.open(run).plan.optimizer.learning_rate
    command("rollback", run, "--to=1")
    flags = "train", f"--workdir={run}", "--config.checkpoint.every_steps=1"
    wild = "--config.optimizer.learning_rate=1e30", "--config.optimizer.name=adamw"
    assert "--workdir=RUN --config.KEY" in refused(*flags, *wild)
    assert Run.open(run).positions()[-1].task == 2
    assert status(command, run)["tasks"][2]["state"] == "diverged"
    command(*flags, f"--config.optimizer.learning_rate={rate}", "--config.optimizer.name=lars")
    np.testing.assert_equal(weights(run, 2), expected)


def test_results_that_are_cut_off_are_rebuilt(run, command):
    expected = tiny.results(run)
    os.truncate(run / "results.json", 100)
    command("train", f"--workdir={run}")
    assert tiny.results(run) == expected


def test_a_finished_run_is_read_from_a_read_only_disk(run):
    script = 'mount --bind "$1" "$1" && mount -o remount,ro,bind "$1" || exit 77; shift; exec "$@"'
    train = [sys.executable, "-m", "cssl_jax.main", "train", f"--workdir={run}"]
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    child = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", run, *train], capture_output=True, text=True
    )
    if child.returncode == 77:
        pytest.skip("needs to mount")
    assert child.returncode == 0 and "Final accuracy" in child.stdout, child.stderr


def test_status_opens_no_device(run, tmp_path):
    arrive(tmp_path / "inbox", "day4")
    asking = [sys.executable, "-m", "cssl_jax.main", "status", run, "--json"]
    found = json.loads(subprocess.check_output(asking, env=os.environ | {"JAX_PLATFORMS": "cuda"}))
    assert (found["new"], found["current"]["file"]) == (
        ["day4"],
        f"{run}/encoders/task-2.safetensors",
    )


def test_keys_for_a_run_that_has_no_next_task_need_a_rollback(finished, refused):
    assert f"rollback {finished} --to=0" in refused(
        "train", f"--workdir={finished}", "--config.train.epochs=3"
    )


def test_a_guard_path_is_checked_when_it_is_given(run, refused, tmp_path):
    before = tiny.contents(run)
    flags = "train", f"--workdir={run}", f"--config.guard.path={tmp_path}/typo"
    assert "typo, which does not exist" in refused(*flags)
    assert tiny.contents(run) == before


def test_keys_that_are_given_every_night_are_recorded_once(run, photos, command, monkeypatch):
    command("rollback", run, "--to=1")
    assert f"aside in {run}/set-aside." in command("rollback", run, "--to=1", "--skip")
    command("rollback", run, "--to=1")
    monkeypatch.chdir(photos.parent)
    flags = "train", f"--workdir={run}", "--config.optimizer.learning_rate=0.01"
    flags += "--config.train.batch_size=8", "--config.evaluation.transfer.path=photos"
    command(*flags)
    command(*flags)
    changed = {"optimizer.learning_rate": 0.01, "evaluation.transfer.path": str(photos)}
    assert Run.open(run).history.changes == {2: changed}
    monkeypatch.chdir(run)
    assert "transfer=photos" in command("train", f"--workdir={run}")


def test_a_newline_in_a_path_is_printed_as_text(run, command, refused, tmp_path):
    odd = tmp_path / "it's\nodd"
    texts = [refused("status", odd), refused("train", f"--workdir={odd}")]
    odd.mkdir()
    run, inbox = run.rename(odd / "run"), (tmp_path / "inbox").rename(odd / "inbox")
    texts.append(command("train", f"--workdir={run}", f"--config.data.path={inbox}"))
    texts += [refused("rollback", run, "--to=9"), command("rollback", run, "--to=1")]
    assert all("s\\nodd" in text and "\nodd" not in text for text in texts)
    advice = texts[-1].partition("To continue: cssl-jax train ")[2]
    pasted = subprocess.check_output(["bash", "-c", f"printf %s {advice}"], text=True)
    assert pasted == f"--workdir={run}"
