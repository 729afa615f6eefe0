"""launch/grid.sh and evidence.sh: their commands are valid, and are the cells of their tables."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import tiny

from cssl_jax import experiment
from cssl_jax.cli import evaluate, train
from cssl_jax.config import keys
from cssl_jax.runs.directory import Run

LAUNCH = Path(__file__).parents[2] / "launch"
NOTHING = experiment.Outcome(None, None, [], [])


@pytest.fixture
def no_tables(monkeypatch):
    for module in train, evaluate:
        monkeypatch.setattr(module, "summarise", lambda outcome: "")


def commands(*arguments, script="grid.sh", **variables):
    line = [LAUNCH / script, "--dry-run", *arguments]
    output = subprocess.check_output(line, text=True, env=os.environ | variables)
    return [shlex.split(line)[1:] for line in output.splitlines()]


@pytest.mark.parametrize(
    ("table", "runs", "probes"),
    [
        *[(1, 32, 32), (2, 12, 12), (3, 72, 72), (4, 6, 36), (5, 5, 5), (6, 16, 16)],
        *[(7, 24, 72), (8, 24, 24), (9, 8, 8), (10, 15, 15), (11, 10, 10), (12, 10, 10)],
    ],
)
def test_every_cell_is_a_valid_command(table, runs, probes, command, monkeypatch, no_tables):
    configs, scored = {}, []

    def score(run, resolved, baseline):
        scored.append((run.path, resolved.evaluation))

    monkeypatch.setattr(experiment, "train", lambda p, path: configs.update({path: p}) or NOTHING)
    monkeypatch.setattr(experiment, "evaluate", score)
    monkeypatch.setattr(
        Run, "open", lambda path: Run(path, configs[path].with_precision("float32"))
    )
    for arguments in commands(str(table), "--seeds=0"):
        command(*arguments)
    assert (len(configs), len(set(scored))) == (runs, probes)


def test_seeds_paths_and_overrides_reach_each_run():
    lines = commands("5", "--seeds=0,4", "--config.train.epochs=2", CIFAR100="my $(data)")
    assert len(lines) == 20
    assert lines[10] == [
        "--config=cifar100:moco,augneg",
        "--workdir=runs/augneg/cifar100-moco-augneg-seed=4",
        "--config.seed=4",
        "--config.scenario.class_order=seeded",
        "--config.data.path=my $(data)",
        "--config.train.epochs=2",
    ]


@pytest.mark.slow
def test_a_second_pass_skips_what_is_finished(photos, command, tmp_path):
    smaller = {"data.name": "folder", "scenario.class_order": "natural"}
    smaller |= {"evaluation.paper.epochs": 1, "evaluation.paper.batch_size": 8}
    flags = tiny.flags(photos, "", "moco,cassle", smaller)[2:]
    two_cells = commands("5", "--seeds=0", f"--out={tmp_path}", *flags)[:4]
    first = "".join(command(*arguments) for arguments in two_cells)
    before = tiny.contents(tmp_path)
    second = "".join(command(*arguments) for arguments in two_cells)
    assert (first.count("Training moco"), second.count("Training moco")) == (2, 0)
    assert tiny.contents(tmp_path) == before


@pytest.mark.parametrize(
    ("study", "runs"), [("cifar20", 4), ("digits", 32), ("length", 12), ("glad", 6)]
)
def test_a_study_reports_its_runs_and_strategies_share_a_recipe(
    study, runs, command, monkeypatch, no_tables
):
    plans = {}
    monkeypatch.setattr(
        experiment, "train", lambda p, path: plans.update({path.name: p}) or NOTHING
    )
    *trainings, report = commands(study, "--seeds=3", script="evidence.sh")
    for arguments in trainings:
        command(*arguments)
    assert len(plans) == runs
    assert [Path(run).name for run in report[1:-1]] == list(plans)
    first = {}
    for each in plans.values():
        other = first.setdefault((each.objective_name, each.train.epochs), each)
        assert all(key.startswith("strategy.") for key in keys.differences(other, each))
