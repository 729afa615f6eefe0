"""docs/search.md as it is written, with the public model, on parts of two real photographs."""

import csv
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image

DOCS = Path(__file__).parents[1] / "docs"


def block(page, language):
    return re.search(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)[1]


@pytest.mark.torch
def test_from_photos_to_a_search_result_and_exports(command, tmp_path, monkeypatch):
    monkeypatch.setenv("CSSL_TEST_DOWNLOADS_A_MODEL", "1")
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.chdir(tmp_path)
    for name in "china", "flower":
        photo = Image.fromarray(load_sample_image(f"{name}.jpg"))
        for i in range(19):
            file = Path(f"photos/{name}{i}.jpg" if i < 16 else f"labelled/{name}/{i}.jpg")
            file.parent.mkdir(parents=True, exist_ok=True)
            left, top = 40 * (i % 6), 30 * (i // 6)
            photo.crop((left, top, left + 400, top + 300)).save(file)
    Path("query.jpg").write_bytes(Path("photos/china0.jpg").read_bytes())

    lines = block(DOCS / "search.md", "sh").splitlines()
    assert len(lines) == 5
    for line in lines:
        command(*shlex.split(line)[1:])
    first = re.findall(r'<td title="(.*?)"', Path("similar.html").read_text())
    assert first[:2] == ["query.jpg", "photos/china0.jpg"] and "flower" not in "".join(first)
    rows = list(csv.DictReader(Path("labels.csv").read_text().splitlines()))
    assert len(rows) == 32 and all(row["label"] in row["path"] for row in rows)

    command("export", "runs/photos", "--out=THIS_FOLDER", "--format=huggingface")
    card = Path("THIS_FOLDER/README.md")
    assert 'base_model: "facebook/dinov2-small"' in card.read_text()
    Path("photo.jpg").symlink_to("query.jpg")
    for page in DOCS / "export.md", card:
        exec(block(page, "python"), defined := {})
        found = defined["features"].tolist()
        np.testing.assert_allclose(found, np.load("index.npz")["features"][:1], rtol=0, atol=1e-4)
