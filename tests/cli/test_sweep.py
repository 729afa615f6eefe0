"""`sweep`, and methods from a user's own file."""

import csv
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import tiny

import cssl_jax
from cssl_jax.config import loading
from cssl_jax.errors import UserError
from cssl_jax.system import accelerators

OWN = """
from __future__ import annotations

import dataclasses

import jax.numpy as jnp

import cssl_jax
from beside_own import STRONG


class Turn: ...


@dataclasses.dataclass(frozen=True)
class StayClose(cssl_jax.Strategy):
    weight: float = STRONG
    layers: tuple[int, ...] = ()
    limit: float | None = 2.0
    turn: Turn = None

    def loss(self, step):
        return step.forward.plus(drift=self.weight * jnp.mean(step.features**2))


@dataclasses.dataclass(frozen=True)
class Needy(cssl_jax.Strategy):
    weight: float


class Shrink(cssl_jax.Objective):
    def loss(self, model, state, batch, key):
        features, model = model.apply("encoder", batch.views, train=True)
        return self.forward(model, {"size": jnp.mean(features**2)})
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "beside_own.py").write_text("STRONG = 1\n")
    (tmp_path / "my own.py").write_text(OWN)
    return tmp_path / "my own.py"


def test_a_classs_fields_are_keys_and_name_the_run(own):
    texts = {"strategy.weight": "0.5", "strategy.layers": "1,2", "strategy.limit": "3"}
    references = {"strategy": f"{own}:StayClose", "objective": f"{own}:Shrink"}
    plan, name = loading.from_flags("demo:moco,cassle", texts, references)
    assert vars(plan.train_step.strategy) == {
        "weight": 0.5,
        "layers": (1, 2),
        "limit": 3,
        "turn": None,
    }
    assert plan.method_names == ("Shrink", "StayClose")
    assert name.startswith("demo-Shrink-StayClose-")
    assert name != loading.from_flags("demo:moco,cassle", {}, references)[1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--strategy=cassle"], "--config=demo:moco,cassle"),
        (["--strategy=gone.py:A"], "There is no file gone.py"),
        (["--strategy={}"], "my own.py:StayClose"),
        (["--strategy={}:Stayclose"], "my own.py:StayClose"),
        (["--objective={}:StayClose"], "no subclass of cssl_jax.Objective"),
        (["--strategy={}:Needy"], "--config.strategy.NAME=VALUE"),
        (["--strategy={}:StayClose", "--config.strategy.wait=1"], "strategy.weight"),
        (["--strategy={}:StayClose", "--config.strategy.weight=x"], "strategy.weight is 'x'"),
        (["--strategy={}:StayClose", "--config.strategy.turn=1"], "Set it in Python"),
    ],
)
def test_a_bad_method_is_refused(flags, words, own, refused):
    assert words in refused("train", "--config=demo", *(flag.format(own) for flag in flags))


def test_an_error_in_the_file_names_its_line(tmp_path, refused):
    (tmp_path / "bad.py").write_text("import cssl_jax\nundefined\n")
    message = refused("train", "--config=demo", f"--strategy={tmp_path / 'bad.py'}:A")
    assert "bad.py, line 2: NameError" in message


@pytest.mark.slow
def test_an_instance_in_the_config_trains_as_the_flag_does(own, photos, command, tmp_path):
    changes = {"data.path": photos, "scenario.num_tasks": 1, "evaluation.methods": ""}
    flags = tiny.flags(photos, tmp_path / "flag", "simclr,finetune", changes)
    command(*flags, f"--strategy={own}:StayClose", "--config.strategy.weight=0.5")
    config = tiny.config("simclr,cassle", changes)
    plan, _ = loading.from_flags(
        "demo", {"strategy.weight": "0.5"}, {"strategy": f"{own}:StayClose"}
    )
    config.strategy = plan.plugins["strategy"]
    cssl_jax.run(config, tmp_path / "instance")
    np.testing.assert_equal(tiny.outcome(tmp_path / "flag"), tiny.outcome(tmp_path / "instance"))
    assert "loss/drift" in (tmp_path / "flag/metrics.jsonl").read_text()
    config.strategy = "cassle"
    with pytest.raises(UserError, match="choose by name"):
        cssl_jax.run(config, tmp_path / "name")


def test_a_key_is_varied_where_a_method_has_it(own, command):
    printed = command(
        *("sweep", "--config=demo", "--workdir=a b", "--dry-run", "--seeds=3,1"),
        *("--methods=simclr,finetune", "--methods=simclr,ewc", f"--strategy={own}:StayClose"),
        *(
            "--vary=strategy.weight=1,2",
            "--vary=encoder.depths=(1, 1)",
            "--config.strategy.limit=5",
        ),
    )
    lines = [shlex.split(line) for line in printed.splitlines()]
    assert all(line[:4] == [sys.executable, "-m", "cssl_jax.main", "train"] for line in lines)
    rows = ["finetune", *(f"{name}-weight={w}" for name in ("ewc", "StayClose") for w in (1, 2))]
    for line, (seed, row) in zip(lines, [(s, r) for s in (3, 1) for r in rows], strict=True):
        assert line[4].startswith(f"--workdir=a b/demo-simclr-{row}-depths=")
        assert line[4].endswith(f"-seed={seed}")
        assert {f"--config.seed={seed}", "--config.encoder.depths=(1, 1)"} < {*line}
        assert ("--config.strategy.limit=5" in line) == ("StayClose" in row)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--methods=simclr,casle", "Did you mean cassle?"),
        ("--vary=strategy.wait=1", "has no config key strategy.wait"),
        ("--vary=train.epochs=2,x", "train.epochs is 'x'"),
        ("--vary=train.epochs", "must be KEY=A,B,C"),
        ("--vary=seed=1,2", "--seeds=0,1,2"),
        ("--seeds=0-2", "--seeds=0,1,2"),
        ("--jobs=0", "has room for 1 to"),
        ("--out=a.pdf", "ends in .html"),
        (f"--seeds={','.join(map(str, range(10_001)))}", "10,001 runs"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_sweep_is_refused_before_any_run(flag, words, refused, tmp_path):
    assert words in refused("sweep", "--config=demo", f"--workdir={tmp_path / 'runs'}", flag)
    assert not (tmp_path / "runs").exists()


def test_jobs_get_their_own_gpus_and_cores(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a GPU-b GPU-c GPU-d GPU-e\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
        assert accelerators.shares(2, 9) == [
            (["GPU-a", "GPU-b"], [0, 1]),
            (["GPU-c", "GPU-d"], [2, 3]),
        ]
        patch.setenv("CUDA_VISIBLE_DEVICES", "6,7")
        assert [share.gpus for share in accelerators.shares(None, 9)] == [["6"], ["7"]]
        assert accelerators.shares(None, 1) == [([], [])]

    core = min(os.sched_getaffinity(0))
    script = "import os, sys, time; time.sleep(0.2); print(os.environ['CUDA_VISIBLE_DEVICES'], "
    script += "os.sched_getaffinity(0)); sys.exit(int(sys.argv[1]))"
    commands = [[sys.executable, "-c", script, str(i)] for i in range(3)]
    logs = [tmp_path / f"{i}.txt" for i in range(3)]
    ended = accelerators.run_side_by_side(
        commands, logs, [accelerators.Share(["a"], [core]), accelerators.Share(["b", "c"], [core])]
    )
    assert dict(ended) == {0: 0, 1: 1, 2: 2}
    assert [log.read_text() for log in logs[:2]] == [f"a {{{core}}}\n", f"b,c {{{core}}}\n"]


@pytest.mark.slow
def test_a_sweep_leaves_the_choice_of_platform_to_its_runs(tmp_path):
    script = f"""
import os
from cssl_jax import main
from cssl_jax.cli import sweep

def show_platform(*_):
    print("Platform:", os.environ.get("JAX_PLATFORMS"))
    yield 0, 0

sweep.accelerators.run_side_by_side = show_platform
main.main(["sweep", "--config=demo", "--workdir={tmp_path}", "--out="])
"""
    others = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=others, text=True)
    assert "Platform: None" in printed


@pytest.mark.slow
def test_a_sweep_goes_past_a_failure_resumes_and_ends_with_a_papers_table(
    own, photos, command, tmp_path
):
    out = tmp_path / "runs"
    changes = {"evaluation.methods": "knn", "optimizer.warmup_epochs": 99}
    flags = tiny.flags(photos, out, "simclr,cassle", changes)[1:]
    flags += ["--methods=simclr,cassle", f"--methods=simclr,{own}:StayClose", "--seeds=1"]
    (blocked := out / "folder-simclr-cassle-seed=1").parent.mkdir()
    blocked.touch()
    printed = command("sweep", "--config=folder", *flags, status=2)
    assert "1 of 2 runs failed" in printed and "is a file" in printed
    [warning] = [line for line in printed.splitlines() if "optimizer.warmup_epochs" in line]
    assert "StayClose" in warning

    blocked.unlink()
    before = tiny.contents(out / "folder-simclr-StayClose-seed=1")
    command("sweep", "--config=folder", *flags)
    assert tiny.contents(out / "folder-simclr-StayClose-seed=1") == before
    lines = csv.DictReader((out / "report.csv").read_text().splitlines())
    means = {line["group"]: line["mean"] for line in lines if line["measure"] == "final"}
    for name in "cassle", "StayClose":
        final = tiny.results(out / f"folder-simclr-{name}-seed=1")["evaluations"]["knn"]["final"]
        assert float(means[f"simclr, {name}"]) == pytest.approx(final, abs=1e-4)
    tex = (out / "report.tex").read_text()
    assert "\nCaSSLe & " in tex and "\nStayClose & " in tex


@pytest.mark.parametrize(
    ("flags", "split"),
    [
        ([], "test"),
        (["--vary=train.epochs=1,2"], "validation"),
        (["--vary=train.epochs=1,2", "--config.evaluation.split=test"], "test"),
    ],
)
def test_settings_are_compared_on_validation_images(flags, split, command):
    lines = command("sweep", "--config=demo", "--workdir=runs", "--dry-run", *flags).splitlines()
    for line in lines:
        given = dict(re.findall(r"--config\.(\S+)=(\S+)", line))
        assert loading.from_flags("demo", given, {})[0].evaluation.split == split
    assert lines
