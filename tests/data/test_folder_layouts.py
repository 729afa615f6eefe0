"""Folders as people have them, and streams of such folders."""

import dataclasses
import os
import shutil

import numpy as np
import pytest
from pictures import listed, numbered, read, told, write
from PIL import Image

from cssl_jax.data.dataset import DataSettings
from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Scenario
from cssl_jax.data.sources import readers
from cssl_jax.data.sources.deliveries import Past
from cssl_jax.errors import UserError

AUTO, STREAM = Scenario("auto", num_tasks=0), Scenario("stream")


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("Train", "VAL"), ("TRAINING", "Valid")]
)
def test_a_split_in_any_spelling(train, test, tmp_path):
    names = f"{train}/c2/a.png", f"{train}/c10/b.png", f"{test}/c10/c.png"
    assert listed(read(write(tmp_path, *names)), tmp_path) == list(
        zip(names, ["c2", "c10", "c10"], ["train", "train", "test"], strict=True)
    )


# The files, the settings, each used file's class (with ! for a test image), and words of the notes.
LAYOUTS = {
    "flat": ("1 2", {}, "- -", ""),
    "nested": ("1 a/2 a/b/3", {}, "- - -", "are classes, pass --config.data.labels=folders"),
    "nested, as classes": ("1 a/2", {"labels": "folders"}, "- a", ""),
    "classes": ("a/1 b/x/2 c/3", {}, "a b c", "pass --config.data.labels=none"),
    "classes, as none": ("a/1 b/2", {"labels": "none"}, "- -", ""),
    "wrapped": ("w/w/train/a/1 w/w/test/a/2", {}, "a a!", "All the images are in w/w/"),
    "one folder": ("a/1 a/2", {}, "- -", "If a is a class, pass --config.data.labels=folders"),
    "one folder, as a class": ("w/a/1", {"labels": "folders"}, "a", ""),
    "a class named train": ("bus/1 train/2", {}, "bus train", "To train on train/ alone"),
    "no labels in train": ("train/1 test1/2", {}, "-", "Not used: test1/.*If train is a class"),
    "those as classes": ("train/1 test/2", {"labels": "folders"}, "test train", ""),
    "labels only in test": ("train/1 test/a/2", {}, "-", "evaluation.transfer.path="),
    "no labels in test": ("train/a/1 test/2 val/a/3", {}, "a a!", "Not used: test/"),
    "test and val": ("train/a/1 train/b/1 test/a/2 val/b/3", {}, "a b a!", "test_split=val"),
    "val chosen": ("train/a/1 train/b/1 test/a/2 val/b/3", {"test_split": "Val"}, "a b b!", ""),
    "like a stream": ("d1/a/1 d2/a/2", {}, "d1 d2", "configs/stream.py"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_read_one_way_and_the_other_is_told(layout, tmp_path):
    names, settings, classes, words = LAYOUTS[layout]
    data = read(write(tmp_path, *(f"{name}.png" for name in names.split())), **settings)
    found = [(label or "-") + "!" * (split == "test") for _, label, split in listed(data, tmp_path)]
    assert found == classes.split()
    assert all(part in told(data) for part in words.split(".*"))
    assert ("stream.py" in told(data)) == (layout == "like a stream")


def test_what_is_held_out_depends_only_on_the_classs_own_files(tmp_path):
    first = write(tmp_path / "first", *numbered("b", count=20), "c/only.png")
    second = write(tmp_path / "second", *numbered("b", count=20), *numbered("a"))
    held = [[r for r in listed(read(root), root) if r[2] == "test"] for root in (first, second)]
    assert [label for _, label, _ in held[1]] == ["a", "b", "b", "b", "b"]
    assert held[0] == held[1][1:]
    assert "20% of each class is held out" in told(read(first))
    assert read(first, test_fraction=0.5).is_test.sum() == 10


def test_photos_and_a_manifest_that_are_passed_over_are_told(tmp_path):
    write(tmp_path, "images/1.png", "images/2.HEIC", "images/._2.HEIC", "labels.csv")
    notes = told(read(tmp_path))
    assert "left out (1): images/2.HEIC" in notes
    assert f"give {tmp_path / 'labels.csv'} as the path" in notes


def test_a_link_to_a_folder_above_is_refused(tmp_path):
    (write(tmp_path, "a/1.png", "b/1.png") / "a/up").symlink_to(tmp_path)
    with pytest.raises(UserError, match="a/up is a link to a folder that holds it"):
        read(tmp_path)


def test_unreadable_files_are_counted_each_time_until_they_are_repaired(tmp_path, caplog):
    os.truncate(write(tmp_path, *numbered("a", "b")) / "b/3.png", 60)
    settings = DataSettings(path=str(tmp_path))
    for _ in "first", "remembered":
        with pytest.raises(UserError, match=r"1 of 10 images cannot be read:\n.*b/3\.png"):
            readers.load(settings)
    assert len(readers.load(dataclasses.replace(settings, unreadable="skip")).labels) == 9
    assert "1 of 10 images cannot be read, and are left out" in caplog.text
    write(tmp_path, "b/3.png")
    assert len(readers.load(settings).labels) == 10


def turned(grey):
    exif = Image.Exif()
    exif[0x0112] = 6
    return Image.fromarray(np.rot90(grey)), {"exif": exif, "quality": 100}


ODD = {
    " grey.JPEG": lambda grey: (Image.fromarray(grey), {"format": "PNG"}),
    " 猫 🐈.gif": lambda grey: (Image.fromarray(grey).convert("P"), {}),
    "\n\"'$(x)*.png": lambda grey: (Image.fromarray(np.dstack([0 * grey, 255 - grey])), {}),
    "\\,;%s{}.jpg": lambda grey: (Image.fromarray(grey).convert("CMYK"), {"quality": 100}),
    " caf\udce9.TIF": lambda grey: (Image.fromarray(grey.astype(np.uint16) * 257), {}),
    ".a.b.Jpg": turned,
    ".webp": lambda grey: (Image.fromarray(grey), {"lossless": True}),
    ".bmp": lambda grey: (Image.fromarray(grey), {}),
}


@pytest.mark.parametrize("splits", [{"": "photos"}, {"train": "Train", "test": "VALID"}])
def test_a_folder_with_every_oddity_is_read_as_its_clean_twin(splits, tmp_path):
    clean, odd, rng = tmp_path / "clean", tmp_path / "odd", np.random.default_rng(0)
    for split, respelt in splits.items():
        for name, stored in ("c2", "c2"), ("c10", "c10"), ("é", "e\u0301"):
            for folder in (plain := clean / split / name), (messy := odd / respelt / stored):
                folder.mkdir(parents=True)
            for i, (ending, save) in enumerate(ODD.items()):
                grey = np.uint8(np.add.outer(np.arange(6) * 9, np.arange(9)) + rng.integers(200))
                Image.fromarray(grey).convert("RGB").save(plain / f"{i}.png")
                image, options = save(grey)
                image.save(messy / f"{i}{ending}", **options)
            write(messy, "._0.png", ".ipynb_checkpoints/0.png", "Thumbs.db", "3 cut.png")
            os.truncate(messy / "3 cut.png", 70)
        write(odd / respelt, "c1/empty.jpg", "c3/notes.txt", ".DS_Store", "__MACOSX/c2/0.png")
        os.truncate(odd / respelt / "c1/empty.jpg", 0)

    twins = read(clean), read(odd)
    assert twins[0].classes == twins[1].classes == ("c2", "c10", "é")
    assert [len(data.faults) for data in twins] == [0, 4 * len(splits)]
    np.testing.assert_equal(*((data.labels, data.is_test) for data in twins))
    np.testing.assert_equal(*([vars(task) for task in AUTO.tasks(data, 0)] for data in twins))
    for i in range(24 * len(splits)):
        expected, found = (data.read(i, 8) for data in twins)
        np.testing.assert_allclose(found.pixels, expected.pixels.astype(int), atol=3)
        assert found.aspect == 1.5


def test_a_class_whose_name_is_no_utf8_gets_one_that_can_be_printed(tmp_path):
    assert read(write(tmp_path, "a/1.png", "caf\udce9/1.png")).classes == ("a", r"caf\xe9")


def test_a_streams_tasks_are_in_natural_order_and_each_has_its_own_layout(tmp_path):
    write(tmp_path, *numbered("day10/ant", "day10/cat", "Day2", "day1/cat"), ".partial/1.png")
    write(tmp_path, "day3/day3/train/dog/1.png", "day3/day3/val/dog/2.png", "day4/notes.txt")
    os.truncate(write(tmp_path, "day5/arriving.png") / "day5/arriving.png", 9)
    data = read(tmp_path, Past())
    assert data.classes == ("cat", "dog", "ant")
    assert [
        (task.name, len(task.train), len(task.test), data.classes_of(task.train))
        for task in STREAM.tasks(data, 0)
    ] == [("day1", 4, 1, [0]), ("Day2", 5, 0, []), ("day3", 1, 1, [1]), ("day10", 8, 2, [0, 2])]
    assert "Waiting: day4, day5. No image that can be read" in told(data)
    assert len(data.faults) == 1


@pytest.mark.parametrize("validation", [0, 0.3])
def test_a_tasks_split_and_batches_depend_only_on_its_own_files(validation, tmp_path):
    def second_task(past):
        data = read(tmp_path, past)
        task = dataclasses.replace(STREAM, fraction=0.8).tasks(data, 0, validation)[1]
        with Loader(data, DataSettings(image_size=4, canvas_scale=1)) as loader:
            batches = [
                (b.canvases, b.labels) for b in loader.shuffled(task.train, 4, (0, 1), range(6))
            ]
        files = [listed(data, tmp_path, each) for each in (task.train, task.test)]
        return files, data.fingerprint(task.images), batches

    write(tmp_path, *numbered("1/dog", "1/eel"), *numbered("2/cat", "2/dog", count=10))
    before = second_task(Past())
    shutil.rmtree(tmp_path / "1")
    write(tmp_path, *numbered("3/ant", "3/cat"))
    np.testing.assert_equal(second_task(Past(["1", "2"], ["dog", "eel", "cat"])), before)


def test_a_task_waits_for_its_training_images(tmp_path):
    write(tmp_path, *numbered("1/cat", "1/dog", "2/test/cat", "2/test/dog", "3/cat", "3/dog"))
    data = read(tmp_path, Past())
    assert (data.domain_names, [*data.deliveries.waiting]) == (("1", "3"), ["2"])
    write(tmp_path, *numbered("2/train/cat", "2/train/dog"))
    assert "2" in read(tmp_path, Past(["1", "3"], earlier=data.deliveries)).domain_names


def test_a_stream_whose_folders_are_all_gone_keeps_its_tasks(tmp_path):
    tasks = STREAM.tasks(read(tmp_path, Past(["a", "b"], ["cat"])), 0)
    assert [(task.name, len(task.images)) for task in tasks] == [("a", 0), ("b", 0)]


@pytest.mark.parametrize(
    ("name", "past", "words"),
    [
        ("1.png", Past(), r"holds images of no task \(1.png\)"),
        ("train/a/1.png", Past(), "holds train/, but a stream"),
        ("day9/1.png", Past(["day10"]), "day9 sorts before day10"),
        ("day1/notes.txt", Past(), "no usable images"),
    ],
)
def test_a_faulty_stream(name, past, words, tmp_path):
    with pytest.raises(UserError, match=words):
        read(write(tmp_path, name), past)
