"""`encoder.init_from`: starting from another run, a file, or a model on Hugging Face."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file, save_file

from cssl_jax.config import plan
from cssl_jax.errors import UserError
from cssl_jax.models.state_dicts import to_torch
from cssl_jax.runs import pretrained

pytestmark = pytest.mark.slow


def load(source, changes=None):
    changes = {"encoder.init_from": source, **(changes or {})}
    resolved = plan.resolve(tiny.config(changes=changes))
    start = pretrained.load(resolved)
    return to_torch(start.model, "encoder")


@pytest.fixture
def weights(finished):
    return load_file(finished / "encoders/task-1.safetensors")


def test_with_no_epochs_the_weights_are_only_scored(finished, photos, command, refused, tmp_path):
    changes = {"encoder.init_from": finished, "train.epochs": 0}
    assert "pretrained" in command(*tiny.flags(photos, tmp_path / "run", changes=changes))
    for name, entry in tiny.results(tmp_path / "run")["evaluations"].items():
        assert entry["untrained"] == tiny.results(finished)["evaluations"][name]["accuracy"][-1]
        assert (entry["rows"], entry["final"]) == ([], None)
    assert "train.epochs: 0 there" in refused(*tiny.flags(photos, tmp_path / "run"))


def test_a_run_starts_from_the_weights_and_resumes_without_them(
    finished, weights, photos, command, tmp_path
):
    resolved = plan.resolve(tiny.config(changes={"encoder.init_from": finished}))
    state = resolved.train_step.init(0, pretrained.load(resolved).model)
    np.testing.assert_equal(to_torch(state.objective["momentum"], "encoder"), weights)

    flags = tiny.flags(photos, tmp_path / "run", changes={"encoder.init_from": finished})
    command(*flags)
    np.testing.assert_equal(load_file(tmp_path / "run/encoders/untrained.safetensors"), weights)
    shutil.rmtree(finished)
    (tmp_path / "run/encoders/task-1.safetensors").unlink()
    assert "Resuming" in command(*flags)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_a_classifiers_file_in_any_precision(dtype, weights, tmp_path):
    stored = {name: tensor.astype(dtype) for name, tensor in weights.items()}
    extra = {"fc.weight": np.zeros((9, 6)), "bn1.num_batches_tracked": np.zeros((), int)}
    save_file(stored | extra, tmp_path / "w.safetensors")
    expected = {name: tensor.astype(np.float32) for name, tensor in stored.items()}
    np.testing.assert_equal(load(tmp_path / "w.safetensors"), expected)


def test_a_mismatch_names_the_tensors(weights, tmp_path):
    weights["bn9.bias"], weights["conv1.weight"] = weights.pop("bn1.bias"), np.zeros((6, 3, 7, 7))
    save_file(weights, tmp_path / "w.safetensors")
    with pytest.raises(UserError) as caught:
        load(tmp_path / "w.safetensors")
    for words in (
        "missing: bn1.bias",
        "unexpected: bn9.bias",
        "conv1.weight [6, 3, 7, 7] for [6, 3, 3, 3]",
    ):
        assert words in str(caught.value)


def test_sources_that_cannot_serve(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.pth").write_bytes(b"PK" + bytes(100))
    (finished / "encoders/task-1.safetensors").unlink()
    for source, words in {
        "model.pth": "Cannot read model.pth as a file of torch.save",
        "gone/w.safetensors": "there are no weights",
        "finished/mistyped": "there are no weights",
        "finished": "has not finished",
    }.items():
        with pytest.raises(UserError, match=words):
            load(source)


def test_a_name_on_hugging_face_and_its_preprocessing(weights, photos, command, served, tmp_path):
    save_file(weights, served.folder / "model.safetensors")
    stated = {"mean": [0.5] * 3, "std": [0.25] * 3, "interpolation": "bilinear"}
    cropping = {"input_size": [3, 20, 20], "crop_pct": 0.8, "crop_mode": "squash"}
    (served.folder / "config.json").write_text(json.dumps({"pretrained_cfg": stated | cropping}))
    changes = {"encoder.init_from": "timm/small.v1", "train.epochs": 0, "evaluation.methods": ""}
    command(*tiny.flags(photos, tmp_path / "run", changes=changes))
    data = json.loads((tmp_path / "run/config.json").read_text())["config"]["data"]
    assert (stated | {"test_crop": 0.8, "fit": "stretch"}).items() <= data.items()
    np.testing.assert_equal(load_file(tmp_path / "run/encoders/untrained.safetensors"), weights)


def test_without_download_the_hub_is_not_asked():
    with pytest.raises(UserError, match=r"data\.download is False"):
        load("nobody/not-in-the-cache", {"data.download": False})


def test_settings_that_change_no_shape_are_compared_too(photos, command, refused, tmp_path):
    def flags(name, changes):
        only_stored = {"train.epochs": 0, "evaluation.methods": ""}
        return tiny.flags(photos, tmp_path / name, "mae,finetune", only_stored | changes)

    command(*flags("a", {}))
    for source in tmp_path / "a", tmp_path / "a/encoders/untrained.safetensors":
        changes = {"encoder.init_from": source, "encoder.heads": 2}
        assert "--config.encoder.heads=3" in refused(*flags("b", changes))
    changes = {"encoder.init_from": tmp_path / "a", "encoder.pooling": "class_token"}
    assert "--config.encoder.pooling=mean" in command(*flags("b", changes))
    assert "finished" in command(*flags("b", changes | {"encoder.init_from": f"{tmp_path}/./a/"}))
