import ast
import json
import runpy
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import published
import pytest
import safetensors
import tiny
from PIL import ExifTags, Image, ImageCms
from stored_runs import noise, write_encoder, write_run

from cssl_jax import load_encoder
from cssl_jax.cli.embed import embed
from cssl_jax.cli.export import export
from cssl_jax.config.plan import resolve
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.errors import UserError
from cssl_jax.features.encoder import LinearMap
from cssl_jax.runs import pretrained
from cssl_jax.runs.run import Run

AWKWARD = 'it\'s "a"\\n\n{file} é.safetensors'
VIEW = {"data.image_size": 16, "data.test_crop": 0.85, "data.mean": "0.3,0.5,0.6"}
STANDARD, BOTTLENECK = {"encoder.stem": "standard"}, {"encoder.name": "resnet50"}
SIZES = {"encoder.depths": 3, "encoder.width": 16, "encoder.heads": 2, "encoder.patch_size": 4}
NEWER = ("swiglu", "clip", "siglip", "dinov3", "dinov3_gated", "convnext")
ENCODERS = {
    "resnet18": STANDARD | {"encoder.depths": "2,2,2,2", "encoder.width": 64},
    "small_stem": {"encoder.depths": "1,2,1,1", "encoder.width": 64},
    "padded_stem": {"encoder.depths": "1,1,1,1", "encoder.small_stem_padding": 2},
    "one_stage": {"encoder.small_stem_padding": 0},
    "narrow_standard_stem": STANDARD | {"encoder.depths": "2,1,2"},
    "five_stages": {"encoder.depths": "1,1,1,1,2"},
    "five_full_stages": STANDARD | {"encoder.depths": "1,1,1,1,1", "encoder.width": 64},
    "two_full_bottlenecks": BOTTLENECK | STANDARD | {"encoder.depths": "2,1", "encoder.width": 64},
    "full_bottlenecks": BOTTLENECK | STANDARD | {"encoder.depths": "1,1,1,1", "encoder.width": 64},
    "narrow_bottlenecks": BOTTLENECK | {"encoder.depths": "1,2,1,1"},
    "vit": tiny.VIT,
    "vit_mean_fixed": tiny.VIT | {"encoder.pooling": "mean", "encoder.positions": "fixed"},
    "dinov2": tiny.VIT
    | {"encoder.layer_scale": True, "encoder.registers": 2, "encoder.norm_epsilon": 0.01},
    "swiglu": tiny.VIT | {"encoder.gated_mlp": True, "encoder.mlp_width": 10},
    "clip": {"encoder.name": "clip_base", "encoder.projection": 5, **SIZES}
    | {"encoder.width": 160, "encoder.activation": "quick_gelu", "data.interpolation": "bilinear"},
    "siglip": {"encoder.name": "siglip_base", "encoder.activation": "gelu_tanh", **SIZES}
    | {"encoder.width": 96, "encoder.patch_size": 5, "encoder.mlp_width": 10},
    "dinov3": {"encoder.name": "dinov3_small", "encoder.registers": 2, **SIZES},
    "dinov3_gated": {"encoder.name": "dinov3_small", "encoder.gated_mlp": True, **SIZES}
    | {"encoder.pooling": "mean", "encoder.mlp_width": 10},
    "convnext": {"encoder.name": "convnext_tiny", "encoder.depths": "1,1,2,1"}
    | {"encoder.stage_widths": "4,6,6,8", "data.image_size": 70},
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
def test_the_printed_lines_give_the_features_of_embed(
    name, photos, pictures, tmp_path, monkeypatch
):
    import torch

    monkeypatch.chdir(tmp_path)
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
    assert (metadata["format_version"], metadata["task"]) == ("3", "0")
    assert json.loads(metadata["encoder"])["width"] == 6
    assert json.loads(metadata["preprocessing"]) == {
        "resize": 19,
        "crop": 16,
        "mean": [0.3, 0.5, 0.6],
        "std": [0.229, 0.224, 0.225],
    }
    assert [file.name for file in (tmp_path / "new").glob("[!.]*")] == ["model.safetensors"]


@pytest.mark.parametrize("changes", [{}, tiny.VIT], ids=["resnet", "vit"])
def test_an_export_starts_another_run(changes, photos, tmp_path):
    run, models = write_run(tmp_path / "run", photos, changes)
    export(run, run / "model.safetensors", None)
    config = tiny.config(changes=changes | {"encoder.init_from": run / "model.safetensors"})
    loaded = pretrained.load(resolve(config)).model
    np.testing.assert_array_equal(tiny.flat(loaded), tiny.flat(models[1]))


def test_all_that_is_printed_is_python_and_a_path_stays_text(photos, tmp_path, monkeypatch):
    run, _ = write_run(tmp_path / "a\nrun", photos, methods="simmim,glad", stored=(None, 0))
    monkeypatch.chdir(tmp_path)
    text = export(run, AWKWARD, None)
    nodes = list(ast.walk(ast.parse(text)))
    assert AWKWARD in [n.value for n in nodes if isinstance(n, ast.Constant)]
    assigned = {n.targets[0].id for n in ast.parse(text).body if isinstance(n, ast.Assign)}
    assert {"model", "preprocess"} <= assigned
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


def with_a_map(path, photos, name, joined=False):
    run, models = write_run(path, photos, VIEW | ENCODERS[name], stored=(0,))
    write_encoder(Run.open(run), 1, models[0], map_seed=0, joined=joined)
    return run


def assert_close(theirs, run, files, task=None):
    ours = load_encoder(run, task)(files)
    assert ours.std(axis=0).max() > 0.01
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-4)


QUICK = ("padded_stem", "narrow_standard_stem", "dinov2", "swin_odd_window")
OTHERS = ("narrow_bottlenecks", "vit_mean_fixed", "swin_shifted", "swin_whole_grid")


@pytest.mark.parametrize(
    "name", [*QUICK, *NEWER, *(pytest.param(n, marks=pytest.mark.slow) for n in OTHERS)]
)
def test_onnxruntime_gives_the_same_features_at_any_batch_size(name, photos, tmp_path):
    import onnx
    import onnxruntime

    run, task = with_a_map(tmp_path / "run", photos, name, joined=True), int(name != OTHERS[-1])
    assert "[n, 3, " in export(run, tmp_path / "model.onnx", task)
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    steps = Preprocessing(
        **json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    )
    files = sorted(photos.glob("test/*/0.png"))
    pixels = np.stack([steps.centre(Image.open(file)) for file in files])
    views = np.float32((pixels / 255 - steps.mean) / steps.std).transpose(0, 3, 1, 2)
    found = [session.run(["features"], {"images": some})[0] for some in (views[:1], views[1:])]
    assert_close(np.vstack(found), run, files, task)


def test_every_export_has_the_fingerprint_of_the_features(photos, tmp_path):
    import onnx

    run = with_a_map(tmp_path / "run", photos, "dinov2")
    embed(run, photos / "test/class0/0.png", tmp_path / "x.npz", None, False)
    wanted = json.loads(zipfile.ZipFile(tmp_path / "x.npz").comment)["fingerprint"]
    for out, kind in ("x.onnx", None), ("x.safetensors", None), ("x", "huggingface"):
        export(run, tmp_path / out, None, kind)
    found = [
        p.value for p in onnx.load(tmp_path / "x.onnx").metadata_props if p.key == "fingerprint"
    ]
    for name in "x.safetensors", "x/model.safetensors":
        found.append(safetensors.safe_open(tmp_path / name, "numpy").metadata()["fingerprint"])
    assert found == [wanted] * 3 and wanted in (tmp_path / "x/README.md").read_text()


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("resnet18", 1),
        ("full_bottlenecks", 0),
        ("dinov2", 1),
        ("vit_mean_fixed", 0),
        ("swin_shifted", 1),
        ("swiglu", 0),
        ("clip", 0),
        ("siglip", 1),
        ("dinov3", 0),
        ("convnext", 1),
    ],
)
def test_timm_and_transformers_load_a_folder_that_has_moved(
    name, task, photos, tmp_path, monkeypatch
):
    import torch
    import transformers

    run = with_a_map(tmp_path / "run", photos, name)
    export(run, tmp_path / "first", task, "huggingface")
    folder = (tmp_path / "first").rename(tmp_path / "THIS_FOLDER")
    monkeypatch.chdir(tmp_path)
    noise(50, 31).save("photo.jpg")
    files = ["photo.jpg", *sorted(photos.glob("test/*/0.png"))[:3]]
    card = (folder / "README.md").read_text()
    exec(card.partition("```python")[2].partition("```")[0], defined := {})
    views = torch.stack([defined["preprocess"](Image.open(file)) for file in files])
    has_head = task or name == "clip"
    kind = transformers.AutoModelForImageClassification if has_head else transformers.AutoModel
    with torch.no_grad():
        assert_close(defined["model"](views), run, files, task)
        output = kind.from_pretrained(folder)(views)
    assert_close(output.logits if has_head else output.pooler_output, run, files, task)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "joined"),
    [(name, True) for name in ("dinov2", "resnet18", "vit_mean_fixed", "swin_shifted", *NEWER)]
    + [("clip", False)],
)
def test_a_folder_whose_map_is_no_head_of_timms_loads_through_its_hubconf(
    name, joined, photos, tmp_path, monkeypatch
):
    import timm
    import torch

    run = with_a_map(tmp_path / "run", photos, name, joined)
    export(run, tmp_path / "first", None, "huggingface")
    folder = (tmp_path / "first").rename(tmp_path / "THIS_FOLDER")
    monkeypatch.chdir(tmp_path)
    noise(50, 31).save("photo.jpg")
    card = (folder / "README.md").read_text()
    exec(card.partition("```python")[2].partition("```")[0], defined := {})
    files = ["photo.jpg", *sorted(photos.glob("test/*/0.png"))[:3]]
    views = torch.stack([defined["preprocess"](Image.open(file)) for file in files])
    assert_close(defined["model"](views).detach(), run, files)
    with pytest.raises(RuntimeError):  # And not the features from below the map.
        timm.create_model(f"local-dir:{folder}", pretrained=True)


@pytest.mark.torch
def test_the_printed_lines_find_their_own_weights(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, _ = write_run(tmp_path / "run", photos, VIEW)
    files = sorted(photos.glob("test/*/0.png"))

    def check(script):
        import torch

        defined = runpy.run_path(tmp_path / script)
        views = torch.stack([defined["preprocess"](Image.open(file)) for file in files])
        assert_close(defined["model"](views).detach(), run, files)

    lines = export(run, tmp_path / "first/model.safetensors", None)
    export(run, tmp_path / "model.safetensors", 0)  # Another encoder of that name.
    for script in "first/model.py", "model.py":
        (tmp_path / script).write_text(lines)
        check(script)
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    export(run, tmp_path / "first/model.safetensors", 0)
    check("copy/model.py")
    with pytest.raises(FileNotFoundError):  # Only other encoders are left there.
        check("model.py")
    shutil.rmtree(tmp_path / "first")
    check("copy/model.py")


@pytest.mark.parametrize(("fit", "interpolation"), [("crop", "auto"), ("stretch", "bilinear")])
def test_the_documented_onnx_lines_give_the_features_of_embed(
    fit, interpolation, photos, pictures, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    changes = {"data.fit": fit, "data.interpolation": interpolation}
    run, _ = write_run(tmp_path / "run", photos, VIEW | changes, stored=(0,))
    export(run, "encoder.onnx", None)
    lines = (Path(__file__).parents[2] / "docs/encoder.md").read_text().split("```python")[1]
    files = sorted(file for file in pictures.rglob("*") if file.is_file())
    for file, expected in zip(files, load_encoder(run)(files), strict=True):
        shutil.copy(file, "query.jpg")
        exec(lines.partition("```")[0], defined := {})
        np.testing.assert_allclose(defined["features"][0], expected, atol=1e-4, err_msg=file.name)


@pytest.mark.parametrize("name", NEWER)
def test_a_folder_tells_all_that_its_features_depend_on(name, photos, tmp_path):
    run = with_a_map(tmp_path / "run", photos, name, joined=True)
    export(run, tmp_path / "folder", None, "huggingface")
    (loaded, model), exported = published.load(tmp_path / "folder"), Run.open(run).encoder(1)
    assert model.modules == exported.model.only("encoder").modules
    assert Preprocessing.of(loaded.data) == Preprocessing.of(exported.data)
    np.testing.assert_allclose(tiny.flat(model), tiny.flat(exported.model), 1e-6)
    np.testing.assert_equal(LinearMap.from_tensors(loaded.linear_map), exported.linear_map)


def test_the_activation_is_part_of_the_fingerprint(photos, tmp_path):
    found = set()
    for name in "auto", "gelu", "quick_gelu":
        changes = tiny.VIT | {"encoder.activation": name}
        run, _ = write_run(tmp_path / name, photos, changes, stored=(0,))
        found.add(Run.open(run).encoder(0).fingerprint)
    assert len(found) == 2


def test_a_folder_starts_another_run_and_passes_its_licence_on(photos, tmp_path):
    run = with_a_map(tmp_path / "run", photos, "dinov2")
    export(run, folder := tmp_path / "private/a|b", None, "huggingface")
    card = (folder / "README.md").read_text()
    assert "random weights" in card and "has not scored" in card
    (folder / "README.md").write_text(card.replace("---", "---\nlicense: cc-by-4.0", 1))
    changes = VIEW | ENCODERS["dinov2"] | {"encoder.init_from": folder}
    start, exported = (
        pretrained.load(resolve(tiny.config(changes=changes))),
        Run.open(run).encoder(1),
    )
    np.testing.assert_allclose(tiny.flat(start.model), tiny.flat(exported.model), 1e-6)
    np.testing.assert_equal(LinearMap.from_tensors(start.linear_map), exported.linear_map)

    second, _ = write_run(tmp_path / "second", photos, changes)
    Run.open(second).write_pretrained_record(start.record)
    export(second, folder, None, "huggingface", overwrite=True)
    card = (folder / "README.md").read_text()
    assert 'license: "cc-by-4.0"' in card and "from a&#124;b." in card and "private" not in card


def test_what_cannot_be_exported_is_refused_with_nothing_written(photos, tmp_path, monkeypatch):
    small, _ = write_run(tmp_path / "small", photos, stored=(0,))
    vit, _ = write_run(tmp_path / "vit", photos, tiny.VIT, stored=(0,))
    (tmp_path / "README.md").write_text("mine")
    monkeypatch.setitem(sys.modules, "onnx", None)
    before = tiny.contents(tmp_path)
    for run, out, kind, words in [
        (small, "new", "huggingface", "standard stem"),
        (vit, "vit", "huggingface", "config.json.*not replaced"),
        (vit, ".", "huggingface", "README.md.*not replaced"),
        (vit, "README.md", "huggingface", "Cannot write"),
        (vit, "new", None, "huggingface"),
        (vit, "new.safetensors", "onnx", r"ends in \.onnx"),
        (vit, "new.onnx", None, r"cssl-jax\[onnx\]"),
    ]:
        with pytest.raises(UserError, match=words):
            export(run, tmp_path / out, None, kind)
    assert tiny.contents(tmp_path) == before
