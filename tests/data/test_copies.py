"""Copies and groups are one unit in every split, and unreadable files are few."""

import shutil

import numpy as np
import pytest
import tifffile
from pictures import listed, numbered, read, write
from PIL import Image

from cssl_jax.data import readers
from cssl_jax.data.scenarios import Scenario
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError
from cssl_jax.runs import stream


def contents(data, images):
    return [Image.open(data.name(i)).tobytes() for i in images]


def begun(data):
    tasks = range(len(data.domain_names))
    members = {i: stream.members(data, np.flatnonzero(data.domains == i)) for i in tasks}
    return stream.History(data.domain_names, data.classes, members)


@pytest.mark.parametrize("validation", [0, 0.25])
def test_copies_are_held_out_together_and_scored_once(validation, tmp_path):
    for name in numbered(*"abcd", count=10):
        copy = tmp_path / name.replace(".png", " (1).png")
        Image.open(write(tmp_path, name) / name).save(copy, dpi=(72, 72))  # With other metadata.
    data = read(tmp_path)
    [task] = Scenario(num_tasks=1).tasks(data, 0, validation)
    scored = contents(data, task.test)
    assert len(scored) == len(set(scored)) == 8
    assert set(scored).isdisjoint(contents(data, task.train))
    assert len(task.train) == 2 * len(task.labelled) == (48 if validation else 64)


def test_a_copy_without_a_label_is_not_trained_on_if_its_twin_is_scored(tmp_path):
    names = numbered("a", "b", count=10)
    rows = [f"{name},{name[0]}\n{name}.png," for name in names]
    for name in names:
        shutil.copy(write(tmp_path, name) / name, tmp_path / f"{name}.png")
    (tmp_path / "all.csv").write_text("\n".join(["path,label", *rows]))
    data = read(tmp_path / "all.csv")
    for validation in 0, 0.25:
        [task] = Scenario("data", 1).tasks(data, 0, validation)
        assert len(task.test) == 4
        assert set(contents(data, task.test)).isdisjoint(contents(data, task.train))


def test_a_given_test_image_is_not_scored_if_its_copy_or_group_is_trained_on(tmp_path):
    write(tmp_path, *(f"{i}.png" for i in range(6)))
    shutil.copy(tmp_path / "0.png", tmp_path / "3.png")
    rows = ["0,a,train,", "1,b,train,tom", "2,a,test,", "3,a,test,", "4,b,test,tom", "5,b,test,"]
    lines = [row.replace(",", ".png,", 1) for row in rows]
    (tmp_path / "all.csv").write_text("\n".join(["path,label,split,group", *lines]))
    data = read(tmp_path / "all.csv")
    assert [name for name, _, side in listed(data, tmp_path) if side == "test"] == [
        "2.png",
        "5.png",
    ]
    assert any("2 of 4" in note for note in data.notes)


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_later_folder_keeps_earlier_images_and_groups_on_their_side(is_gone, tmp_path):
    def deliver(day, patients):
        names = [f"{i}.png" for i in range(len(patients))]
        write(tmp_path, *(f"{day}/{name}" for name in names))
        rows = [f"{name},{'ab'[p % 2]},{p}" for name, p in zip(names, patients, strict=True)]
        (tmp_path / day / "labels.csv").write_text("\n".join(["path,label,patient", *rows]))

    deliver("day1", range(20))
    first = read(tmp_path, stream.History())
    sides = {int(name[5:-4]): side for name, _, side in listed(first, tmp_path)}
    deliver("day2", [*range(19, -1, -1), *range(20, 40)])  # Each patient comes again.
    for i in range(5):  # And five pictures do, under other patients' names.
        Image.open(tmp_path / f"day1/{i}.png").save(tmp_path / f"day2/{20 + i}.png", dpi=(i + 1, 1))
    if is_gone:
        shutil.rmtree(tmp_path / "day1")
    found = {name: side for name, _, side in listed(read(tmp_path, begun(first)), tmp_path)}
    assert [found[f"day2/{19 - i}.png"] for i in range(20)] == [sides[i] for i in range(20)]
    # A picture that was learned from is left out, and one for testing stays so.
    expected = [{"train": None, "test": "test"}[sides[i]] for i in range(5)]
    assert [found.get(f"day2/{20 + i}.png") for i in range(5)] == expected


def test_a_stream_takes_corrected_labels_but_not_the_name_of_an_archive(tmp_path):
    write(tmp_path, *numbered("day1/cat", "day1/dog"))
    first = read(tmp_path, stream.History())
    shutil.copytree(tmp_path / "day1", tmp_path / "backup")
    (tmp_path / "day1/eel").mkdir()
    (tmp_path / "day1/cat/0.png").rename(tmp_path / "day1/dog/was-cat.png")
    (tmp_path / "day1/cat/1.png").rename(tmp_path / "day1/eel/1.png")
    data = read(tmp_path, begun(first))
    assert [data.classes[i] for i in data.labels] == ["dog", "eel", *["cat"] * 3, *["dog"] * 5]
    assert data.is_test.tolist() == first.is_test.tolist()

    shutil.rmtree(tmp_path / "backup")
    (tmp_path / "done").mkdir()
    (tmp_path / "day1").rename(tmp_path / "done/day1")
    assert read(tmp_path, begun(data)).labels.tolist() == data.labels.tolist()
    (tmp_path / "done/day1").rename(tmp_path / "done/2026-01-01")  # Now `done` has no labels.
    (tmp_path / "done/2026-01-01/eel/1.png").rename(tmp_path / "done/2026-01-01/cat/1.png")
    moved = read(tmp_path, begun(data))
    assert [moved.classes[i] for i in moved.labels] == ["dog", *["cat"] * 4, *["dog"] * 5]
    assert moved.is_test.tolist() == first.is_test.tolist()


@pytest.mark.parametrize(("good", "bad", "is_few"), [(8, 2, 1), (8, 3, 0), (95, 5, 1), (94, 6, 0)])
def test_only_a_few_unreadable_images_are_skipped(good, bad, is_few, tmp_path):
    write(tmp_path, *numbered("day1", count=200), *numbered("day2", count=good))
    for i in range(bad):
        (tmp_path / f"day2/{i}.jpg").write_bytes(b"no image")
    settings = DataSettings(path=str(tmp_path), unreadable="skip")

    def load_stream():
        return readers.announced(read(tmp_path, stream.History()), settings, quietly=False)

    for load in (
        load_stream,  # By the folder, among however many.
        lambda: readers.images(tmp_path / "day2", settings),
    ):
        if is_few:
            assert len(load().faults) == bad
        else:
            with pytest.raises(UserError):
                load()
    settings = DataSettings(path=str(tmp_path), unreadable="skip_all")
    assert len(load_stream().images) == 200 + good


def test_a_delivery_beyond_the_estimated_range_is_not_cut_off_unasked(tmp_path):
    def deliver(day, white):
        (tmp_path / day).mkdir()
        for i in range(3):
            values = np.random.default_rng([white, i]).integers(0, white, (8, 8), np.uint16)
            Image.fromarray(values).save(tmp_path / day / f"{i}.png")

    deliver("day1", 1000)
    first = read(tmp_path, stream.History())
    deliver("day2", 1060)
    assert len(read(tmp_path, begun(first), pixel_range=first.pixel_range).images) == 6
    deliver("day3", 4000)
    with pytest.raises(UserError, match="day3"):
        read(tmp_path, begun(first), pixel_range=first.pixel_range)
    assert len(read(tmp_path, begun(first), pixel_range=first.pixel_range, clip=True).images) == 9


def test_deep_images_are_copies_by_all_their_bits(tmp_path):
    for name, (value, text) in enumerate([(0.25, "a"), (0.25, "b"), (0.26, "a")]):
        tifffile.imwrite(tmp_path / f"{name}.tif", np.full((4, 4), value, "f4"), description=text)
    assert read(tmp_path).units.tolist() == [0, 0, 1]
