"""Several real processes on loopback, with two devices each."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file

from cssl_jax.system import hosts

MAIN = [sys.executable, "-m", "cssl_jax.main"]
# Batches of 10, filled up to 12, leave the 16 test images a last one that is shared unevenly.
UNEVEN = {"evaluation.batch_size": 10}
ENVIRONMENT = {
    "JAX_ENABLE_X64": "1",
    "XLA_FLAGS": "--xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0",
}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def start(tmp_path):
    """Starts two hosts. Each has a working directory of its own, as if on another machine."""
    started = []

    def both(flags, slurm=False, program=MAIN):
        port = free_port()
        for host in range(2):
            (tmp_path / f"host{host}").mkdir(exist_ok=True)
            named = [f"--coordinator=127.0.0.1:{port}", "--num-hosts=2", f"--host-id={host}"]
            variables = {
                **dict.fromkeys(["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS"], "2"),
                **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID"], str(host)),
                "SLURM_JOB_ID": "7",
                "SLURM_STEP_NODELIST": "127.0.0.1,other",
                "JAX_COORDINATOR_PORT": str(port),
                "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
            }
            child = subprocess.Popen(
                [*program, *flags, *([] if slurm else named)],
                cwd=tmp_path / f"host{host}",
                env=os.environ | ENVIRONMENT | (variables if slurm else {}),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            started.append(child)
        return started[-2:]

    yield both
    for child in started:
        child.kill()


def ended(children, status=0):
    outputs = [child.communicate(timeout=600)[0] for child in children]
    assert [child.returncode for child in children] == [status] * len(children), "\n".join(outputs)
    return outputs


def assert_same_state(run, alone):
    ours, theirs = tiny.last_state(run), tiny.last_state(alone)
    assert ours.keys() == theirs.keys()
    assert {array.dtype.name for array in ours.values() if array.dtype.kind == "f"} >= {"float64"}
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], 1e-6, 1e-8, err_msg=name)


def assert_same_encoder_and_scores(run, alone):
    """A transform is fitted on features in float32."""
    ours, theirs = (load_file(max(each.glob("encoders/task-*"))) for each in (run, alone))
    assert ours.keys() == theirs.keys() >= {"whitening.weight", "whitening.bias"}
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], 1e-4, 1e-5, err_msg=name)
    ours, theirs = (tiny.results(each)["evaluations"] for each in (run, alone))
    assert jax.tree.leaves(ours) == pytest.approx(jax.tree.leaves(theirs), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("methods", "changes"),
    [
        ("moco,augneg", {"evaluation.report": True}),
        ("barlow,der", {"evaluation.methods": "knn,linear"}),
        ("supervised,glad", {"evaluation.methods": "knn,head,attention"}),
    ],
)
def test_two_hosts_end_where_one_process_does(
    methods, changes, start, photos, command, tmp_path, float64
):
    changes = UNEVEN | {"train.whiten": True, "evaluation.methods": "knn"} | changes
    children = start(tiny.flags(photos, "run", methods, changes), slurm="der" in methods)
    command(*tiny.flags(photos, tmp_path / "alone", methods, changes))
    first, second = ended(children)
    assert "Devices: 4 × cpu" in first
    assert "Final accuracy" in first
    assert "Final accuracy" not in second
    assert not any((tmp_path / "host1").iterdir())
    assert_same_state(tmp_path / "host0/run", tmp_path / "alone")
    assert_same_encoder_and_scores(tmp_path / "host0/run", tmp_path / "alone")


@pytest.mark.slow
def test_two_hosts_embed_as_one_process_does(start, finished, photos, command, tmp_path):
    children = start(["embed", str(finished), str(photos), "--out=found.npz"])
    command("embed", finished, photos, f"--out={tmp_path}/alone.npz")
    ended(children)
    found, alone = (np.load(tmp_path / name) for name in ("host0/found.npz", "alone.npz"))
    assert found["paths"].tolist() == alone["paths"].tolist()
    np.testing.assert_allclose(found["features"], alone["features"], atol=1e-5)
    assert not any((tmp_path / "host1").iterdir())


@pytest.mark.slow
def test_two_hosts_adapt_a_model_as_one_process_does(
    start, finished, photos, command, tmp_path, float64
):
    flags = ["--config=adapt", f"--config.data.path={photos}", "--config.train.batch_size=20"]
    flags += [f"--config.encoder.init_from={finished}", "--config.evaluation.methods=knn,five_shot"]
    flags += ["--config.evaluation.report=False"]
    children = start([*flags, "--workdir=run"])
    command(*flags, f"--workdir={tmp_path}/alone")
    assert "95% interval" in ended(children)[0]
    assert_same_encoder_and_scores(tmp_path / "host0/run", tmp_path / "alone")


# One host sends itself a signal after a step. The others soon give up on a silent host.
SIGNALLED = """
import os, sys
from cssl_jax import main
from cssl_jax.system import hosts
from cssl_jax.training.monitor import Monitor

host, step, number, hosts.SILENCE_SECONDS = map(int, sys.argv[1:5])
advance = Monitor.advance

def advance_and_signal(monitor):
    advance(monitor)
    if monitor.run_step == step and f"--host-id={host}" in sys.argv:
        os.kill(os.getpid(), number)

Monitor.advance = advance_and_signal
sys.exit(main.main(sys.argv[5:]))
"""
SILENCE_SECONDS, ENDING_SECONDS = 10, 30


@pytest.mark.slow
@pytest.mark.parametrize("killed", [1, 0])
def test_hosts_that_are_stopped_and_killed_leave_a_run_that_goes_on(
    killed, start, photos, command, tmp_path, float64
):
    def flags(run):
        return tiny.flags(photos, run, "moco,finetune", tiny.OFTEN | {"evaluation.methods": ""})

    def signalled(host, step, number):
        moment = map(str, [host, step, int(number), SILENCE_SECONDS])
        return start(flags("run"), program=[sys.executable, "-c", SIGNALLED, *moment])

    ended(signalled(1, 2, signal.SIGTERM), status=143)
    children = signalled(killed, 11, signal.SIGKILL)
    assert children[killed].wait(timeout=600) == -signal.SIGKILL
    assert children[1 - killed].wait(timeout=SILENCE_SECONDS + ENDING_SECONDS) != 0
    assert "Resuming task 0 at step 5" in children[0].stdout.read()
    assert "Resuming task 1" in command(*flags(tmp_path / "host0/run"))
    command(*flags(tmp_path / "alone"))
    assert_same_state(tmp_path / "host0/run", tmp_path / "alone")


FROM_FIRST = """
import pathlib, random, sys
from cssl_jax.errors import UserError
from cssl_jax.system import hosts

address, count, index = (flag.partition("=")[2] for flag in sys.argv[1:])
hosts.join(address, int(count), int(index))
for size in 0, 5_000_000:
    found = hosts.from_first(lambda: random.Random(index).randbytes(size))
    assert found == random.Random("0").randbytes(size)
assert hosts.from_first(lambda: {"host": index}) == {"host": "0"}
try:
    hosts.from_first(pathlib.Path(f"absent-{index}").read_bytes)
except UserError as error:
    print(error)
"""


@pytest.mark.slow
def test_every_host_gets_the_result_or_the_error_of_the_first(start):
    outputs = ended(start([], program=[sys.executable, "-c", FROM_FIRST]))
    assert all("absent-0" in each for each in outputs)


@pytest.mark.slow
def test_hosts_with_other_data_are_refused(start, photos, finished, tmp_path):
    shutil.copytree(finished, tmp_path / "host0/start")  # Only the first host needs it.
    for host in "host0", "host1":
        shutil.copytree(photos, tmp_path / host / "data")
    (tmp_path / "host1/data/train/class0/0.png").unlink()
    outputs = ended(start(tiny.flags("data", "run", changes={"encoder.init_from": "start"})), 2)
    assert all("the same data" in each for each in outputs)


@pytest.mark.parametrize(
    ("variables", "method"),
    [
        ({}, "none"),
        ({"SLURM_NTASKS": "8", "SLURM_JOB_ID": "1"}, "none"),  # A job's shell, outside srun.
        ({"SLURM_STEP_NUM_TASKS": "8"}, "slurm"),
        ({"SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_SIZE": "8"}, "ompi"),
        ({"TPU_ML_PLATFORM": "JAX"}, None),
        ({"TPU_ML_PLATFORM": "JAX", "TPU_SKIP_MDS_QUERY": "1"}, "none"),
    ],
)
def test_hosts_are_looked_for_only_under_a_launcher(variables, method, monkeypatch):
    asked = []
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: asked.append(options))
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    hosts.join(None, None, None)
    assert [each["cluster_detection_method"] for each in asked] == [method] * (method != "none")
    # The docs give the others 90 seconds to end, once a host is lost.
    assert all(each["heartbeat_timeout_seconds"] + ENDING_SECONDS <= 90 for each in asked)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--num-hosts=2", "together"),
        ("--coordinator=localhost:1 --num-hosts=2 --host-id=2", "from 0 to N - 1"),
        ("--coordinator=localhost --num-hosts=2 --host-id=1", "as HOST:PORT"),
    ],
)
def test_flags_that_do_not_name_the_hosts(flags, words, refused):
    assert words in refused("--config=demo", *flags.split())
