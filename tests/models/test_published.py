"""Models as other libraries publish them, loaded by their path or name alone."""

import argparse
import json
import logging
import os
import pickle
import shutil
import zipfile
from unittest import mock

import huggingface_hub
import jax
import numpy as np
import pytest
import tiny
from huggingface_hub import errors
from safetensors.numpy import save_file

from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError
from cssl_jax.features.transform import Transform
from cssl_jax.models import pretrained, state_dicts
from cssl_jax.models.model import Model
from cssl_jax.models.registry import EncoderSettings


def load(source, size=0, **keys):
    """As `adapt` loads it, with all that the model can fill in left open."""
    encoder = EncoderSettings("auto", str(source), pooling="auto", **keys)
    data = DataSettings(image_size=size, mean=(), std=())
    loaded = pretrained.load(encoder, data)
    return loaded, loaded.model


@pytest.fixture
def weights():
    return random_weights(EncoderSettings(depths=(1,), width=6, stem="small"), 8)


def random_weights(encoder, size):
    return state_dicts.to_torch(Model().add("encoder", encoder.build(size), jax.random.key(1)))


@pytest.fixture
def hub(weights, tmp_path, monkeypatch):
    """The files of any repository, in two shards."""
    (folder := tmp_path / "snapshots/0123456789").mkdir(parents=True)
    shards = {name: f"part{i % 2}.safetensors" for i, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in shards if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    def download(name, filename, **options):
        if not (folder / filename).exists():
            raise errors.LocalEntryNotFoundError("No connection.")
        return str(folder / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return folder


def test_shards_in_a_folder_or_on_the_hub(hub, weights):
    for source in hub, "owner/model", "owner/model@v2":
        completed, model = load(source)
        np.testing.assert_equal(state_dicts.to_torch(model), weights)
        assert (completed.encoder.stem, completed.data.image_size) == ("small", 32)
    (hub / "part1.safetensors").unlink()
    with pytest.raises(UserError, match=r"lacks part1\.safetensors"):
        load(hub)
    with pytest.raises(UserError, match=r"part1\.safetensors could not be had .*No connection"):
        load("owner/model")


def test_a_run_needs_the_hub_only_once(hub, photos, command, tmp_path, monkeypatch):
    flags = ["--config=adapt", f"--config.data.path={photos}", f"--workdir={tmp_path}/run"]
    flags += ["--config.encoder.init_from=owner/model", "--config.evaluation.methods="]
    flags += ["--config.data.image_size=8", "--config.evaluation.report=False"]
    tiny.interrupt(monkeypatch, Transform, "fit", lambda *_: True)  # Before anything is learned.
    assert "at revision 0123456:" in command(*flags, status=130)
    shutil.rmtree(hub)
    command(*flags)
    start = json.loads((tmp_path / "run/provenance.json").read_text())["start"]
    assert (start["name"], start["revision"]) == ("owner/model", "0123456789")


def test_a_flag_that_is_dropped_before_any_training_is_gone(
    hub, photos, command, tmp_path, monkeypatch
):
    flags = ["--config=adapt", f"--config.data.path={photos}", f"--workdir={tmp_path}/run"]
    flags += ["--config.encoder.init_from=owner/model", "--config.evaluation.methods="]
    for more in ["--config.data.mean=0.1,0.1,0.1"], []:
        tiny.interrupt(monkeypatch, Transform, "fit", lambda *_: True)
        command(*flags, "--config.data.image_size=8", *more, status=130)
    config = json.loads((tmp_path / "run/config.json").read_text())["config"]
    assert config["data"]["mean"] == [0.485, 0.456, 0.406]


def test_a_folder_with_the_owners_name(hub, weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()
    with pytest.raises(UserError, match="write owner/model@main"):
        load("owner/model")
    np.testing.assert_equal(state_dicts.to_torch(load("owner/model@main")[1]), weights)


def test_a_resnet_as_a_sequence_of_its_children(weights, tmp_path):
    places = {"conv1": 0, "bn1": 1, "layer1": 4}
    parts = {name: name.partition(".") for name in weights}
    numbered = {f"backbone.{places[a]}.{b}": weights[name] for name, (a, _, b) in parts.items()}
    save_file(numbered, file := tmp_path / "w.safetensors")
    np.testing.assert_equal(state_dicts.to_torch(load(file)[1]), weights)


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (errors.GatedRepoError, "Accept its terms"),
        (errors.RepositoryNotFoundError, "no such model"),
        (errors.HfHubHTTPError, "download failed"),
    ],
)
def test_a_download_that_fails_says_what_to_do(error, words, monkeypatch):
    def download(*arguments, **options):
        raise error("No.", response=mock.Mock(headers={}))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(UserError, match=words):
        load("owner/model")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "clip"}, "its model_type is clip"),
        ({"model_type": "vit", "hidden_act": "relu"}, "its hidden_act is relu"),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        ({"architecture": "resnetblur18", "pretrained_cfg": {"mean": [], "std": []}}, "resnetblur"),
    ],
)
def test_a_model_whose_tensors_fit_but_that_computes_otherwise_is_refused(config, words, hub):
    (hub / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=words):
        load(hub)


@pytest.mark.parametrize(
    ("prefixes", "taken"),
    [
        (["module.encoder_k.", "module.encoder_q."], "module.encoder_q"),
        (["student.module.backbone.", "teacher.backbone."], "teacher.backbone"),
        (["momentum_backbone.", "backbone."], "backbone"),
    ],
)
def test_of_several_networks_the_scored_one_is_taken_and_named(
    prefixes, taken, weights, tmp_path, caplog
):
    wrapped = {p + n: w + i for i, p in enumerate(prefixes) for n, w in weights.items()}
    save_file(wrapped | {"queue": np.zeros(3)}, file := tmp_path / "w.safetensors")
    caplog.set_level(logging.INFO, "cssl_jax")
    assert load(file)[0].record["network"] == taken
    assert taken in caplog.text
    for chosen, added in ("", 1), (prefixes[0].rstrip("."), 0):
        found = state_dicts.to_torch(load(file, network=chosen)[1])
        np.testing.assert_equal(found, {name: w + added for name, w in weights.items()})
    with pytest.raises(UserError, match=f"no network other. Choose from .*{taken}"):
        load(file, network="other")


@pytest.mark.parametrize(
    "encoder",
    [
        EncoderSettings("resnet50", depths=(2, 1), width=4),
        EncoderSettings("vit_tiny", depths=(2,), width=12, heads=3, patch_size=4, registers=2),
        EncoderSettings("swin_tiny", depths=(2, 1), width=6, heads=3, patch_size=4),
    ],
    ids=lambda encoder: encoder.name,
)
def test_a_bare_file_tells_its_architecture(encoder, tmp_path):
    save_file(weights := random_weights(encoder, 16), file := tmp_path / "w.safetensors")
    loaded, model = load(file, 16, heads=encoder.heads)
    assert loaded.encoder.build(16) == encoder.build(16)
    np.testing.assert_equal(state_dicts.to_torch(model), weights)


def test_unusual_heads_must_be_given(tmp_path):
    encoder = EncoderSettings("vit_tiny", depths=(1,), width=12, heads=3, patch_size=4)
    save_file(random_weights(encoder, 8), file := tmp_path / "w.safetensors")
    with pytest.raises(UserError, match=r"encoder\.heads"):
        load(file)


def test_a_linear_map_comes_beside_the_backbone(weights, tmp_path):
    linear_map = {"whitening.weight": np.eye(4, 6), "whitening.bias": np.ones(4)}
    save_file(weights | linear_map, file := tmp_path / "w.safetensors")
    loaded, model = load(file)
    assert list(model.params) == ["encoder"]
    np.testing.assert_equal(loaded.linear_map, linear_map)


def test_a_pickles_code_is_not_run(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with zipfile.ZipFile(tmp_path / "w.pth", "w") as archive:
        archive.writestr("w/data.pkl", pickle.dumps({"args": Call()}))
    (tmp_path / "old.pth").write_bytes(pickle.dumps(Call()))
    for file, words in ("w.pth", "holds no ResNet"), ("old.pth", "Cannot read"):
        with pytest.raises(UserError, match=words):
            load(tmp_path / file)
    assert not (tmp_path / "made").exists()


def assert_same_features(source, theirs, sizes):
    import torch

    for size in sizes:
        completed, model = load(source, size)
        images = np.random.default_rng(0).normal(size=(1, 2, size, size, 3)).astype(np.float32)
        with torch.no_grad():
            expected = theirs(torch.from_numpy(images[0]).movedim(-1, 1)).flatten(1)
        np.testing.assert_allclose(tiny.encode(model, images), expected, rtol=0, atol=1e-4)
    return completed


def shaken(net):
    import torch

    torch.manual_seed(0)
    for tensor in net.parameters():
        tensor.data += 0.1 * torch.randn(tensor.shape)
    return net.eval()


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "sizes", "mean"),
    [
        ("timm/resnet18.a1_in1k", (224, 64), 0.485),
        ("timm/resnet50.a1_in1k", (224, 40), 0.485),
        ("microsoft/resnet-50", (224, 64), 0.485),
        ("google/vit-base-patch16-224", (224, 112, 256), 0.5),
        ("facebook/dinov2-small", (518, 224, 112), 0.485),
    ],
)
def test_public_models_give_their_own_librarys_features(name, sizes, mean, monkeypatch):
    import timm
    import transformers

    monkeypatch.setenv("CSSL_TEST_DOWNLOADS_A_MODEL", "1")
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("XDG_CACHE_HOME")
    if name.startswith("timm/"):
        theirs = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0).eval()
    else:
        theirs = features_of(transformers.AutoModel.from_pretrained(name).eval())
    assert assert_same_features(name, theirs, sizes).data.mean[0] == mean
    assert load(name)[0].data.image_size == (176 if "patch16" in name else 168)


def features_of(net):
    if net.config.model_type == "resnet":
        return lambda x: net(x).pooler_output
    options = {"interpolate_pos_encoding": True} if net.config.model_type == "vit" else {}
    return lambda x: net(x, **options).last_hidden_state[:, 0]


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["Dinov2WithRegisters", "Dinov2", "ViT", "ResNet"])
def test_what_transformers_saves_in_shards(kind, tmp_path):
    import transformers

    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3}
    sizes |= {"image_size": 20, "patch_size": 4} | (
        {"intermediate_size": 48} if kind == "ViT" else {}
    )
    if kind == "ResNet":
        sizes = {
            "embedding_size": 4,
            "hidden_sizes": [4, 8],
            "depths": [2, 1],
            "layer_type": "basic",
        }
    config = getattr(transformers, f"{kind}Config")(**sizes)
    net = shaken(getattr(transformers, f"{kind}Model")(config))
    net.save_pretrained(tmp_path, max_shard_size="4KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_same_features(tmp_path, features_of(net), (20, 12, 28))


@pytest.mark.torch
@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"])
def test_timms_dinov2_from_a_bare_file(name, tmp_path):
    import timm
    import torch

    net = shaken(timm.create_model(name, img_size=70, depth=1, dynamic_img_size=True))
    torch.save(net.state_dict(), tmp_path / "w.pth")
    assert_same_features(tmp_path / "w.pth", net, (70, 42))


@pytest.mark.torch
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("trainer", ["moco", "dino", "mae", "lightning"])
def test_the_checkpoints_that_trainers_write(trainer, is_zip, tmp_path):
    import timm
    import torch
    import torchvision

    def under(prefix, net):
        return {prefix + name: tensor for name, tensor in net.state_dict().items()}

    vit = {"img_size": 32, "depth": 1, "num_classes": 0}
    net = timm.create_model("vit_tiny_patch16_224", **vit)
    other = timm.create_model("vit_tiny_patch16_224", **vit)
    if trainer in ("moco", "lightning"):
        net, other = (
            torchvision.models.resnet18().to(memory_format=torch.channels_last) for _ in "ab"
        )
    rest = {"epoch": 3, "args": argparse.Namespace(path=tmp_path), "best": np.float32(1)}
    rest["optimizer"] = torch.optim.SGD(net.parameters()).state_dict()
    if trainer == "moco":
        rest["state_dict"] = under("module.encoder_q.", net) | under("module.encoder_k.", other)
    elif trainer == "dino":
        head = {"head.mlp.0.weight": torch.nn.Parameter(torch.ones(2, 2, dtype=torch.bfloat16))}
        rest |= {
            "student": under("module.backbone.", other),
            "teacher": under("backbone.", net) | head,
        }
    elif trainer == "mae":
        rest["model"] = under("", net) | under("decoder_", other) | {"mask_token": torch.ones(1)}
    else:
        rest["state_dict"] = under("backbone.", net) | under("momentum_backbone.", other)
        rest["hyper_parameters"] = {"sizes": {1, 2}, "loss": torch.nn.MSELoss()}
    torch.save(rest, tmp_path / "w.ckpt", _use_new_zipfile_serialization=is_zip)
    net.fc = torch.nn.Identity()
    assert_same_features(tmp_path / "w.ckpt", net.eval(), [32])

    (tmp_path / "w.ckpt").write_bytes((tmp_path / "w.ckpt").read_bytes()[:-999])
    with pytest.raises(UserError, match="Download it again"):
        load(tmp_path / "w.ckpt")
