"""Files of features know their encoder: converting, updating and searching them."""

import csv
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image
from sklearn.neighbors import NearestNeighbors
from stored_runs import noise, write_encoder, write_run

from cssl_jax.data import readers
from cssl_jax.features import encoder as encoding
from cssl_jax.features import index as files
from cssl_jax.runs.run import Run
from cssl_jax.system import console

RECORDED = Path(__file__).parents[1] / "recorded"


@pytest.fixture(scope="module")
def _runs(photos, tmp_path_factory):
    """One whose weights train, and one in which only the map changes."""
    folder = tmp_path_factory.mktemp("runs")
    _, models = write_run(folder / "trained", photos)
    write_run(folder / "mapped", photos, stored=(None,))
    for task in 0, 1:
        write_encoder(Run.open(folder / "mapped"), task, models[None], map_seed=task)
    return folder


@pytest.fixture
def here(_runs, tmp_path, monkeypatch):
    """The runs, and seven images. Files are read three rows at a time."""
    monkeypatch.chdir(shutil.copytree(_runs, tmp_path / "here"))
    monkeypatch.setattr(files, "BLOCK", 3)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("images").mkdir()
    for i in range(7):
        picture(i).save(f"images/{i}.png")


def picture(seed):
    return noise(2, 2, seed).resize((8, 8))


@pytest.fixture
def embed(here, command):
    def run(run, source, out, *flags):
        return command("embed", run, source, f"--out={out}", *flags)

    return run


def record(file):
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.comment)


def rows_of(file):
    with Path(file).open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def assert_same(one, other):
    assert np.load(one)["paths"].tolist() == np.load(other)["paths"].tolist()
    np.testing.assert_allclose(np.load(one)["features"], np.load(other)["features"], atol=1e-4)
    assert record(one) == record(other)


def assert_each_finds_itself(command, run, index):
    text = command("search", run, index, "images", "--top=1", "--out=found.csv")
    assert [(row["query"], row["path"]) for row in rows_of("found.csv")] == [
        (f"images/{i}.png",) * 2 for i in range(7)
    ]
    assert all(float(row["similarity"]) > 0.99999 for row in rows_of("found.csv"))
    return text


@pytest.mark.parametrize(("old", "new"), [("start", "1"), ("0", "1"), ("1", "start")])
def test_converted_features_are_fresh_ones_without_the_images(old, new, embed):
    embed("mapped", "images", "old.npz", f"--task={old}")
    embed("mapped", "images", "fresh.npz", f"--task={new}")
    assert abs(np.load("old.npz")["features"] - np.load("fresh.npz")["features"]).mean() > 0.1
    shutil.rmtree("images")
    embed("mapped", "old.npz", "old.npz", f"--task={new}")
    assert_same("old.npz", "fresh.npz")


def test_features_are_not_converted_across_trained_weights(embed, refused, command):
    embed("trained", "images", "old.npz", "--task=0")
    message = refused("embed", "trained", "old.npz", "--out=new.npz")
    assert "cannot be converted" in message and "--task=0" in message
    assert not Path("new.npz").exists()
    text = assert_each_finds_itself(command, "trained", "old.npz")
    assert "is another. To use it, embed the images again" in text


def test_an_index_outlives_a_rollback_and_the_task_that_takes_its_number(embed, command, refused):
    embed("mapped", "images", "index.npz")
    assert "another" not in assert_each_finds_itself(command, "mapped", "index.npz")
    command("rollback", "mapped", "--to=0")
    assert "rolled back" in assert_each_finds_itself(command, "mapped", "index.npz")
    run = Run.open(Path("mapped"))
    write_encoder(run, 1, run.encoder(None).model, map_seed=2)
    assert "converts the index" in assert_each_finds_itself(command, "mapped", "index.npz")
    embed("mapped", "index.npz", "converted.npz")
    embed("mapped", "images", "fresh.npz")
    assert_same("converted.npz", "fresh.npz")
    shutil.rmtree("mapped/set-aside")
    assert "set-aside/" in refused("search", "mapped", "index.npz", "images")


def test_an_index_with_adapters_is_searched_with_them(embed, photos, command):
    write_run(Path("glad"), photos, methods="simmim,glad")
    embed("glad", "images", "index.npz", "--adapters")
    assert "another" not in assert_each_finds_itself(command, "glad", "index.npz")
    assert "and --adapters" in command("embed", "glad", "index.npz", "--out=new.npz", status=2)


def test_files_that_the_run_did_not_make_are_refused(embed, refused):
    embed("trained", "images", "other.npz")
    np.savez("saved.npz", **np.load("other.npz"))
    np.savez("else.npz", x=np.zeros(3))
    Path("cut.npz").write_bytes(Path("other.npz").read_bytes()[:200])
    embed("mapped", "images", "flipped.npz")
    content = bytearray(Path("flipped.npz").read_bytes())
    content[250] ^= 1
    Path("flipped.npz").write_bytes(content)
    for name, words in {
        "other": "was not made by any encoder",
        "saved": "does not say which encoder",
        **dict.fromkeys(["else", "cut", "flipped"], "is damaged"),
        "absent": "is not a file",
    }.items():
        assert words in refused("search", "mapped", f"{name}.npz", "images")
        assert words in refused("embed", "mapped", f"{name}.npz", "--out=new.npz")
    assert not [*Path().glob("*new.npz*")]


def test_the_fingerprint_follows_the_preprocessing_and_never_changes(here):
    shutil.unpack_archive(RECORDED / "runs/format-1-bee85ae.zip", "old")
    run = Run.open(Path("old/moco,augneg/finished"))
    encoder = run.encoder(1)
    assert encoder.fingerprint == "723f4a4eb31f444970e9ca1a600c0ee9"
    changes = [{"test_crop": 0.5}, {"std": (1, 1, 1)}, {"bands": (3, 2, 1)}]
    changes.append({"interpolation": "bilinear"})
    others = {encoder.with_data(**each).fingerprint for each in changes}
    assert len(others - {encoder.fingerprint}) == 4


def test_a_file_of_the_first_release_is_tested_on_its_images(here, command, refused):
    """That release's `embed` wrote it, for task 0 of this run and photos/test/class0."""
    shutil.unpack_archive(RECORDED / "runs/format-1-bee85ae.zip", ".")
    run, old = "moco,augneg/finished", RECORDED / "bee85ae/features.npz"
    query = shutil.copy("photos/test/class0/2.png", "query.png")
    assert "not checked" not in command("search", run, old, query, "--out=found.csv")
    first = rows_of("found.csv")[0]
    assert first["path"] == "photos/test/class0/2.png" and float(first["similarity"]) > 0.99999
    assert "was not made" in refused("search", "trained", old, query)
    shutil.rmtree("photos")
    assert "not checked" in command("search", run, old, query, "--out=found.csv")
    assert rows_of("found.csv")[0] == first
    command("embed", run, old, "--task=0", "--out=again.npz")
    assert "not checked" in command("search", run, "again.npz", query)


def test_an_update_computes_only_what_has_changed(embed):
    embed("mapped", "images", "index.npz", "--task=0")
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])  # So the rows come from the file.
    times = Path("images/1.png").stat()
    picture(10).save("images/1.png")
    os.utime("images/1.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    picture(11).save("images/new.png")
    Path("images/2.png").rename("images/moved.png")
    Path("images/3.png").unlink()
    text = embed("mapped", "images", "index.npz", "--update")
    assert "Computed 2 rows, and reused 5" in text and "2 other paths are dropped" in text
    embed("mapped", "images", "fresh.npz")
    assert_same("index.npz", "fresh.npz")
    assert "Computed 0 rows" in embed("mapped", "images", "index.npz", "--update")
    assert "Computed 7 rows" in embed("trained", "images", "index.npz", "--update")
    assert not [*Path().glob(".*")]


def test_appending_keeps_the_rows_whose_images_are_gone(embed, refused):
    embed("mapped", "images", "fresh.npz")
    Path("later").mkdir()
    for i in 5, 6:
        Path(f"images/{i}.png").rename(f"later/{i}.png")
    embed("mapped", "images", "index.npz", "--task=0")
    shutil.rmtree("images")
    Path("later").rename("images")
    before = Path("index.npz").read_bytes()
    assert "--append" in refused("embed", "mapped", "images", "--out=index.npz", "--update")
    assert "--append" in refused("embed", "trained", "images", "--out=index.npz", "--update")
    assert "was not made" in refused("embed", "trained", "images", "--out=index.npz", "--append")
    for i in 0, 1:
        picture(20 + i).save(f"images/{i}.png")
    assert "would be lost" in refused("embed", "mapped", "images", "--out=index.npz", "--append")
    for i in 0, 1:
        Path(f"images/{i}.png").unlink()
    assert Path("index.npz").read_bytes() == before
    for _ in range(2):
        embed("mapped", "images", "index.npz", "--append")
        assert_same("index.npz", "fresh.npz")
    digest = bytes.fromhex(tiny.sha256(Path("images/6.png")))
    assert zipfile.ZipFile("index.npz").read("paths.npy").endswith(digest[:8])
    assert "2 are images" in embed("mapped", Path("images").absolute(), "index.npz", "--append")


def test_a_stopped_command_is_resumed(embed, command, monkeypatch):
    monkeypatch.setattr(encoding, "BATCH_SIZE", 2)
    batches = iter([False, True])

    def is_second_batch(bar, *_):
        return bar._task.description == "Computing features" and next(batches)

    tiny.interrupt(monkeypatch, console.ProgressBar, "advance", is_second_batch)
    command("embed", "mapped", "images", "--out=index.npz", status=130)
    assert not Path("index.npz").exists()
    assert "Computed 3 rows, and reused 4" in embed("mapped", "images", "index.npz", "--update")
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    embed("mapped", "images", "fresh.npz")
    assert_same("index.npz", "fresh.npz")
    assert not [*Path().glob(".*")]


def test_deep_images_keep_the_range_of_their_index(embed, command):
    def deep(i, white):
        values = np.asarray(picture(i).convert("L"), np.uint16) * (white // 255)
        Image.fromarray(values).save(f"images/{i}.png")

    for i in range(7):
        deep(i, 4095 if i < 5 else 1023)
    embed("mapped", "images", "index.npz")
    command("search", "mapped", "index.npz", "images/6.png", "--out=found.csv")
    assert float(rows_of("found.csv")[0]["similarity"]) > 0.99999
    deep(7, 1023)
    text = embed("mapped", "images", "index.npz", "--update")
    assert "Computed 1 row," in text and "4095 white. Values outside that range are clipped" in text
    embed("mapped", "images", "fresh.npz")
    assert_same("index.npz", "fresh.npz")


def test_all_devices_give_the_rows_of_one(embed, use_devices):
    embed("mapped", "images", "one.npz")
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    use_devices(4)
    embed("mapped", "images", "four.npz")
    assert_same("one.npz", "four.npz")


def test_the_matches_are_scikit_learns(embed, command):
    embed("mapped", "images", "index.npz")
    stored = np.load("index.npz")
    distances, places = NearestNeighbors(metric="cosine").fit(x := stored["features"]).kneighbors(x)
    command("search", "mapped", "index.npz", "images", "--out=found.csv")
    rows = rows_of("found.csv")
    assert list(rows[0]) == ["query", "rank", "path", "similarity"]
    assert [row["rank"] for row in rows] == [*"12345"] * 7
    assert [row["path"] for row in rows] == stored["paths"][places].ravel().tolist()
    found = [float(row["similarity"]) for row in rows]
    np.testing.assert_allclose(found, 1 - distances.ravel(), atol=1e-5)
    shown = command("search", "mapped", "index.npz", "images/3.png", "--top=99").splitlines()
    assert [line.split()[2] for line in shown[-7:-2]] == stored["paths"][places[3]].tolist()


def test_names_stay_text_and_a_sheet_does_without_images_that_are_gone(embed, command):
    name = '=<b>"a",\x1b[red].png'
    Path("images").rename("=x")
    Path("=x/0.png").rename(f"=x/{name}")
    embed("mapped", "=x", "index.npz")
    Path("=x/1.png").unlink()
    flags = "search", "mapped", "index.npz", f"=x/{name}", "--top=7"
    spelt = name.replace("\x1b", r"\x1b")
    assert spelt in command(*flags)
    command(*flags, "--out=found.csv")
    assert rows_of("found.csv")[0]["query"] == rows_of("found.csv")[0]["path"] == f"./=x/{spelt}"
    assert "are grey: 1" in command(*flags, "--out=found.html")
    page = Path("found.html").read_text()
    assert page.count("<img") == 8 and "<b>" not in page and "&lt;b&gt;" in page


def test_a_search_that_cannot_be_done_is_refused_at_once(embed, refused, monkeypatch):
    embed("mapped", "images", "index.npz")
    monkeypatch.delattr(readers, "images")
    monkeypatch.setattr("cssl_jax.cli.search.MAX_THUMBNAILS", 34)
    Path("list.csv").write_text("path\nimages/0.png\n")
    for flags, words in {
        ("images", "--top=0"): "between 1 and 1,000",
        ("images", "--out=x.txt"): ".csv or .html",
        ("images", "--out=x.html"): "35 matches",
        ("list.csv", "--out=list.csv"): "also to be read",
    }.items():
        assert words in refused("search", "mapped", "index.npz", *flags)
