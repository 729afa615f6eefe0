"""`run(callbacks=...)`, also with the trackers that docs/research.md names, offline."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import cssl_jax
from cssl_jax.errors import UserError

TRACKED = """
import sys, mlflow, tiny, wandb, cssl_jax

def to_mlflow(metrics, step):
    mlflow.log_metrics({name.replace("/", "."): value for name, value in metrics.items()}, step)

config = tiny.config(changes={"data.path": sys.argv[1]})
quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
with wandb.init(project="cssl", settings=quiet) as run, mlflow.start_run() as other:
    cssl_jax.run(config, "run", callbacks=[run.log, to_mlflow])
    run.log({}, commit=True)  # It holds the last step open until then, or until it ends.
    print(run.summary["accuracy/knn"], run.summary["tasks_done"])
history = mlflow.MlflowClient().get_metric_history(other.info.run_id, "accuracy.knn")
print(*(f"{each.step} {each.value}" for each in history))
"""


@pytest.mark.slow
def test_run_does_what_the_command_does_and_calls_back_at_each_logged_step_and_task(
    finished, photos, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    config, calls = tiny.config(changes={"data.path": photos}), []
    results = cssl_jax.run(config, callbacks=[lambda *given: calls.append(given)])
    [run] = (tmp_path / "runs").iterdir()
    assert results == tiny.results(run) == tiny.results(finished)
    assert "Final accuracy" in capsys.readouterr().out

    places = [(step, each.pop("task"), each.pop("tasks_done", None)) for each, step in calls]
    steps = [(1, 0, None), (6, 0, None), (6, 0, 1), (7, 1, None), (12, 1, None), (12, 1, 2)]
    assert places == steps
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    assert [{"step": step, **metrics} for metrics, step in calls] == list(rows)
    assert calls[-1][0]["accuracy/knn"] == results["evaluations"]["knn"]["final"]
    with pytest.raises(UserError, match="a list of functions"):
        cssl_jax.run(config, tmp_path, callbacks=print)


@pytest.mark.torch
def test_wandb_and_mlflow_get_the_tasks_accuracies(photos, tmp_path):
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "HOME": str(tmp_path),
        "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parent)]),
    }
    line = [sys.executable, "-c", TRACKED, photos]
    printed = subprocess.check_output(line, cwd=tmp_path, env=os.environ | offline, text=True)
    of_wandb, of_mlflow = ([*map(float, line.split())] for line in printed.splitlines()[-2:])
    first, last = (
        sum(row) / 2 for row in tiny.results(tmp_path / "run")["evaluations"]["knn"]["accuracy"]
    )
    assert of_wandb == pytest.approx([last, 2])
    assert of_mlflow == pytest.approx([6, first, 12, last])
