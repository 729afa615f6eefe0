"""From `suggest` to `classify` and `export --examples`."""

import csv
import json
import re
import shlex
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pictures
import pytest
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity
from stored_runs import noise, write_encoder, write_run

from cssl_jax import Classifier, load_encoder
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.features import graph, index
from cssl_jax.runs.run import Run

NAMES = ["=1+1", 'a,"b"', "é", "007"]


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    path, models = write_run(tmp_path_factory.mktemp("run"), photos)
    write_encoder(Run.open(path), 1, models[1], map_seed=0)
    return path


@pytest.fixture(autouse=True)
def _here(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos / "train", "photos")


def examples(photos, folder, count, names=NAMES):
    for label, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for i in range(count):
            shutil.copy(photos / f"train/class{label}/{i}.png", folder / name)
    return folder


def rows_of(file):
    with Path(file).open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def column(file, name):
    return [row[name] if name in ("path", "label") else float(row[name]) for row in rows_of(file)]


def fill(file, line="{},{}", header="path,label", encoding="utf-8", to=None):
    """With the class that is in each path, but for the last row."""
    names = column(file, "path")
    labels = [f"é{Path(name).parent.name}" for name in names[:-1]] + [""]
    lines = [header, *sorted(map(line.format, names, labels))]
    Path(to or file).write_bytes("\r\n".join(lines).encode(encoding))


def test_the_command_python_and_onnx_are_one_classifier(run, photos, command, tmp_path):
    known, queries = examples(photos, tmp_path / "known", 5), photos / "test"
    flags = f"--examples={known}", "--unlabelled=photos"
    Image.new("RGB", (8, 8), "black").save("junk.png")
    text = command("classify", run, queries, "junk.png", *flags, "--out=labels.csv")
    names, encoder = column("labels.csv", "path"), load_encoder(run)
    assert [*rows_of("labels.csv")[0]] == ["path", "label", "confidence", "similarity"]
    assert len(names) == 17 and "junk.png" in text.partition("similarity\n")[2].splitlines()[0]

    files, features = [*known.glob("*/*")], encoder(names)
    others = encoder([*Path("photos").glob("*/*")])
    fitted = Classifier().fit(encoder(files), [file.parent.name for file in files], others)
    expected, labels = fitted.predict_proba(features), fitted.predict(features).tolist()
    assert column("labels.csv", "label") == [name.replace("=", "'=") for name in labels]
    assert labels[-1] == "" and f"{labels.count('')} of 17" in text
    assert np.mean(np.array(labels[:16]) == np.repeat(NAMES, 4)) > 0.7
    np.testing.assert_allclose(column("labels.csv", "confidence"), expected.max(axis=1), atol=1e-3)
    nearest = cosine_similarity(features, encoder(files)).max(axis=1)
    np.testing.assert_allclose(column("labels.csv", "similarity"), nearest, atol=1e-4)

    command("export", run, *flags, "--out=classifier.onnx")
    session = onnxruntime.InferenceSession("classifier.onnx")
    steps = Preprocessing.of(Run.open(run).plan.data)
    pixels = np.stack([steps.centre(Image.open(name).convert("RGB")) for name in names])
    images = np.float32((pixels / 255 - steps.mean) / steps.std).transpose(0, 3, 1, 2)
    outputs = session.run(["features", "probabilities", "similarity"], {"images": images})
    for found, wanted in zip(outputs, [features, expected, nearest], strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-3)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == sorted(NAMES) and "preprocessing" in metadata
    assert json.loads(metadata["threshold"]) == pytest.approx(fitted.threshold_, abs=1e-5)

    command("classify", run, names[3], *flags, "--out=one.csv")
    assert column("one.csv", "confidence") == pytest.approx([expected[3].max()], abs=1e-3)


def test_an_export_learns_from_the_runs_images_while_they_are_there(command, refused, photos):
    write_run(Path("own"), shutil.copytree(photos, Path("data")))
    flags = "export", "own", f"--examples={examples(photos, Path('known'), 2)}"
    learned = re.search(r"\d+ unlabelled", command("classify", "own", "data", flags[2]))[0]
    assert learned in command(*flags, "--out=with.onnx") and learned != "0 unlabelled"
    few = "classify", "own", "data/train/class0/0.png", flags[2]
    assert "--unlabelled" in command(*few) and learned in command(*few, "--unlabelled=data")
    shutil.rmtree("data")
    assert " 0 unlabelled" in command(*flags, "--out=without.onnx")
    assert "data" in refused(*flags, "--unlabelled=data", "--out=none.onnx")
    assert ".onnx" in refused(*flags, "--out=none.safetensors")
    assert "--examples" in refused("export", "own", "--unlabelled=photos", "--out=none.onnx")


def test_suggestions_are_filled_in_and_more_are_asked_for(run, command, refused):
    text = command("suggest", run, "photos", "--count=9", "--out=my work/first.csv")
    first = [Path("my work", name).resolve() for name in column("my work/first.csv", "path")]
    assert len({*first}) == 9 and len({file.parent for file in first if file.is_file()}) == 4
    assert Path("my work/first.html").read_text().count("<img") == 9
    following = shlex.split(text.splitlines()[-1])[1:]
    assert "no labels" in refused(*following)
    fill("my work/first.csv")
    assert "8 examples" in command(*following)
    refused("suggest", run, "photos", "--out=my work/first.csv")

    flags = "--count=5", "--examples=my work/first.csv", "--out=second.csv"
    text = command("suggest", run, "photos", *flags)
    assert not {*first[:-1]} & {Path(name).resolve() for name in column("second.csv", "path")}
    fill("second.csv")
    assert "12 examples" in command(*shlex.split(text.splitlines()[-1])[1:])
    for flag in "--count=0", "--count=9999", "--out=photos/sorted", "--out=table.xlsx":
        refused("suggest", run, "photos", "--out=third.csv", flag)


def test_the_table_may_be_saved_by_any_spreadsheet(run, command):
    Path("photos").rename("=fotos é")
    command("suggest", run, "=fotos é", "--count=10", "--out=empty.csv")
    assert Path("empty.csv").read_text().startswith("\ufeffpath,label\n./=fotos é/")
    forms = [
        {},
        {"encoding": "utf-8-sig", "line": '"{}","{}"'},
        {"encoding": "cp1252", "line": "{};{}", "header": "path;label"},
        {"encoding": "utf-16", "line": "{}\t{}", "header": "path\tlabel"},
        # A German Excel shows one column, and the label is typed beside it.
        {"encoding": "utf-8-sig", "line": "{},;{}", "header": "path,label;"},
    ]
    results = set()
    for form in forms:
        fill("empty.csv", to="filled.csv", **form)
        command("classify", run, "=fotos é", "--examples=filled.csv", "--out=labels.csv")
        results.add(Path("labels.csv").read_text())
    assert len(results) == 1 and "éclass3" in results.pop()


def test_copies_are_sorted_into_folders_also_from_shards(run, command, refused):
    originals = {file.read_bytes(): file.parent.name for file in Path("photos").glob("*/*")}
    with tarfile.open("shard.tar", "w") as shard:
        shard.add("photos")
    assert "folder" in refused("suggest", run, "shard.tar", "--out=table.csv")
    for images, flags, total in ("photos", [], 8), ("shard.tar", ["--examples=sorted"], 16):
        command("suggest", run, images, "--count=8", "--out=sorted", *flags)
        for file in Path("sorted").glob("*.png"):
            (folder := file.parent / originals[file.read_bytes()]).mkdir(exist_ok=True)
            file.rename(folder / file.name)
        assert f"from {total} examples" in command("classify", run, "photos", "--examples=sorted")


def test_stored_features_and_several_paths_stand_for_a_folder(run, photos, command, monkeypatch):
    monkeypatch.setattr(graph, "MAX_IMAGES", 30)
    monkeypatch.setattr(index, "BLOCK", 7)
    known, folders = examples(photos, Path("known"), 2), sorted(Path("photos").iterdir())
    command("embed", run, *folders[1:3], folders[1] / "0.png", "--out=middle.npz")
    parts = folders[0], "middle.npz", *[folders[3] / f"{i}.png" for i in range(12)]
    for name, given in ("whole", ["photos"]), ("parts", parts):
        command("embed", run, *given, f"--out={name}.npz")
        command("search", run, "middle.npz", *given, "--top=1", f"--out={name}-search.csv")
        command("suggest", run, *given, "--count=6", f"--out={name}-suggest.csv")
        command("classify", run, *given, f"--examples={known}", f"--out={name}-classify.csv")
    whole, parts = np.load("whole.npz"), np.load("parts.npz")
    assert whole["paths"].tolist() == parts["paths"].tolist()
    np.testing.assert_allclose(whole["features"], parts["features"], atol=1e-4)
    for name in "search", "suggest", "classify":
        assert column(f"whole-{name}.csv", "path") == column(f"parts-{name}.csv", "path")
    found = (column(f"{name}-classify.csv", "confidence") for name in ("whole", "parts"))
    np.testing.assert_allclose(*found, atol=1e-3)


def test_guesses_are_never_read_as_a_folders_labels(run, photos, command):
    Path("data/images").mkdir(parents=True)
    for i in range(12):
        shutil.copy(photos / f"train/class{i % 4}/{i}.png", "data/images")
    noise(8, 8).save("data/images/noise.png")
    known = examples(photos, Path("known"), 3)
    command("classify", run, "data/images", f"--examples={known}", "--out=data/labels.csv")
    assert not pictures.read("data").classes
    lines = Path("data/labels.csv").read_text().splitlines()
    Path("data/labels.csv").unlink()
    for columns, is_read in (4, False), (3, False), (2, True):  # An earlier release wrote three.
        cut = (";".join(cells[:columns]) for cells in csv.reader(lines))
        Path("data/train.csv").write_text("\n".join(cut), "utf-8-sig")
        assert bool(pictures.read("data").classes) == is_read


def test_one_example_of_each_class_gives_labels_and_no_estimate(run, photos, command):
    known = examples(photos, Path("known"), 1, "abcd")
    text = command("classify", run, "photos", f"--examples={known}", "--out=labels.csv")
    assert "accuracy is not known" in text and "%" not in text
    labels = column("labels.csv", "label")
    assert np.mean(labels == np.repeat([*"abcd"], 12)) > 0.4 and "" not in labels  # Chance is 1/4.


def test_a_manifest_gives_the_labels_of_the_folders(run, photos, command, tmp_path):
    known = examples(photos, tmp_path / "known", 5, "abcd")
    lines = [
        f"known/{file.parent.name}/{file.name},{file.parent.name}"
        for file in sorted(known.glob("*/*"))
    ]
    (tmp_path / "known.csv").write_text("\n".join(["path,label", *lines]))
    texts = [
        command("classify", run, photos / "test", f"--examples={each}").partition("The classifier")[
            2
        ]
        for each in (known, tmp_path / "known.csv")
    ]
    assert texts[0] == texts[1] and "20 examples of 4" in texts[0]
    found = re.findall(r"class(\d)/\d.png +([a-d]) +([\d.]+)", texts[0])
    assert np.mean(["abcd"[int(true)] == label for true, label, _ in found]) > 0.7
    assert len(found) > 12 and [c for *_, c in found] == sorted(c for *_, c in found)


def test_folders_are_classes_whatever_their_names_and_splits(run, photos, command, tmp_path):
    query, days = photos / "test/class0/0.png", ["2024-01-01", "2024-01-02"]
    known = examples(photos, tmp_path / "known", 2, days)
    text = command("classify", run, query, f"--examples={known}")
    assert "4 examples of 2 classes" in text and days[1] in text and "--config" not in text
    assert "64 examples of 4 classes" in command("classify", run, query, f"--examples={photos}")


def test_examples_without_two_classes_are_refused(run, photos, refused, tmp_path):
    (tmp_path / "empty").mkdir()
    for known, words in {
        photos / "train/class0": "no labels",
        examples(photos, tmp_path / "one", 2, "a"): "subfolder for each of two",
        tmp_path / "absent": "Pass --examples=DIR",
        tmp_path / "empty": "Pass --examples=DIR",
    }.items():
        assert words in refused("classify", run, photos, f"--examples={known}")


def test_true_labels_are_not_replaced_and_untested_classes_are_named(
    run, photos, command, refused, tmp_path
):
    known = examples(photos, tmp_path / "known", 2, "ab")
    (known / "b/1.png").unlink()
    images = shutil.copytree(photos / "test/class0", tmp_path / "images")
    (images / "mine.csv").write_text("path,label\n0.png,a\n")
    flags = "classify", run, images, f"--examples={known}"
    before = sorted(tmp_path.rglob("*"))
    refused(*flags, f"--out={images}/mine.csv")
    refused(*flags, f"--examples={images}/mine.csv", f"--out={images}/mine.csv", "--overwrite")
    assert sorted(tmp_path.rglob("*")) == before
    assert "leaves out b." in command(*flags)
