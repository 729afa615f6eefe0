"""Each failure is caused for real. The run says what happened, and goes on to the same end."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
import tiny
from PIL import Image
from tiny import OFTEN, interrupt

import cssl_jax
from cssl_jax.errors import UserError
from cssl_jax.runs.directory import Run
from cssl_jax.system import storage
from cssl_jax.training import checkpoints
from cssl_jax.training.monitor import Monitor

pytestmark = pytest.mark.slow

MAIN = [sys.executable, "-m", "cssl_jax.main"]


def saved_steps(run):
    return [at.run_step for at in checkpoints.positions(run / "checkpoints")]


def after_step(monkeypatch, step, act):
    advance = Monitor.advance
    monkeypatch.setattr(Monitor, "advance", lambda m: (advance(m), m.run_step == step and act()))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_the_step_reached(number, finished, photos, command, tmp_path, monkeypatch):
    flags = tiny.flags(photos, tmp_path / "run")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have it ignored.
    after_step(monkeypatch, 7, lambda: os.kill(os.getpid(), number))
    try:
        assert "same command goes on" in command(*flags, status=128 + number)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert saved_steps(tmp_path / "run") == [6, 10]  # The steps that were underway end first.
    assert "Resuming task 1 at step 4 of 6" in command(*flags)
    np.testing.assert_equal(tiny.outcome(tmp_path / "run"), tiny.outcome(finished))


def test_checkpoints_by_time_are_written_while_training_goes_on(
    finished, photos, command, tmp_path, monkeypatch
):
    """The first write cannot end until a later step is taken, and still holds its own step."""
    write, stepped, written = checkpoints.Checkpoints._write, threading.Event(), {}

    def slow_write(self, arrays, position):
        assert stepped.wait(60)
        written[position.run_step] = int(arrays["step"])
        write(self, arrays, position)

    monkeypatch.setattr(checkpoints.Checkpoints, "_write", slow_write)
    after_step(monkeypatch, 4, stepped.set)
    command(*tiny.flags(photos, tmp_path / "run", changes={"checkpoint.every_minutes": 1e-9}))
    assert written == {3: 3, 4: 4, 5: 5, 6: 6, 9: 3, 10: 4, 11: 5, 12: 6}
    assert {folder.name for folder in (tmp_path / "run/checkpoints").iterdir()} == {"7", "12", "14"}
    np.testing.assert_equal(tiny.outcome(tmp_path / "run"), tiny.outcome(finished))


def flip_a_bit(folder):
    file = max((f for f in folder.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda folder: shutil.rmtree(folder / "state/d"),
        lambda folder: os.truncate(folder / "position/metadata", 9),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, finished, photos, command):
    expected = tiny.outcome(finished)
    (finished / "encoders/task-1.safetensors").unlink()
    damage(finished / "checkpoints/14")
    output = command(*tiny.flags(photos, finished))
    assert f"Warning: {finished}/checkpoints/14 is damaged" in output
    assert "After task 1" in output  # Its scores belonged to the lost encoder.
    np.testing.assert_equal(tiny.outcome(finished), expected)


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


@pytest.mark.parametrize("failing", [0, 3])
def test_a_failed_checkpoint_leaves_no_write_underway(failing, tmp_path, monkeypatch):
    """Such a write would make the removed folder again."""
    open_array, written = tensorstore.open, []

    async def fail_or_dawdle(spec, **options):
        if (name := int(spec.kvstore.path.strip("/"))) == failing:
            raise ValueError("No space left on device")
        await asyncio.sleep(0.2)
        array = await open_array(spec, **options)
        written.append(name)
        return array

    monkeypatch.setattr(tensorstore, "open", fail_or_dawdle)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))
    with checkpoints.Checkpoints(tmp_path, checkpoints.CheckpointSettings()) as store:
        store.save(list(range(5)), checkpoints.Position(0, 1, False))
        with pytest.raises(UserError, match="the disk is full"):
            store.wait()
    assert sorted([*written, failing]) == list(range(5))
    assert not list(tmp_path.iterdir())


def test_an_older_checkpoint_stays_until_the_new_one_has_its_checksums(tmp_path, monkeypatch):
    with checkpoints.Checkpoints(tmp_path, checkpoints.CheckpointSettings(keep=1)) as store:
        store.save([1], checkpoints.Position(0, 1, False))
        store.wait()
        monkeypatch.setattr(storage, "checksum", lambda _: 1 / 0)
        store.save([2], checkpoints.Position(0, 2, False))
        with pytest.raises(UserError, match="earlier checkpoints are intact"):
            store.wait()
    assert [folder.name for folder in tmp_path.iterdir()] == ["1"]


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


ON_A_SMALL_DISK = """
mount -t tmpfs -o size="$1" none "$2/checkpoints" && cp -r "$3"/* "$2/checkpoints" || exit 77
run=$2 kept=$3; shift 3; "$@"; status=$?
diff -r "$kept" "$run/checkpoints" >&2 || exit 1
exit $status
"""


def test_a_full_disk_keeps_the_last_checkpoint(finished, photos, command, tmp_path, monkeypatch):
    run = tmp_path / "run"
    flags = tiny.flags(photos, run, changes=OFTEN)
    interrupt(monkeypatch, Monitor, "advance", lambda monitor: monitor.run_step == 3)
    command(*flags, status=130)
    kept = shutil.copytree(run / "checkpoints", tmp_path / "kept")
    size = sum(-(-len(content) // 4096) * 4096 for content in tiny.contents(kept).values()) + 16384
    mount = ["unshare", "-rm", "sh", "-c", ON_A_SMALL_DISK, "sh", str(size), run, kept]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("needs to mount a small file system")
    child = subprocess.run([*mount, *MAIN, *flags], capture_output=True, text=True)
    assert child.returncode == 2, child.stderr
    assert "checkpoints/4: the disk is full" in child.stderr
    assert "Traceback" not in child.stderr
    assert "Resuming task 0 at step 2" in command(*flags)
    np.testing.assert_equal(tiny.outcome(run), tiny.outcome(finished))


def test_a_living_process_keeps_others_out_and_a_dead_one_does_not(
    photos, command, refused, tmp_path
):
    flags = tiny.flags(photos, tmp_path)
    child = subprocess.Popen([*MAIN, *flags, "--config.train.epochs=99999"])
    try:
        while not (tmp_path / "results.json").exists():
            assert child.poll() is None
            time.sleep(0.1)
        assert "Another process" in refused(*flags)
    finally:
        child.kill()
        child.wait()
    assert "Final accuracy" in command(*flags)


def test_a_run_resumes_on_another_number_of_devices(
    photos, command, tmp_path, monkeypatch, use_devices, float64
):
    command(*tiny.flags(photos, tmp_path / "one"))
    interrupt(monkeypatch, Monitor, "advance", lambda monitor: monitor.run_step == 9)
    command(*tiny.flags(photos, tmp_path / "two", changes=OFTEN), status=130)
    use_devices(2)
    assert "on 2 × cpu: 4 steps" in command(*tiny.flags(photos, tmp_path / "two"))
    ours, theirs = (tiny.flat(tiny.last_state(tmp_path / name)) for name in ("one", "two"))
    np.testing.assert_allclose(ours, theirs, 1e-7, 1e-9)
    entries = json.loads((tmp_path / "two/provenance.json").read_text())["entries"]
    assert [(each["from_step"], each["devices"]["count"]) for each in entries] == [(0, 1), (8, 2)]


class Breaks(cssl_jax.Strategy):
    """Adds a term that fails in a task's fourth step."""

    def __init__(self, term):
        self.term = term

    def begin_task(self, task):
        return task.model, 0

    def loss(self, step):
        return step.forward.plus(mine=self.term(step.features.sum(), step.state == 3))

    def update(self, step):
        return step.state + 1


@pytest.mark.parametrize(
    ("term", "words"),
    [
        (lambda x, now: jnp.where(now, jnp.inf, 0), "loss/mine is inf at step 4 of task 0"),
        (lambda x, now: jnp.sqrt(0 * x + 1 - now), "gradient/encoder is nan at step 4 of task 0"),
    ],
)
def test_divergence_is_named_and_never_saved(term, words, photos, tmp_path):
    config = tiny.config(changes={"data.path": photos, "checkpoint.every_steps": 3})
    with pytest.raises(ValueError, match=words):
        cssl_jax.run(config, tmp_path, strategy=Breaks(term))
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


def test_a_state_that_is_not_finite_is_not_saved(tmp_path):
    store = checkpoints.Checkpoints(tmp_path, checkpoints.CheckpointSettings())
    with store, pytest.raises(ValueError, match="queue is not finite at step 7"):
        store.save({"queue": np.array([1, np.inf])}, checkpoints.Position(0, 7, False))
    assert not any(tmp_path.iterdir())


def test_the_steps_numbers_are_read_only_where_they_are_logged(
    photos, command, tmp_path, monkeypatch
):
    reads, device_get = [], jax.device_get

    def counted(tree):
        if isinstance(tree, dict) and all(isinstance(step, int) for step in tree):
            reads.append(list(tree))
        return device_get(tree)

    monkeypatch.setattr(jax, "device_get", counted)
    assert "Warning" not in command(*tiny.flags(photos, tmp_path))
    assert reads == [[1], [6]] * 2


def test_what_a_killed_save_left_is_removed_and_a_torn_line_is_passed_over(
    finished, photos, command
):
    expected = tiny.outcome(finished), Run.open(finished).curves()["loss"]
    (finished / "encoders/task-1.safetensors").unlink()
    (finished / "checkpoints/14").rename(finished / "checkpoints/14.orbax-checkpoint-tmp")
    with (finished / "metrics.jsonl").open("a") as file:
        file.write('{"step": 13, "lo')
    command(*tiny.flags(photos, finished))
    assert {folder.name for folder in (finished / "checkpoints").iterdir()} == {"7", "14"}
    np.testing.assert_equal((tiny.outcome(finished), Run.open(finished).curves()["loss"]), expected)


def test_collapsed_features_raise_a_warning(photos, command, tmp_path):
    data = shutil.copytree(photos, tmp_path / "blank")
    for file in data.rglob("*.png"):
        Image.new("RGB", (9, 9)).save(file)
    output = command(*tiny.flags(data, tmp_path / "run"))
    assert "collapsed: at step 1 of task 0" in output
    assert "collapsed: after task 1" in output


def test_running_out_of_memory_says_what_to_lower(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")  # One device.
    # The state fits in the limit. The step's 100,000 × 100,000 logits, 40 GB, do not.
    flags = tiny.flags(photos, tmp_path, "simclr,finetune", {"train.batch_size": 50_000})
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
