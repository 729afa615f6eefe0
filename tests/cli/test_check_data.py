import os
import re

import numpy as np
import pytest
import tiny
from pictures import numbered, write
from PIL import Image

from cssl_jax.cli import check_data
from cssl_jax.config.plan import resolve
from cssl_jax.data import inspection
from cssl_jax.data.dataset import from_arrays


def check(path, changes=None, methods="moco,augneg"):
    config = tiny.config(methods, {"data.path": path, **(changes or {})})
    text, starts = check_data.check(resolve(config))
    assert ("Nothing here prevents training." in text) == starts
    return " ".join(text.replace(f"{path}/", "").split()), starts


def test_all_that_is_wrong_is_shown(tmp_path):
    write(tmp_path, *numbered("train/ant", "train/bee", "test/ant", "test/bee", "train/bad"))
    write(tmp_path, "train/cat/1.png", "a.txt", "train/b.txt", ".DS_Store", "test/ant/README")
    for name in numbered("train/bad"):
        os.truncate(tmp_path / name, 50)
    Image.effect_noise((200, 200), 40).save(tmp_path / "train/ant/photo.jpg")
    Image.open(tmp_path / "train/ant/photo.jpg").convert("RGB").save(tmp_path / "test/bee/copy.bmp")
    text, starts = check(tmp_path)
    assert (starts, "unreadable=skip_all" in text) == (False, True)
    text, starts = check(tmp_path, {"data.unreadable": "skip_all"})
    assert starts
    for words in [
        "Images: 12 to train on, 11 to score on Classes: 3 (ant, bee, cat)",
        "Name 0 11 11 2 ant, bee 1 1 0 1 cat ",
        "cannot be read, and are left out (5):",
        *numbered("train/bad"),
        "ignored: 4 (2 .txt, 1 hidden, 1 without an extension)",
        "scores (1): test/bee/copy.bmp = train/ant/photo.jpg",
        "few images (1): cat: 1 to train on, 0 to score on",
    ]:
        assert words in text
    text, starts = check(tmp_path, {"data.unreadable": "refuse"})
    assert (starts, "unreadable=skip" in text) == (False, True)


def test_a_stream_is_suggested_and_shown(tmp_path):
    write(tmp_path, *numbered("day2/ant", "day2/bee", "day10/bee"))
    assert "configs/stream.py" in check(tmp_path)[0]
    text, _ = check(tmp_path, {"scenario.kind": "stream"})
    assert "0 8 2 2 day2 (ant, bee) 1 4 1 1 day10 (bee)" in text
    assert "No test image is identical" in text
    assert "configs/stream.py" not in text


@pytest.mark.parametrize(
    ("folder", "changes", "methods", "words"),
    [
        ("nowhere", {}, "moco,augneg", "does not exist"),
        ("a", {"scenario.num_tasks": 6}, "moco,augneg", "5 have no label.*only 5 training images"),
        ("a", {}, "supcon,finetune", "supcon learns from labels, but task 0"),
    ],
)
def test_what_would_stop_training(folder, changes, methods, words, tmp_path):
    text, starts = check(write(tmp_path, *numbered("a")) / folder, changes, methods)
    assert not starts
    assert all(part in text for part in words.split(".*"))


def test_labels_are_needed_only_for_what_is_trained(tmp_path):
    assert check(write(tmp_path, *numbered(".")), {"train.epochs": 0}, "supcon,finetune")[1]


def test_names_are_printed_as_text(tmp_path):
    os.truncate(write(tmp_path, *numbered("."), "\x1b[2J\n\udce9.png") / "\x1b[2J\n\udce9.png", 0)
    assert r"\x1b[2J\n\xe9.png is not an image" in check(tmp_path)[0]


def test_images_in_arrays_are_compared_too():
    images = np.random.default_rng(0).integers(0, 255, (3, 32, 32, 3), np.uint8)[[0, 1, 1, 2, 1, 0]]
    images[5, 7, 7] += 1
    data = from_arrays(["a"], images, np.zeros(6), np.arange(6) >= 3, "arrays")
    found = inspection.duplicates(data, np.arange(3), np.arange(3, 6), 2)
    assert found == ([(4, 1)], [(5, 0)], [])


def photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((96, 96))


def test_near_duplicates_and_blank_images_are_named_and_shown(tmp_path, command):
    changed = [
        photo(0).resize((50, 50)),
        photo(1).transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        photo(2).point(lambda value: 0.7 * value),
        photo(99),
    ]
    trained = [*map(photo, range(9)), photo(9).point(lambda value: value // 16)]
    for split, images in ("train", trained), ("test", changed):
        for i, image in enumerate(images):
            (folder := tmp_path / "data" / split / ("a", "<b>")[i % 2]).mkdir(
                parents=True, exist_ok=True
            )
            image.save(folder / f"{i}.jpg", quality=70 if split == "test" else 95)
    flags = tiny.flags(tmp_path / "data", "", "moco,finetune")[2:]
    text = command("check-data", tmp_path / "data", f"--out={tmp_path / 'a.html'}", *flags)
    assert text.startswith(
        f"Data: the folders train/ and test/ of {tmp_path}/data (layout: folders)"
    )
    text = text.replace(f"{tmp_path}/data/", "")
    assert re.findall(r"/(\d)\.jpg ~ .*/(\d)\.jpg", text) == [("1", "1"), ("0", "0"), ("2", "2")]
    assert "data.bands (1):\n  train/<b>/9.jpg" in text
    page = (tmp_path / "a.html").read_text()
    assert page.count("<img") == 2 * (4 + 5) + 4 + 1 and "<b>" not in page


@pytest.mark.parametrize(
    "changes",
    [
        {"encoder.init_from": "gone.safetensors"},
        {"guard.path": "gone"},
        {"evaluation.transfer.path": "gone"},
        {"evaluation.tasks": 7},
        {"evaluation.batch_size": 10**8},
    ],
)
def test_it_refuses_what_training_does(changes, photos, refused, tmp_path):
    reason = refused(*tiny.flags(photos, tmp_path / "run", changes=changes)).splitlines()[0]
    text, starts = check_data.check(resolve(tiny.config(changes={"data.path": photos, **changes})))
    assert not starts and reason.removeprefix("Error: ") in text
