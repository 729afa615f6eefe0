import ast
import json

import numpy as np
import pytest
import safetensors
import tiny
from PIL import ExifTags, Image, ImageCms
from stored_runs import noise, write_run

from cssl_jax.cli.embed import embed
from cssl_jax.cli.export import export
from cssl_jax.config.plan import resolve
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.errors import UserError
from cssl_jax.runs import pretrained

AWKWARD = 'it\'s "a"\\n\n{file} é.safetensors'
VIEW = {"data.image_size": 16, "data.test_crop": 0.85, "data.mean": "0.3,0.5,0.6"}
STANDARD, BOTTLENECK = {"encoder.stem": "standard"}, {"encoder.name": "resnet50"}
ENCODERS = {
    "resnet18": STANDARD | {"encoder.depths": "2,2,2,2", "encoder.width": 64},
    "small_stem": {"encoder.depths": "1,2,1,1", "encoder.width": 64},
    "padded_stem": {"encoder.depths": "1,1,1,1", "encoder.small_stem_padding": 2},
    "one_stage": {"encoder.small_stem_padding": 0},
    "narrow_standard_stem": STANDARD | {"encoder.depths": "2,1,2"},
    "five_stages": {"encoder.depths": "1,1,1,1,2"},
    "five_full_stages": STANDARD | {"encoder.depths": "1,1,1,1,1", "encoder.width": 64},
    "two_full_bottlenecks": BOTTLENECK | STANDARD | {"encoder.depths": "2,1", "encoder.width": 64},
    "narrow_bottlenecks": BOTTLENECK | {"encoder.depths": "1,2,1,1"},
    "vit": tiny.VIT,
    "vit_mean_fixed": tiny.VIT | {"encoder.pooling": "mean", "encoder.positions": "fixed"},
    "dinov2": tiny.VIT
    | {"encoder.layer_scale": True, "encoder.registers": 2, "encoder.norm_epsilon": 0.01},
    "swin_shifted": tiny.SWIN | {"encoder.depths": "2,3,2"},
    "swin_wide_window": tiny.SWIN | {"encoder.depths": "2,2,2", "encoder.window": 4},
    "swin_whole_grid": tiny.SWIN | {"encoder.depths": "2", "encoder.window": 0},
    "swin_odd_window": tiny.SWIN | {"data.image_size": 24, "encoder.window": 3},
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for turn in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = turn
        noise(40 + turn, 31, turn).save(folder / f"turned{turn}.jpg", exif=exif)
    for mode, name in ("L", "grey.png"), ("P", "palette.gif"), ("CMYK", "ink.jpg"):
        noise(23, 50).convert(mode).save(folder / name)
    for width, height in (5, 3), (19, 19), (700, 9), (640, 480):
        noise(width, height).save(folder / f"{width}.png")
    noise(30, 20).convert("RGBA").rotate(30).save(folder / "transparent.png")
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    noise(30, 20).save(folder / "srgb.jpg", icc_profile=srgb)
    # Red and green change places, and the name goes.
    odd = srgb.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    noise(30, 20).save(folder / "profile.jpg", icc_profile=odd.replace(b"R\0G", b"G\0R"))
    return folder


@pytest.mark.torch
@pytest.mark.parametrize("name", ENCODERS)
def test_the_printed_lines_give_the_features_of_embed(name, photos, pictures, tmp_path):
    import torch

    run, _ = write_run(tmp_path / "run", photos, VIEW | ENCODERS[name], stored=(0, 1))
    defined = {}
    exec(export(run, tmp_path / AWKWARD, 0), defined)
    embed(run, pictures, tmp_path / "features.npz", 0, False)
    ours = np.load(tmp_path / "features.npz")
    views = torch.stack([defined["preprocess"](Image.open(path)) for path in ours["paths"]])
    with torch.no_grad():
        theirs = defined["model"](views).numpy()
    assert theirs.shape == ours["features"].shape and len(theirs) == 18
    assert theirs.std(axis=0).max() > 0.01  # So the bound below tells images apart.
    np.testing.assert_allclose(ours["features"], theirs, rtol=0, atol=1e-4)
    with safetensors.safe_open(tmp_path / AWKWARD, "numpy") as file:
        assert set(file.keys()) == defined["model"].state_dict().keys()


@pytest.mark.torch
@pytest.mark.parametrize(("resize", "crop"), [(16, 16), (19, 16), (37, 32), (18, 15)])
def test_the_crop_is_torchvisions_to_the_pixel(resize, crop):
    from torchvision.transforms import InterpolationMode, functional

    ours = Preprocessing(resize, crop, (0, 0, 0), (1, 1, 1))
    for width in [*range(1, 60), 4000]:
        for image in noise(width, 21), noise(21, width):
            resized = functional.resize(image, resize, InterpolationMode.BICUBIC)
            np.testing.assert_array_equal(ours.centre(image), functional.center_crop(resized, crop))


def test_the_file_has_pytorchs_layouts_and_its_preprocessing(photos, tmp_path):
    run, models = write_run(tmp_path / "run", photos, VIEW)
    export(run, tmp_path / "new/model.safetensors", 0)
    with safetensors.safe_open(tmp_path / "new/model.safetensors", "numpy") as file:
        metadata, weight = file.metadata(), file.get_tensor("conv1.weight")
        assert file.get_tensor("layer1.0.bn2.num_batches_tracked").dtype == np.int64
    kernel = models[0].params["encoder"]["conv1"]["kernel"]
    np.testing.assert_array_equal(weight, np.einsum("hwio->oihw", kernel))
    assert (metadata["format_version"], metadata["task"]) == ("1", "0")
    assert json.loads(metadata["encoder"])["width"] == 6
    assert json.loads(metadata["preprocessing"]) == {
        "resize": 19,
        "crop": 16,
        "mean": [0.3, 0.5, 0.6],
        "std": [0.229, 0.224, 0.225],
    }
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("changes", [{}, tiny.VIT], ids=["resnet", "vit"])
def test_an_export_starts_another_run(changes, photos, tmp_path):
    run, models = write_run(tmp_path / "run", photos, changes)
    export(run, run / "model.safetensors", None)
    config = tiny.config(changes=changes | {"encoder.init_from": run / "model.safetensors"})
    loaded = pretrained.load(resolve(config))[1].model
    np.testing.assert_array_equal(tiny.flat(loaded), tiny.flat(models[1]))


def test_all_that_is_printed_is_python_and_a_path_stays_text(photos, tmp_path, monkeypatch):
    run, _ = write_run(tmp_path / "a\nrun", photos, methods="simmim,glad", stored=(None, 0))
    monkeypatch.chdir(tmp_path)
    text = export(run, AWKWARD, None)
    nodes = list(ast.walk(ast.parse(text)))
    assert str(tmp_path / AWKWARD) in [n.value for n in nodes if isinstance(n, ast.Constant)]
    assigned = {n.targets[0].id for n in ast.parse(text).body if isinstance(n, ast.Assign)}
    assert assigned == {"model", "preprocess"}
    assert text.isascii() and "adapters are left out" in text and "has not finished" in text


def test_no_runs_own_files_are_overwritten(photos, tmp_path):
    run, _ = write_run(tmp_path / "run", photos)
    other, _ = write_run(tmp_path / "other", photos)
    (tmp_path / "link").symlink_to(run / "encoders")
    before = tiny.contents(tmp_path)
    for folder in run / "encoders", other / "encoders", tmp_path / "link", run / "heads":
        with pytest.raises(UserError, match="a run's own files"):
            export(run, folder / "task-0.safetensors", None)
    with pytest.raises(UserError, match=r"ends in \.safetensors"):
        export(run, tmp_path / "model.pth", None)
    assert tiny.contents(tmp_path) == before
