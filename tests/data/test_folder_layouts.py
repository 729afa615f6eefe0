"""Folders as people have them, and streams of such folders."""

import dataclasses
import itertools
import os
import shutil

import numpy as np
import pytest
from pictures import listed, numbered, read, told, write
from PIL import Image

from cssl_jax.data import readers
from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Scenario
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError
from cssl_jax.runs.stream import History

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
    "wrapped": (
        "w/w/train/a/1 w/w/train/b/1 w/w/test/a/2",
        {},
        "a b a!",
        "",
    ),
    "one folder": (
        "a/1 a/2",
        {},
        "- -",
        "(a) are classes, pass --config.data.labels=folders",
    ),
    "one folder, as a class": ("w/a/1", {"labels": "folders"}, "a", ""),
    "a class named train": ("bus/1 train/2", {}, "bus train", "To train on train/ alone"),
    "no labels in train": (
        "train/1 test1/2",
        {},
        "-",
        "Not used: test1/.*(train) are classes",
    ),
    "those as classes": ("train/1 test/2", {"labels": "folders"}, "test train", ""),
    "labels only in test": ("train/1 test/a/2", {}, "-", "evaluation.transfer.path="),
    "no labels in test": ("train/a/1 train/b/1 test/2 val/a/3", {}, "a b a!", "Not used: test/"),
    "test and val": ("train/a/1 train/b/1 test/a/2 val/b/3", {}, "a b a!", "test_split=val"),
    "val chosen": ("train/a/1 train/b/1 test/a/2 val/b/3", {"test_split": "Val"}, "a b b!", ""),
    "valid as a class": ("invalid/1 valid/2", {}, "invalid valid", ""),
    "test as a class": ("control/1 test/2", {}, "control test", ""),
    "images as a class": ("images/1 tables/2 text/3", {}, "images tables text", ""),
    "people like months": ("April_Li/1 Jan_Wu/2", {}, "April_Li Jan_Wu", ""),
    "ages like days": ("01-05/1 06-10/2", {}, "01-05 06-10", ""),
    "months in both splits": (
        "train/june/1 train/may/1 test/june/2 test/may/2",
        {},
        "june may june! may!",
        "",
    ),
    "like a stream": ("d1/a/1 d2/a/2", {}, "d1 d2", "configs/stream.py"),
}


# The first release read these otherwise.
BY_NAMES = {
    "yolo": ("train/images/1 valid/images/2", {}, "-", "Not used: valid/"),
    "yolo, images first": ("images/train/1 images/val/2", {}, "-", "Not used: images/val/"),
    "coco": ("train2017/1 val2017/2 annotations/panoptic/3", {}, "-", "masks .*(1)"),
    "intel": (
        "seg_train/seg_train/a/1 seg_train/seg_train/b/1 seg_test/seg_test/b/2 seg_pred/3",
        {},
        "a b b!",
        "seg_pred/",
    ),
    "twice": ("train/train/a/1 train/train/b/1 test/test/a/2", {}, "a b a!", ""),
    "sets": ("Training_Set/a/1 Training_Set/b/1 testSet/a/2", {}, "a b a!", ""),
    "val by its kind": (
        "train2/a/1 train2/b/1 test2/a/2 val2/b/3",
        {"test_split": "val"},
        "a b b!",
        "",
    ),
    "a camera": ("DCIM/100APPLE/1 DCIM/101APPLE/2", {}, "- -", "There are no labels"),
    "a phone": ("DCIM/Camera/1 DCIM/Screenshots/2", {}, "- -", "There are no labels"),
    "days": ("2025-01-02/1 2025-01-03/2", {}, "- -", "There are no labels"),
    "parts": ("x_images_part_1/1 x_images_part_2/2", {}, "- -", "There are no labels"),
    "a nas": ("a/1 b/2 #recycle/a/3 a/#snapshot/4 @Recycle/5", {}, "a b", ""),
    "spellings": ("Red_Fox/1 red-fox/2 dog/3", {"test_fraction": 0}, "dog red-fox red-fox", ""),
    "spellings in a split": ("train/ox/1 train/yak/1 test/OX/2", {}, "ox yak ox!", ""),
    "letters": ("A/1 a/2", {}, "A a", ""),
    "img2dataset": ("00000/000000000 00001/000010000", {}, "- -", ""),
    "gtsrb": ("00000/00000_00000 00001/00000_00000", {}, "00000 00001", ""),
    "loose images": ("1 a/2 b/3", {}, "- a b", ""),
    "mostly loose images": ("1 2 3 a/4 b/5", {}, "- - - - -", ""),
    "loose in a split": ("train/1 train/a/2 train/b/3 test/4 test/a/5", {}, "- a b a!", "test/4"),
    "a cover above no classes": ("0 a/1 a/2 a/3", {}, "- - - -", ""),
    "mvtec": (
        "train/good/1 test/good/2 test/cut/3 ground_truth/cut/3_mask",
        {},
        "good",
        "nothing is scored",
    ),
    "splits in classes": ("a/train/1 a/test/2 b/train/3", {}, "a! a b", ""),
    "sets in classes": ("a/TestSet/1 a/TrainSet/2 b/dev/3", {}, "a! a b", ""),
    "mmsegmentation": ("img_dir/train/1 img_dir/val/2 ann_dir/train/1", {}, "-", "left out (1)"),
    "nnu-net": ("imagesTr/1 imagesTs/2 labelsTr/1", {}, "-", "Not used: imagesTs/.*out (1)"),
    "duts": ("DUTS-TR-Image/1 DUTS-TR-Mask/1", {}, "-", "left out (1)"),
    "unlabelled tests": ("a/1 b/2 test/3", {}, "a b", "Not used: test/"),
    "tests, as none": ("x/train/1 x/test/2 y/3", {"labels": "none"}, "- -", "are not used (1)"),
    "masks beside": ("s1 s1_mask s1_mask_2 s2 s3_mask", {}, "- - -", "left out (2)"),
    "masks in classes": ("a/images/1 a/masks/1 b/images/2 b/masks/2", {}, "a b", "left out (2)"),
    "mask and image": ("img_1 mask_1 7_sat 7_mask", {}, "- -", "left out (2)"),
    "masks of a split": ("train/1 train_masks/1 test/2", {}, "-", "left out (1)"),
    "masks kept": ("s1 s1_mask", {"companions": "keep"}, "- -", ""),
    "classes like splits": ("bullet_train/1 test_tube/2", {}, "bullet_train test_tube", ""),
}


@pytest.mark.parametrize("layout", LAYOUTS | BY_NAMES)
def test_a_layout_is_read_one_way_and_the_other_is_told(layout, tmp_path):
    names, settings, classes, words = (LAYOUTS | BY_NAMES)[layout]
    write(tmp_path, *(f"{name}.png" for name in names.split()))
    data = read(tmp_path, **settings)
    found = [(label or "-") + "!" * (split == "test") for _, label, split in listed(data, tmp_path)]
    assert found == classes.split()
    assert all(part in told(data) for part in words.split(".*"))
    assert ("stream.py" in told(data)) == (layout == "like a stream") or layout in BY_NAMES


@pytest.mark.parametrize("above", ["", "pets/", "train/"])
def test_a_cover_picture_changes_no_task(above, tmp_path):
    def tasks():
        data = read(tmp_path)
        return [(task.name, listed(data, tmp_path, task.images)) for task in AUTO.tasks(data, 0)]

    write(tmp_path, *numbered(f"{above}cat", f"{above}dog"))
    before = tasks()
    write(tmp_path, "cover.png", f"{above}cover.png")
    assert tasks() == before and [name for name, _ in before] == ["cat", "dog"]
    assert "cover.png" in told(read(tmp_path))


def test_numbered_folders_with_statistics_are_shards(tmp_path):
    write(tmp_path, *numbered("00000", "00001", count=1))
    for shard in "00000", "00001":
        (tmp_path / f"{shard}_stats.json").write_text("{}")
    assert read(tmp_path).labels.tolist() == [-1, -1]


def test_a_class_is_one_in_all_tasks_however_it_is_spelt(tmp_path):
    write(tmp_path, "1/cat/1.png", "1/dog/2.png", "2/Cat/3.png", "2/dog /4.png")
    data = read(tmp_path, History())
    assert (data.classes, data.labels.tolist()) == (("cat", "dog"), [0, 1, 0, 1])
    shutil.rmtree(tmp_path / "1")
    data = read(tmp_path, History(["1"], ["dog", "cat"]))
    assert (data.classes, data.labels.tolist()) == (("dog", "cat"), [1, 0])


def test_photos_of_masks_are_a_class_and_drawn_masks_are_none(tmp_path):
    for name in "mask", "face", "xray/lungs":
        (tmp_path / name).mkdir(parents=True)
        Image.effect_noise((16, 16), 60).save(tmp_path / name / "1.png")
    (tmp_path / "xray/masks").mkdir()
    Image.new("1", (16, 16)).save(tmp_path / "xray/masks/1.png")
    data = read(tmp_path)
    assert (data.classes, len(data.labels)) == (("face", "mask", "xray"), 3)


@pytest.mark.parametrize(("other", "count"), [(Image.effect_noise, 1), (None, 2)])
def test_a_flat_folder_holds_masks_only_beside_photos(other, count, tmp_path):
    flat = Image.new("1", (16, 16))
    for name, image in ("lung_masks", flat), ("scans", other((16, 16), 60) if other else flat):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "1.png")
    assert len(read(tmp_path).labels) == count


def test_a_stream_takes_numbered_train_folders_and_tells_of_masks(tmp_path):
    write(tmp_path, *numbered("train1", "ground_truth"))
    assert "Passed over: ground_truth. It seems to hold" in told(read(tmp_path, History()))
    assert read(write(tmp_path, *numbered("train2")), History()).domain_names == (
        "train1",
        "train2",
    )


def test_a_class_whose_names_end_like_copies_is_still_scored(tmp_path):
    data = read(write(tmp_path, *(f"{name}/leaf_rot_{i}.png" for name in "ab" for i in range(5))))
    assert data.is_test.sum() == 2


def test_a_link_that_leads_nowhere_is_named(tmp_path):
    (write(tmp_path, "1.png") / "2.png").symlink_to("moved.png")
    [fault] = (data := read(tmp_path)).faults
    assert len(data.labels) == 1 and "2.png: it is a link that leads nowhere" in fault


@pytest.mark.parametrize(
    "copy", ["{}_aug{}.png", "{}_jpg.rf.00ff{}.png", "film{}_frame00{}.png", "v{}/frame{}.png"]
)
def test_copies_stay_on_one_side_of_what_is_held_out(copy, tmp_path):
    cells = itertools.product("ab", range(10), range(3))
    data = read(write(tmp_path, *(f"{name}/{copy.format(i, j)}" for name, i, j in cells)))
    assert data.is_test.sum() == 12
    assert (data.is_test.reshape(20, 3).sum(axis=1) % 3 == 0).all()
    [task] = Scenario("auto", num_tasks=1).tasks(data, 0, validation=0.25)
    assert len(task.test) == 12 and not {*task.train // 3} & {*task.test // 3}


def test_what_is_held_out_depends_only_on_the_classs_own_files(tmp_path):
    first = write(tmp_path / "first", *numbered("b", count=20), "c/only.png")
    second = write(tmp_path / "second", *numbered("b", count=20), *numbered("a"))
    held = [[r for r in listed(read(root), root) if r[2] == "test"] for root in (first, second)]
    assert [label for _, label, _ in held[1]] == ["a", "b", "b", "b", "b"]
    assert held[0] == held[1][1:]
    assert "20% of each class is held out" in told(read(first))
    assert read(first, test_fraction=0.5).is_test.sum() == 10


def test_photos_and_a_manifest_that_are_passed_over_are_told(tmp_path):
    write(tmp_path, "images/1.png", "images/2.CR2", "images/._2.CR2")
    (tmp_path / "labels.csv").write_text("0,cat\n1,dog\n")
    notes = told(read(tmp_path))
    assert "Not read: images/2.CR2, labels.csv" in notes and "converted to JPEG" in notes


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
    levels = iter(rng.permutation(200))  # No picture is a copy of another.
    for split, respelt in splits.items():
        for name, stored in ("c2", "c2"), ("c10", "c10"), ("é", "e\u0301"):
            for folder in (plain := clean / split / name), (messy := odd / respelt / stored):
                folder.mkdir(parents=True)
            for i, (ending, save) in enumerate(ODD.items()):
                grey = np.uint8(np.add.outer(np.arange(6) * 9, np.arange(9)) + next(levels))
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
    data = read(tmp_path, History())
    assert data.classes == ("cat", "dog", "ant")
    assert [
        (task.name, len(task.train), len(task.test), data.classes_of(task.train))
        for task in STREAM.tasks(data, 0)
    ] == [("day1", 4, 1, [0]), ("Day2", 5, 0, []), ("day3", 1, 1, [1]), ("day10", 8, 2, [0, 2])]
    assert "Waiting: day4, day5. It has no readable image" in told(data)
    assert len(data.faults) == 1


@pytest.mark.parametrize("validation", [0, 0.3])
def test_a_tasks_split_and_batches_depend_only_on_its_own_files(validation, tmp_path):
    def second_task(history):
        data = read(tmp_path, history)
        task = dataclasses.replace(STREAM, fraction=0.8).tasks(data, 0, validation)[1]
        with Loader(data, DataSettings(image_size=4, canvas_scale=1)) as loader:
            batches = [
                (b.canvases, b.labels) for b in loader.shuffled(task.train, 4, (0, 1), range(6))
            ]
        files = [listed(data, tmp_path, each) for each in (task.train, task.test)]
        return files, data.fingerprint(task.images), batches

    write(tmp_path, *numbered("1/dog", "1/eel"), *numbered("2/cat", "2/dog", count=10))
    before = second_task(History())
    shutil.rmtree(tmp_path / "1")
    write(tmp_path, *numbered("3/ant", "3/cat"))
    np.testing.assert_equal(second_task(History(["1", "2"], ["dog", "eel", "cat"])), before)


def test_a_task_waits_for_its_training_images(tmp_path):
    write(tmp_path, *numbered("1/cat", "1/dog", "2/test/cat", "2/test/dog", "3/cat", "3/dog"))
    data = read(tmp_path, History())
    assert (data.domain_names, [*data.deliveries.waiting]) == (("1", "3"), ["2"])
    write(tmp_path, *numbered("2/train/cat", "2/train/dog"))
    assert "2" in read(tmp_path, History(["1", "3"], earlier=data.deliveries)).domain_names


def test_a_stream_whose_folders_are_all_gone_keeps_its_tasks(tmp_path):
    tasks = STREAM.tasks(read(tmp_path, History(["a", "b"], ["cat"])), 0)
    assert [(task.name, len(task.images)) for task in tasks] == [("a", 0), ("b", 0)]


@pytest.mark.parametrize(
    ("name", "history", "words"),
    [
        ("1.png", History(), r"holds images of no task \(1.png\)"),
        ("train/a/1.png", History(), "holds train/, but a stream"),
        ("day1/notes.txt", History(), "no usable images"),
    ],
)
def test_a_faulty_stream(name, history, words, tmp_path):
    with pytest.raises(UserError, match=words):
        read(write(tmp_path, name), history)
