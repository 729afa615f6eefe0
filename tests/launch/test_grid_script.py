"""The sweeps of launch/grid.sh and of the studies are valid, and are the cells of their tables."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import tiny

from cssl_jax import experiment
from cssl_jax.cli import train
from cssl_jax.config import keys

pytestmark = pytest.mark.slow

LAUNCH = Path(__file__).parents[2] / "launch"


@pytest.fixture
def commands(command, tmp_path):
    """A script's dry run. Its sweeps are run here, since each process is slow to start."""
    launch = shutil.copytree(LAUNCH, tmp_path / "launch")
    (launch / "local.sh").write_text("#!/usr/bin/env bash\nprintf '%q ' \"$@\"\necho\n")

    def of(*arguments, **variables):
        line = [launch / "grid.sh", "--dry-run", *arguments]
        sweeps = subprocess.check_output(line, text=True, env=os.environ | variables).splitlines()
        lines = "".join(command(*shlex.split(sweep)) for sweep in sweeps).splitlines()
        return [shlex.split(line)[3:] for line in lines if not line.startswith("Warning")]

    return of


@pytest.fixture
def plans(command, monkeypatch):
    """The directory and the plan of each command."""
    found = []
    monkeypatch.setattr(train, "summarise", lambda *outcome: "")
    nothing = experiment.Outcome(None, None, [], [])

    def of(lines):
        monkeypatch.setattr(experiment, "train", lambda p, path: found.append((path, p)) or nothing)
        for arguments in lines:
            command(*arguments)
        return found

    return of


@pytest.mark.parametrize(
    ("table", "runs", "probes"),
    [
        *[(1, 32, 32), (2, 12, 12), (3, 72, 72), (4, 6, 36), (5, 5, 5), (6, 16, 16)],
        *[(7, 24, 72), (8, 24, 24), (9, 8, 8), (10, 15, 15), (11, 10, 10), (12, 10, 10)],
    ],
)
def test_every_cell_is_a_valid_command(table, runs, probes, commands, plans):
    found = plans(commands(str(table), "--seeds=0"))
    scored = {(path, p.evaluation) for path, p in found if p.evaluation.protocol == "paper"}
    assert (len(first := dict(reversed(found))), len(scored)) == (runs, probes)
    assert not any(keys.differences(first[path], each) for path, each in found)


def test_seeds_paths_and_overrides_reach_each_run(commands):
    lines = commands("5", "--seeds=0,4", "--config.train.epochs=2", CIFAR100="my $(data)")
    assert len(lines) == 20
    assert set(lines[10]) == {
        "train",
        "--config=cifar100:moco,augneg",
        "--workdir=runs/augneg/cifar100-moco-augneg-seed=4",
        "--config.seed=4",
        "--config.scenario.class_order=seeded",
        "--config.data.path=my $(data)",
        "--config.train.epochs=2",
        "--config.evaluation.report=False",
        "--config.evaluation.split=test",
    }
    # Earlier runs go on under these names.
    name = "cifar100-moco-augneg-current_negatives_in_l2=False-teacher_negatives_in_l1=False-seed=4"
    assert f"--workdir=runs/augneg/{name}" in lines[16]


def test_a_second_pass_skips_what_is_finished(photos, command, commands, tmp_path):
    smaller = {"data.name": "folder", "scenario.class_order": "natural"}
    smaller |= {"evaluation.paper.epochs": 1, "evaluation.paper.batch_size": 8}
    flags = tiny.flags(photos, "", "moco,cassle", smaller)[2:]
    two_cells = commands("5", "--seeds=0", f"--out={tmp_path / 'runs'}", *flags)[:4]
    first = "".join(command(*arguments) for arguments in two_cells)
    before = tiny.contents(tmp_path)
    second = "".join(command(*arguments) for arguments in two_cells)
    assert (first.count("Training moco"), second.count("Training moco")) == (2, 0)
    assert tiny.contents(tmp_path) == before
    for run in (tmp_path / "runs").iterdir():
        assert tiny.results(run)["evaluations"]["linear:protocol=paper"]["final"] > 0


@pytest.mark.parametrize(("study", "runs"), [("augneg_domains", 21), ("cifar20", 8)])
def test_a_studys_strategies_share_a_recipe(study, runs, command, plans):
    text = (LAUNCH.parent / f"configs/{study}.py").read_text().replace("\\\\\n", "")
    sweep = re.search("cssl-jax (sweep .*)", text)[1]
    words = subprocess.check_output(["bash", "-c", f"echo {sweep}"], text=True).split()
    lines = command(*words, "--dry-run").splitlines()
    found, first = dict(plans([shlex.split(line)[3:] for line in lines])), {}
    assert len(found) == runs
    for each in found.values():
        other = first.setdefault((each.objective_name, each.seed), each)
        assert all(key.startswith("strategy.") for key in keys.differences(other, each))
