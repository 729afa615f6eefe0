"""docs/quickstart.md as it is written, with the public model."""

import csv
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cssl_jax.runs.run import Run

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.torch
def test_from_unlabelled_images_to_a_classifier_and_exports(command, tmp_path, monkeypatch):
    monkeypatch.setenv("CSSL_TEST_DOWNLOADS_A_MODEL", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in "no_proxy", "XDG_CACHE_HOME", "XLA_FLAGS":
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    for lines in blocks(DOCS / "quickstart.md", "sh"):  # The install is marked `bash`.
        subprocess.run(["bash", "-e", "-c", lines], check=True)

    rows = list(csv.DictReader(Path("labels.csv").read_text().splitlines()))
    assert (
        len(rows) == 1000 and sum(row["label"] == Path(row["path"]).name[0] for row in rows) > 750
    )
    found = re.findall(r'<td title="(.*?)"', Path("similar.html").read_text())
    assert [Path(path).name[0] for path in found] == ["7"] * 6
    assert [task["train_images"] for task in Run.open(Path("runs/digits")).tasks] == [1000, 150]

    command("export", "runs/digits", "--task=0", "--out=THIS_FOLDER", "--format=huggingface")
    card = Path("THIS_FOLDER/README.md")
    assert 'base_model: "facebook/dinov2-small"' in card.read_text()
    shutil.copy("classifier.onnx", "encoder.onnx")
    for name in "photo.jpg", "query.jpg":
        shutil.copy(rows[0]["path"], name)
    for lines in blocks(card, "python")[0], "".join(blocks(DOCS / "encoder.md", "python")):
        exec(lines, defined := {})
        expected = np.load("index.npz")["features"][:1]
        np.testing.assert_allclose(defined["features"].tolist(), expected, rtol=0, atol=1e-4)
    assert defined["label"] == rows[0]["label"]


def test_the_sample_data_replace_nothing(refused, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    refused("sample-data", tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["mine.txt"]
