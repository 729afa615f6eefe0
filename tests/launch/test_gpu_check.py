"""`launch/gpu-check.sh`, on a CPU and at a tiny size."""

import json
import subprocess
import sys
import textwrap

import pytest

from benchmarks.gpu_check import __main__ as gpu_check
from benchmarks.gpu_check.parts import ROOT, Part


@pytest.mark.slow
def test_a_call_goes_on_where_the_last_ran_out_of_time_and_failures_come_last(tmp_path):
    code = """
        import pathlib, sys, time
        name, marks = sys.argv[1], pathlib.Path(__file__).with_name("marks")
        before = marks.read_text() if marks.exists() else ""
        marks.write_text(before + name)
        time.sleep(600 * (name == "c" and name not in before))
        sys.exit(name == "b")
    """
    (tmp_path / "part.py").write_text(textwrap.dedent(code))
    script = [sys.executable, tmp_path / "part.py"]
    parts = [Part(name, [*script, name], lambda: {"figure": 7}) for name in "abcd"]
    file, results = tmp_path / "results.json", {"parts": {}}
    assert gpu_check.run_all(parts, results, file, seconds=5) == gpu_check.UNFINISHED
    assert gpu_check.run_all(parts, json.loads(file.read_text()), file, seconds=600) == 1
    assert (tmp_path / "marks").read_text() == "abccdb"
    figures = {k: v.get("figure") for k, v in json.loads(file.read_text())["parts"].items()}
    assert figures == {"a": 7, "b": None, "c": 7, "d": 7}


@pytest.mark.torch
@pytest.mark.long
def test_one_part_of_each_kind(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("CSSL_TEST_DOWNLOADS_A_MODEL", "1")
    monkeypatch.setenv("CSSL_VENV", sys.prefix)
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
    for name in "no_proxy", "XDG_CACHE_HOME":
        monkeypatch.delenv(name)
    flags = [f"--out={tmp_path}", f"--cifar20={photos}", f"--photos={photos}", "--minutes=0"]
    script = ROOT / "launch/gpu-check.sh"
    child = subprocess.run([script, *flags, "--tiny"], capture_output=True, text=True)
    logs = [file.read_text()[-2000:] for file in tmp_path.glob("logs/*")]
    assert child.returncode == 0, (child.stdout, child.stderr, logs)

    parts = json.loads((tmp_path / "results.json").read_text())["parts"]
    assert len(parts) == 7 and parts["tests-ops-test_buffers_and_schedules"]["tests"] > 0
    assert 0.99 < parts["precision"]["folder:mae,finetune, bfloat16"]["cosine"] < 1
    assert parts["embed"]["images"] == 64 and parts["embed"]["relative_error"] < 1e-4
    assert parts["kill"]["largest_difference"] == 0
    assert parts["queue_loss"]["speedups"]["queue_loss"] > 0
    for name in "cifar20-augneg", "adapt":
        assert parts[name]["knn"]["final"] > 25  # Chance, among the four classes.
    assert 0 <= parts["cifar20-augneg"]["waiting_for_data"] < 1
