"""Images that belong to no data set: those that a command names, and those in memory."""

import hashlib
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from pictures import numbered, read, told, write
from PIL import Image

from cssl_jax.data import readers
from cssl_jax.data.images import decode
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError

USUAL = DataSettings()


def names(data, root):
    return [data.name(i).removeprefix(f"{root}/") for i in range(len(data.labels))]


def test_a_folders_rows_go_by_name_whatever_their_split(tmp_path):
    expected = ["test/a/1.png", "train/2.png", "train/10.png", "train/b/1.png"]
    write(tmp_path, *expected, "train/2_mask.png", "train/.3.png")
    assert names(readers.images(tmp_path, USUAL), tmp_path) == expected
    listed = readers.find(tmp_path, USUAL)
    assert len(listed.rows) == 4
    assert names(readers.images([listed.first(2)], USUAL), tmp_path) == expected[:2]
    assert names(readers.images(tmp_path / "train/2.png", USUAL), tmp_path) == ["train/2.png"]


def test_a_manifests_rows_keep_their_order_and_only_some_may_be_faulty(tmp_path):
    (write(tmp_path, "a.png", "b.png") / "empty.png").touch()
    (file := tmp_path / "m.csv").write_text("path\nb.png\ngone.png\nempty.png\na.png\n")
    data = readers.images(file, USUAL)
    assert names(data, tmp_path) == ["b.png", "a.png"]
    assert len(data.faults) == 2 and all(fault in told(data) for fault in data.faults)
    with pytest.raises(UserError, match=r"empty\.png"):
        readers.images(tmp_path / "empty.png", USUAL)
    with pytest.raises(UserError, match=r"gone\.png"):
        readers.by_name([str(tmp_path / "gone.png")], USUAL).read(0, 4)


@pytest.mark.parametrize(("cache_gb", "again"), [(1, 2), (0, 6)])
def test_only_new_and_changed_files_are_decoded_again(cache_gb, again, tmp_path):
    root, cache = write(tmp_path / "photos", *numbered("a")), tmp_path / "cache"
    settings = DataSettings(cache_dir=str(cache), cache_gb=cache_gb)
    readers.images(root, settings)
    readers.images([readers.find(root, settings).first(1)], settings)  # It forgets no others.
    write(root, "0.png")
    Image.new("L", (3, 3)).save(root / "a/2.png")
    with mock.patch.object(decode, "verify", wraps=decode.verify) as verify:
        data = readers.images(root, settings)
    assert (verify.call_count, cache.exists()) == (again, bool(cache_gb))
    starts = [hashlib.sha256(f.read_bytes()).digest()[:8] for f in sorted(root.rglob("*.png"))]
    assert data.digests.astype("<u8").tobytes() == b"".join(starts)


def test_what_users_have_stored_comes_from_the_files_sha256(tmp_path):
    start = hashlib.sha256((write(tmp_path, "a.png") / "a.png").read_bytes()).digest()[:8]
    data = readers.images(tmp_path, USUAL)
    assert data.digests.astype("<u8").tobytes() == start
    assert data.identify(0) == str(int(start.hex(), 16) | 1)


@pytest.mark.parametrize(("stated", "grey"), [((), 187), ((0, 6000), 128)])
def test_deep_images_get_the_stated_range_or_whole_bits(stated, grey, tmp_path):
    Image.fromarray(np.array([[0, 3001]] * 2, np.uint16)).save(tmp_path / "a.png")
    data = readers.images(tmp_path, DataSettings(pixel_range=stated))
    assert data.pixel_range == (stated or (0, 4095)) and bool(data.notes) != bool(stated)
    assert data.read(0, 2).pixels[0, 1, 0] == grey


def test_a_path_an_image_and_an_array_give_the_same_crop(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 8, 3), np.uint8)
    Image.fromarray(pixels).save(file := tmp_path / "a.png")
    preprocessing = Preprocessing(4, 4, (), ())
    with Image.open(file) as image:
        data = readers.in_memory([file, str(file), image, pixels], USUAL).centred(preprocessing)
        np.testing.assert_equal([data.read(i, 4).pixels for i in range(4)], [pixels[:, 2:6]] * 4)
    stored = read(tmp_path)
    assert not data.cache_key and stored.centred(preprocessing).cache_key != stored.cache_key


@pytest.mark.parametrize(
    "image", [7, np.zeros((4, 4)), np.zeros((4, 4, 2), np.uint8), Image.new("L", (0, 4))]
)
def test_what_is_no_image_is_named_when_it_is_read(image):
    data = readers.in_memory([np.zeros((4, 4), np.uint8), image], USUAL)
    assert data.read(0, 4).pixels.shape == (4, 4, 3)
    with pytest.raises(UserError, match=r"^images\[1\] "):
        data.read(1, 4)


def test_deep_images_in_memory_without_a_range_are_warned_of_once(caplog):
    data = readers.in_memory([Image.fromarray(np.full((2, 2), 257, np.uint16))] * 2, USUAL)
    assert [data.read(i, 2).pixels.max() for i in range(2)] == [1, 1]
    assert caplog.text.count("65535") == 1


def test_reading_data_imports_no_jax():
    code = (
        "import sys, cssl_jax.runs.stream, cssl_jax.data.scenarios; "
        "print(*{'jax', 'flax', 'optax', 'grain'} & sys.modules.keys())"
    )
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()
