"""Each failure is caused for real. The run says what happened, and goes on to the same end."""

import json
import os
import shutil
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from PIL import Image
from test_checkpoints import flip_a_bit
from tiny import OFTEN, interrupt

import cssl_jax
from cssl_jax.runs.run import Run
from cssl_jax.system import locks
from cssl_jax.training.checkpoints import Checkpoints
from cssl_jax.training.monitor import Monitor
from cssl_jax.training.positions import positions

pytestmark = pytest.mark.slow

MAIN = [sys.executable, "-m", "cssl_jax.main"]
UNSCORED = {"evaluation.methods": ""}


def saved_steps(run):
    return [at.run_step for at in positions(run / "checkpoints")]


def after_step(monkeypatch, step, act):
    advance = Monitor.advance
    monkeypatch.setattr(Monitor, "advance", lambda m: (advance(m), m.run_step == step and act()))


def test_a_signal_saves_the_step_reached(finished, photos, command, tmp_path, monkeypatch):
    flags = tiny.flags(photos, tmp_path / "run")
    after_step(monkeypatch, 7, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert "same command to resume" in command(*flags, status=143)
    assert saved_steps(tmp_path / "run") == [6, 10]  # The steps that were underway end first.
    assert "Resuming task 1 at step 4 of 6" in command(*flags)
    np.testing.assert_equal(tiny.outcome(tmp_path / "run"), tiny.outcome(finished))


def test_checkpoints_by_time_change_nothing(finished, photos, command, tmp_path, monkeypatch):
    save, written = Checkpoints.save, {}

    def noted(self, state, position):
        written[position.run_step] = int(state.step)
        save(self, state, position)

    monkeypatch.setattr(Checkpoints, "save", noted)
    flags = tiny.flags(photos, tmp_path / "run", changes={"checkpoint.every_minutes": 1e-9})
    assert "Warning" not in command(*flags)
    assert written == {3: 3, 4: 4, 5: 5, 6: 6, 9: 3, 10: 4, 11: 5, 12: 6}
    assert {folder.name for folder in (tmp_path / "run/checkpoints").iterdir()} == {"7", "12", "14"}
    np.testing.assert_equal(tiny.outcome(tmp_path / "run"), tiny.outcome(finished))


def test_a_damaged_checkpoint_and_a_torn_line_are_passed_over(finished, photos, command):
    expected = tiny.outcome(finished), Run.open(finished).curves()["loss"]
    (finished / "encoders/task-1.safetensors").unlink()
    flip_a_bit(finished / "checkpoints/14")
    with (finished / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "lo')
    output = command(*tiny.flags(photos, finished))
    assert f"Warning: {finished}/checkpoints/14 is damaged" in output
    assert "After task 1" in output  # Its scores belonged to the lost encoder.
    np.testing.assert_equal((tiny.outcome(finished), Run.open(finished).curves()["loss"]), expected)


def test_where_every_checkpoint_is_damaged_nothing_is_touched(finished, photos, refused, command):
    (finished / "encoders/task-1.safetensors").unlink()
    for folder in (finished / "checkpoints").iterdir():
        flip_a_bit(folder)
    before = tiny.contents(finished)
    message = refused(*tiny.flags(photos, finished))
    assert "Every checkpoint is damaged" in message
    assert tiny.contents(finished) == before
    command(*message.partition("cssl-jax ")[2].split())
    assert "from its encoder alone" in command(*tiny.flags(photos, finished))


LATER_CALL = """
import jax, numpy as np, resource
from cssl_jax.errors import UserError, explaining_memory

large = jax.jit(lambda x: jax.numpy.tile(x, 1 << 27))
for _ in range(2):
    large(np.ones(1, np.float32)).block_until_ready()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 27),) * 2)
try:
    with explaining_memory():
        large(np.ones(1, np.float32)).block_until_ready()
except UserError as error:
    print(error)
"""


def test_memory_that_runs_out_in_a_later_call_is_explained_too():
    assert b"Lower train.batch_size" in subprocess.check_output([sys.executable, "-c", LATER_CALL])


HOLDER = """
import pathlib, sys
from cssl_jax.system import locks

with locks.lock(pathlib.Path(sys.argv[1])):
    print(flush=True)
    input()
"""


def test_a_living_process_keeps_others_out_and_a_dead_one_does_not(photos, refused, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as child:
        assert child.stdout.readline()
        assert "Another process" in refused(*tiny.flags(photos, tmp_path))
        child.kill()
    with locks.lock(tmp_path):
        assert child.returncode == -signal.SIGKILL


def test_a_run_resumes_on_another_number_of_devices(
    photos, command, tmp_path, monkeypatch, use_devices, float64
):
    def flags(name, changes=UNSCORED):
        return tiny.flags(photos, tmp_path / name, changes=changes)

    command(*flags("one"))
    interrupt(monkeypatch, Monitor, "advance", lambda monitor: monitor.run_step == 9)
    command(*flags("two", UNSCORED | OFTEN), status=130)
    use_devices(2)
    output = command(*flags("two"))
    assert "Devices: 2 × cpu" in output and "4 steps" in output
    ours, theirs = (tiny.flat(tiny.last_state(tmp_path / name)) for name in ("one", "two"))
    np.testing.assert_allclose(ours, theirs, 1e-7, 1e-9)
    entries = json.loads((tmp_path / "two/provenance.json").read_text())["entries"]
    assert [(each["from_step"], each["devices"]["count"]) for each in entries] == [(0, 1), (8, 2)]


class Breaks(cssl_jax.Strategy):
    """Adds a term whose gradient fails in a task's fourth step."""

    def begin_task(self, task):
        return task.model, 0

    def loss(self, step):
        return step.forward.plus(mine=jnp.sqrt(0 * step.features.sum() + (step.state != 3)))

    def update(self, step):
        return step.state + 1


def test_divergence_between_two_logs_is_found_at_the_next_and_never_saved(
    photos, tmp_path, monkeypatch
):
    """The loop does not wait for each step's numbers, so it takes two more steps."""
    changes = UNSCORED | {"data.path": photos, "checkpoint.every_steps": 3}
    config, went_on = tiny.config(changes=changes), []
    after_step(monkeypatch, 6, lambda: went_on.append(True))
    with pytest.raises(ValueError, match="gradient/encoder is nan at step 4 of task 0"):
        cssl_jax.run(config, tmp_path, strategy=Breaks())
    assert went_on
    assert saved_steps(tmp_path) == [3]
    assert np.isfinite(tiny.flat(tiny.last_state(tmp_path))).all()


@pytest.mark.parametrize("strategy", ["finetune", "der"])
def test_vicreg_diverges_through_its_biases_and_norms_unless_it_is_clipped(strategy):
    """LARS leaves those to plain SGD, and VICReg's gradient is hundreds of times SimCLR's."""

    def largest(changes):
        step = tiny.train_step(f"vicreg,{strategy}", changes)
        state = step.init(0)
        for task in range(8):
            state = step.begin_task(state, task, 6, 3)
            for i in range(6):
                state, _ = step.compiled(state, tiny.plain_batch(6 * task + i))
        return abs(tiny.flat([w for w in jax.tree.leaves(state.model.params) if w.ndim == 1])).max()

    assert not largest({}) < 10
    assert largest({"optimizer.clip_norm": 5}) < 3


def test_collapsed_features_raise_a_warning(photos, command, tmp_path):
    data = shutil.copytree(photos, tmp_path / "blank")
    for file in data.rglob("*.png"):
        Image.new("RGB", (9, 9)).save(file)
    output = command(
        *tiny.flags(data, tmp_path / "run", "moco,finetune", {"evaluation.methods": "knn"})
    )
    assert "collapsed: at step 1 of task 0" in output
    assert "collapsed: after task 1" in output


def test_running_out_of_memory_says_what_to_lower(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")  # One device.
    # The state fits in the limit. The step's 100,000 × 100,000 logits, 40 GB, do not.
    flags = tiny.flags(photos, tmp_path, "simclr,finetune", UNSCORED | {"train.batch_size": 50_000})
    limited = ["sh", "-c", 'ulimit -v 12000000 && exec "$@"', "sh"]
    child = subprocess.run([*limited, *MAIN, *flags], capture_output=True, text=True, timeout=300)
    assert child.returncode == 2, child.stderr
    assert "not enough memory" in child.stderr
    assert "Lower train.batch_size" in child.stderr


def test_a_run_records_what_it_was_trained_with(finished):
    [entry] = json.loads((finished / "provenance.json").read_text())["entries"]
    assert entry["versions"]["jax"] == jax.__version__
    assert entry["devices"] == {"kind": jax.devices()[0].device_kind, "count": 1, "hosts": 1}
    head = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout
    assert (entry["commit"] or "").removesuffix("-dirty") == head.strip()
    assert len(entry["data"]) == 16
    assert Run.open(finished).curves()["loss"].keys() == {1, 6, 7, 12}
