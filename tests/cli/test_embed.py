import json
import logging
import os
import shutil
import zipfile

import numpy as np
import pytest
import tiny
from PIL import ExifTags, Image
from stored_runs import noise, write_encoder, write_run

from cssl_jax import api, load_encoder
from cssl_jax.cli.embed import embed
from cssl_jax.data import readers
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.errors import UserError
from cssl_jax.features import encoder as encoding
from cssl_jax.features.store import FeatureStore
from cssl_jax.runs.run import Run, when

PIXELS = np.stack([noise(tiny.SIZE, tiny.SIZE, seed) for seed in range(4)])


@pytest.fixture(scope="module")
def stored(photos, tmp_path_factory):
    """Its data are gone."""
    data = shutil.copytree(photos, tmp_path_factory.mktemp("gone") / "photos")
    made = write_run(tmp_path_factory.mktemp("stored"), data)
    shutil.rmtree(data)
    return made


@pytest.fixture
def folder(tmp_path):
    """`PIXELS`, in natural order."""
    for name, pixels in zip(["2.png", "10.bmp", "a/b/c.PNG", "é.tif"], PIXELS, strict=True):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "images" / name)
    return tmp_path / "images"


def assert_features(found, model, pixels=PIXELS):
    views = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, tiny.encode(model, views[None]), atol=1e-5)


def test_a_folders_features_need_neither_the_runs_data_nor_its_lock(stored, folder, tmp_path):
    (run, models), out = stored, tmp_path / "new/features.npz"
    with Run.lock(run):
        before = tiny.contents(run)
        text = embed(run, folder, out, None, False)
    assert tiny.contents(run) == before
    assert "after task 1" in text and "4 × 6" in text and "finished" not in text
    found = np.load(out, allow_pickle=False)
    assert found.files == ["features", "paths"]
    names = "2.png", "10.bmp", "a/b/c.PNG", "é.tif"
    assert found["paths"].tolist() == [str(folder / name) for name in names]
    assert_features(found["features"], models[1])
    assert json.loads(zipfile.ZipFile(out).comment)["format_version"] == 3


def test_a_manifest_keeps_its_order_and_one_image_is_enough(stored, folder, tmp_path):
    (run, models), out = stored, tmp_path / "features.npz"
    rows = "path,split\ne\u0301.tif,test\n2.png,train\ngone.png,train\na\\b\\c.PNG,val\n10.bmp,\n"
    (folder / "list.csv").write_text(rows)
    assert "gone.png" in embed(run, folder / "list.csv", out, 0, False)
    assert_features(np.load(out)["features"], models[0], PIXELS[[3, 0, 2, 1]])
    embed(run, folder / "10.bmp", out, 0, False)
    assert np.load(out)["paths"].tolist() == [str(folder / "10.bmp")]
    assert_features(np.load(out)["features"], models[0], PIXELS[1:2])


def test_damaged_files_are_named_and_the_rest_stay_aligned(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "BATCH_SIZE", 2)
    (run, models), images, good = stored, tmp_path / "images", [1, 2, 3, 9]
    images.mkdir()
    for i in range(10):
        Image.fromarray(PIXELS[good.index(i) if i in good else 0]).save(images / f"{i}.png")
        if i not in good:
            os.truncate(images / f"{i}.png", 20 * i)
    (images / "camera.cr2").touch()
    text = embed(run, images, tmp_path / "features.npz", None, False, skip_unreadable=True)
    assert "6 of 10 files" in text and "camera.cr2" in text
    assert [i for i in range(10) if f"{images / str(i)}.png" not in text] == good
    found = np.load(tmp_path / "features.npz")
    assert found["paths"].tolist() == [str(images / f"{i}.png") for i in good]
    assert_features(found["features"], models[1])


def test_the_images_that_a_run_was_fitted_on_are_not_computed_again(
    photos, command, tmp_path, monkeypatch
):
    changes = {"scenario.num_tasks": 1, "evaluation.methods": "", "data.cache_dir": tmp_path / "c"}
    command(*tiny.flags(photos, tmp_path / "run", "whiten,finetune", changes))
    monkeypatch.delattr(FeatureStore, "compute")
    command("embed", tmp_path / "run", photos / "train", f"--out={tmp_path / 'train.npz'}")
    found = np.load(tmp_path / "train.npz")
    wanted = load_encoder(tmp_path / "run")(found["paths"].tolist())
    assert len(wanted) == 48
    np.testing.assert_allclose(found["features"], wanted, atol=1e-4)


def test_an_encoder_takes_paths_pictures_and_arrays(stored, folder):
    encoder, model = load_encoder(str(stored[0]), np.int64(0)), stored[1][0]
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS[2])).save(folder / "turned.png", exif=exif)
    with Image.open(folder / "turned.png") as turned:
        mixed = [str(folder / "2.png"), folder / "10.bmp", turned, PIXELS[3]]
        assert_features(encoder(mixed), model)
    assert_features(encoder(PIXELS), model)
    grey = PIXELS[..., :1]
    assert_features(encoder([grey[0], *grey[1:, ..., 0]]), model, grey.repeat(3, -1))
    assert encoder([]).shape == (0, 6)
    assert not [name for name in dir(encoder) if not name.startswith("_")]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("one.png", r"write \[image\]"),
        (PIXELS[0], r"write \[image\]"),
        ([PIXELS[0], PIXELS[0] / 255], r"images\[1\] is float64"),
        ([PIXELS[0].transpose(2, 0, 1)], r"\[3, 8, 8\]"),
        ([None], "of type NoneType"),
        ([Image.new("RGB", (0, 4))], "no pixels"),
        ([Image.new("F", (4, 4))], "range of its pixels is unknown"),
        ([PIXELS[0], "absent.png"], "absent.png"),
    ],
)
def test_an_encoder_refuses_what_is_no_sequence_of_images(images, message, stored):
    with pytest.raises(UserError, match=message):
        load_encoder(stored[0])(images)


def test_the_crop_rounds_as_torchvision_does():
    image, steps = noise(31, 20), Preprocessing(9, 8, (0, 0, 0), (1, 1, 1))
    # 13.95 is cut to 13, and the margins of 2.5 and 0.5 go to the even number.
    wanted = np.asarray(image.resize((13, 9), Image.Resampling.BICUBIC))[:8, 2:10]
    np.testing.assert_array_equal(steps.centre(image), wanted)


@pytest.mark.parametrize("turn", [np.asarray, lambda pixels: np.swapaxes(pixels, 0, 1)])
def test_of_a_long_strip_only_the_middle_is_enlarged(turn):
    steps, middle = Preprocessing(256, 224, (0, 0, 0), (1, 1, 1)), np.asarray(noise(41, 2))
    strip = np.pad(middle, ((0, 0), (2_000_000, 2_000_000), (0, 0)))  # Enlarged whole: 400 GB.
    found, wanted = (steps.centre(Image.fromarray(turn(each))) for each in (strip, middle))
    np.testing.assert_allclose(found.astype(int), wanted, atol=1)


@pytest.mark.parametrize(
    ("methods", "changes", "tasks", "level", "lists"),
    [
        ("moco,augneg", {}, (None, 0), logging.WARNING, "after task 0. Choose"),  # Unfinished.
        ("moco,augneg", {"train.epochs": 0}, (None,), logging.INFO, "name the task start"),
        ("moco,joint", {}, (None, 1), logging.INFO, "joint run.*after task 1. Choose"),
    ],
)
def test_the_default_is_the_latest_encoder_and_a_wrong_task_is_told_the_others(
    methods, changes, tasks, level, lists, photos, tmp_path, monkeypatch
):
    run, models = write_run(tmp_path, photos, changes, methods, tasks)
    logged = []
    monkeypatch.setattr(api.log, "log", lambda *record: logged.append(record))
    assert_features(load_encoder(run)(PIXELS), models[tasks[-1]])
    [(found, _, text)] = logged
    assert found == level
    assert [task for task in (None, 0, 1) if when(task) in text] == [tasks[-1]]
    for wrong in {-1, 0, 1, 2} - set(tasks):
        with pytest.raises(UserError, match=lists):
            load_encoder(run, wrong)
    assert_features(load_encoder(run, "start")(PIXELS), models[None])


def test_adapters_are_the_tasks_own_and_only_attached_on_request(photos, folder, tmp_path):
    run, models = write_run(tmp_path / "run", photos, methods="simmim,glad")
    assert "--adapters" in embed(run, folder, tmp_path / "without.npz", 0, False)
    embed(run, folder, tmp_path / "with.npz", 0, True)
    plain, adapted = (np.load(tmp_path / f"{name}.npz")["features"] for name in ("without", "with"))
    assert_features(plain, models[0].only("encoder"))
    assert_features(adapted, models[0])
    assert abs(plain - adapted).max() > 1e-3

    # A linear map is fitted without the adapters, so attaching them drops it.
    write_encoder(Run.open(run), 0, models[0].only("encoder"), map_seed=0)
    assert abs(load_encoder(run, 0)(PIXELS) - plain).max() > 0.1
    embed(run, folder, tmp_path / "with.npz", 0, True)
    assert_features(np.load(tmp_path / "with.npz")["features"], models[0])


def test_faults_are_found_before_any_image_is_read(stored, folder, tmp_path, monkeypatch):
    monkeypatch.delattr(readers, "images")
    (tmp_path / "empty.npz").mkdir()
    usual = {"run": stored[0], "images": folder, "out": tmp_path / "x.npz", "adapters": False}
    for change, message in [
        ({"run": folder}, "is not a run"),
        ({"images": tmp_path / "absent"}, "does not exist"),
        ({"images": tmp_path / "empty.npz"}, "holds no images"),
        ({"out": tmp_path / "x.npy"}, r"ends in \.npz"),
        ({"out": tmp_path / "empty.npz"}, "Give a file"),
        ({"out": stored[0] / "checkpoints/1/x.npz"}, "a run's own files"),
        ({"out": folder / "2.png/x.npz"}, "Cannot write"),
        ({"adapters": True}, "glad run"),
    ]:
        with pytest.raises(UserError, match=message):
            embed(**usual | change, task=None)


def test_a_run_in_its_first_task_gives_the_untrained_encoder_only_on_request(photos, tmp_path):
    run, models = write_run(tmp_path, photos, stored=(None,))
    with pytest.raises(UserError, match="--task=start"):
        load_encoder(run)
    assert_features(load_encoder(run, "start")(PIXELS), models[None])


def test_a_failure_leaves_the_earlier_file(stored, photos, folder, tmp_path):
    out = tmp_path / "features.npz"
    out.write_text("earlier")
    run, _ = write_run(tmp_path / "run", photos, {"data.std": "1e-60,1,1"})
    with np.errstate(all="ignore"), pytest.raises(UserError, match="not finite"):
        embed(run, folder, out, None, False, overwrite=True)
    for file in folder.rglob("*.*"):
        file.write_text("no image")
    with pytest.raises(UserError, match=r"No image can be read.*2\.png"):
        embed(stored[0], folder, out, None, False, overwrite=True)
    assert out.read_text() == "earlier"
