"""Files of weights without a config, as trainers and authors write them."""

import argparse
import logging
import os
import pickle
import re
import zipfile

import numpy as np
import pytest
from published import assert_same_features, load, random_weights, shaken, small_resnet
from safetensors.numpy import save_file

from cssl_jax.errors import UserError
from cssl_jax.models import state_dicts
from cssl_jax.models.registry import EncoderSettings


@pytest.fixture
def weights():
    return small_resnet()


def test_a_resnet_as_a_sequence_of_its_children(weights, tmp_path):
    places = {"conv1": 0, "bn1": 1, "layer1": 4}
    parts = {name: name.partition(".") for name in weights}
    numbered = {f"backbone.{places[a]}.{b}": weights[name] for name, (a, _, b) in parts.items()}
    save_file(numbered, file := tmp_path / "w.safetensors")
    np.testing.assert_equal(state_dicts.to_torch(load(file)[1]), weights)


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
        EncoderSettings("convnext_atto", depths=(2, 1), stage_widths=(4, 6)),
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


@pytest.mark.torch
@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"])
def test_timms_dinov2_from_a_bare_file(name, tmp_path):
    import timm
    import torch

    net = shaken(timm.create_model(name, img_size=70, depth=1, dynamic_img_size=True))
    torch.save(net.state_dict(), tmp_path / "w.pth")
    assert_same_features(tmp_path / "w.pth", net, (70, 42))


@pytest.mark.torch
@pytest.mark.parametrize("is_gated", [False, True])
def test_dinov2_as_its_authors_save_and_resize_it(is_gated, tmp_path):
    """They sample the positions by the factor (grid + 0.1) / old grid, without antialiasing."""
    import timm
    import torch

    name = f"vit_{'giant' if is_gated else 'small'}_patch14_dinov2"
    sizes = {"depth": 1, "embed_dim": 384, "num_heads": 6}
    tensors = shaken(timm.create_model(name, img_size=98, **sizes)).state_dict()
    theirs = {n.replace("fc1", "w12").replace("fc2", "w3"): t for n, t in tensors.items()}
    mask = {"mask_token": torch.ones(1, 384)}
    torch.save((theirs if is_gated else tensors) | mask, tmp_path / "w.pth")
    first, grid = tensors["pos_embed"][:, :1], tensors["pos_embed"][:, 1:].mT.reshape(1, -1, 7, 7)
    resized = torch.nn.functional.interpolate(grid, scale_factor=3.1 / 7, mode="bicubic")
    net = timm.create_model(name, img_size=42, **sizes).eval()
    net.load_state_dict(tensors | {"pos_embed": torch.cat([first, resized.flatten(2).mT], 1)})
    assert_same_features(tmp_path / "w.pth", net, [42])


@pytest.mark.torch
def test_convnext_as_its_authors_and_dinov3s_save_it(tmp_path):
    import timm
    import torch

    net = timm.create_model("convnext_tiny", depths=[1, 2, 1, 1], dims=[4] * 4, num_classes=0)
    theirs = {"norms.3.weight": torch.ones(4)}
    for name, tensor in shaken(net).state_dict().items():
        name = re.sub(r"stages\.(\d)\.downsample", r"downsample_layers.\1", name)
        for ours, other in ("stem", "downsample_layers.0"), ("blocks.", ""), ("head.", ""):
            name = name.replace(ours, other)
        theirs[name.replace("conv_dw", "dwconv").replace("mlp.fc", "pwconv")] = tensor
    torch.save({"model": theirs}, tmp_path / "w.pth")
    assert_same_features(tmp_path / "w.pth", net, [64])


def test_a_bare_clip_must_be_told_its_activation(tmp_path):
    sizes = {"depths": (1,), "width": 12, "heads": 3, "patch_size": 4, "norm_epsilon": 1e-5}
    encoder = EncoderSettings("clip_base", projection=5, activation="quick_gelu", **sizes)
    save_file(random_weights(encoder, 8), file := tmp_path / "w.safetensors")
    with pytest.raises(UserError, match=r"encoder\.activation"):
        load(file, heads=3)
    loaded, _ = load(file, heads=3, activation="quick_gelu")
    assert loaded.encoder.build(8) == encoder.build(8)
    assert loaded.data.mean[0] == 0.48145466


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
