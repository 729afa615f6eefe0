"""Each family against timm and transformers, loaded from a folder that they wrote."""

import re
from unittest import mock

import pytest
from published import assert_same_features, load, shaken

from cssl_jax.errors import UserError
from cssl_jax.models import configs

pytestmark = pytest.mark.torch

TOWER = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
TOWER |= {"image_size": 20, "patch_size": 4}
WIDE = TOWER | {"intermediate_size": 40}
TEXT = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
BOTH = {"vision_config": WIDE, "text_config": TEXT | {"intermediate_size": 8}}
STAGES = {"hidden_sizes": [8, 12, 12, 16], "depths": [1, 2, 1, 1]}
TRANSFORMERS = {
    "ViT": ("ViTModel", WIDE | {"hidden_act": "gelu_new"}),
    "DINOv2": ("Dinov2Model", TOWER),
    "DINOv2 giant": ("Dinov2Model", TOWER | {"use_swiglu_ffn": True}),
    "DINOv2 with registers": ("Dinov2WithRegistersModel", TOWER),
    "CLIP": ("CLIPModel", BOTH | {"projection_dim": 10}),
    "CLIP's tower": ("CLIPVisionModel", WIDE | {"hidden_act": "gelu", "layer_norm_eps": 0.01}),
    "CLIP's projected tower": ("CLIPVisionModelWithProjection", WIDE | {"projection_dim": 10}),
    "SigLIP": ("SiglipModel", BOTH),
    "SigLIP's tower": ("SiglipVisionModel", WIDE | {"image_size": 22, "layer_norm_eps": 0.01}),
    "DINOv3": ("DINOv3ViTModel", WIDE | {"num_register_tokens": 4}),
    "DINOv3 gated": ("DINOv3ViTModel", WIDE | {"use_gated_mlp": True, "hidden_act": "silu"}),
    "DINOv3 biases": ("DINOv3ViTModel", WIDE | {"key_bias": True, "query_bias": False}),
    "ConvNeXt": ("ConvNextModel", STAGES),
    "DINOv3's ConvNeXt": ("DINOv3ConvNextModel", STAGES | {"layer_norm_eps": 0.01}),
    "ResNet": (
        "ResNetModel",
        {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [2, 1], "layer_type": "basic"},
    ),
}
SMALL = {"img_size": 20, "patch_size": 4, "embed_dim": 48, "depth": 2, "num_classes": 0}
TIMM = {
    "vit_tiny_patch16_224": SMALL | {"act_layer": "silu", "global_pool": "avg", "fc_norm": False},
    "deit3_small_patch16_224": SMALL,
    "vit_giant_patch14_reg4_dinov2": SMALL,
    "vit_base_patch16_clip_224": SMALL,
    "vit_base_patch32_clip_quickgelu_224": SMALL | {"num_classes": 10},
    "vit_base_patch16_siglip_224": SMALL | {"act_layer": "gelu_tanh"},
    "vit_so400m_patch14_siglip_384": SMALL,
    "vit_small_patch16_dinov3": SMALL,
    "vit_small_plus_patch16_dinov3_qkvb": SMALL | {"global_pool": "token"},
    "convnext_atto": {"depths": [1, 1, 2, 1], "dims": [8, 16, 32, 64], "num_classes": 0},
    "convnext_xxlarge": {"depths": [1, 1, 1, 1], "dims": [4, 6, 8, 10], "num_classes": 0},
}


def features_of(net):
    kind, resizes = net.config.model_type, {"interpolate_pos_encoding": True}
    if kind in ("clip", "siglip"):
        return lambda x: net.get_image_features(x, **resizes).pooler_output
    if kind == "vit":
        return lambda x: net(x, **resizes).last_hidden_state[:, 0]
    options = resizes if "lip" in kind else {}
    return lambda x: (output := net(x, **options)).get("image_embeds", output.get("pooler_output"))


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_what_transformers_saves(name, tmp_path):
    import transformers

    kind, fields = getattr(transformers, TRANSFORMERS[name][0]), TRANSFORMERS[name][1]
    net = shaken(kind(kind.config_class(**fields)))
    net.save_pretrained(tmp_path, max_shard_size="4KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    sizes = (64, 45) if "ConvNeXt" in name else (fields.get("image_size", 20), 12, 28)
    assert_same_features(tmp_path, features_of(net), sizes)


def saved_by_timm(name, arguments, folder):
    import timm
    import torch

    net = shaken(timm.create_model(name, **arguments))
    if arguments.get("num_classes") and "clip" in name:
        torch.nn.init.zeros_(net.head.bias)  # As in timm's copies of CLIP's projections.
    timm.models.save_for_hf(net, folder, safe_serialization=True)


def loaded_by_timm(source, **arguments):
    import timm

    def features(x):
        size = {} if re.search("convnext|resnet", source) else {"img_size": x.shape[-1]}
        return timm.create_model(source, pretrained=True, **size, **arguments).eval()(x)

    return features


@pytest.mark.parametrize("name", TIMM)
def test_what_timm_saves(name, tmp_path):
    saved_by_timm(name, TIMM[name], folder := tmp_path / name)
    sizes = (64, 45) if "convnext" in name else (20, 12, 28)
    assert_same_features(folder, loaded_by_timm(f"local-dir:{folder}"), sizes)


def test_timms_clip_with_a_classifier_has_no_projection(tmp_path):
    import timm

    net = shaken(timm.create_model("vit_base_patch16_clip_224", **SMALL | {"num_classes": 7}))
    timm.models.save_for_hf(net, tmp_path, safe_serialization=True)
    assert_same_features(tmp_path, loaded_by_timm(f"local-dir:{tmp_path}", num_classes=0), [20])


def test_swin_keeps_its_window_at_its_own_size(tmp_path):
    sizes = {"img_size": 32, "window_size": 2, "embed_dim": 6, "depths": [2, 2], "num_classes": 0}
    saved_by_timm("swin_tiny_patch4_window7_224", sizes | {"num_heads": [3, 6]}, tmp_path)
    assert_same_features(tmp_path, loaded_by_timm(f"local-dir:{tmp_path}"), [32])


def test_swins_usual_window_still_follows_the_size(tmp_path):
    sizes = {"img_size": 32, "window_size": 4, "embed_dim": 6, "depths": [2, 2], "num_classes": 0}
    saved_by_timm("swin_tiny_patch4_window7_224", sizes | {"num_heads": [3, 6]}, tmp_path)
    encoder = load(tmp_path)[0].encoder
    assert [encoder.build(size).window for size in (32, 24)] == [4, 3]


def test_gated_weights_under_a_plain_name_are_refused_as_by_timm(tmp_path):
    saved_by_timm("vit_giant_patch14_dinov2", SMALL, tmp_path)
    config = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(config.replace("patch14_dinov2", "patch14_224"))
    with pytest.raises(UserError, match=r"mlp\.fc1"):
        load(tmp_path)


def test_what_each_of_timms_names_stands_for():
    """A config has only the name. timm's builder is stopped, to see what it would be given."""
    import timm

    checked = 0
    for module in "vision_transformer", "deit", "eva", "convnext":
        for name in timm.list_models(module=module):
            try:
                keys = configs.encoder_keys({"architecture": name})
            except UserError:
                continue
            with mock.patch(f"timm.models.{module}.build_model_with_cfg") as build:
                timm.create_model(name)
            given = build.call_args.kwargs
            activation = str(given.get("act_layer", "gelu"))
            assert keys.get("activation", "gelu") == re.sub(".*SiLU.*", "silu", activation), name
            assert keys.get("heads") == given.get("num_heads"), name
            epsilon = getattr(given.get("norm_layer"), "keywords", {}).get("eps", 1e-6)
            assert keys.get("norm_epsilon", 1e-6) == given.get("norm_eps", epsilon), name
            checked += 1
    assert checked > 100


@pytest.mark.parametrize(
    ("name", "sizes", "mean"),
    [
        ("timm/resnet18.a1_in1k", (224, 64), 0.485),
        ("timm/resnet50.a1_in1k", (224, 40), 0.485),
        ("microsoft/resnet-50", (224, 64), 0.485),
        ("google/vit-base-patch16-224", (224, 112, 256), 0.5),
        ("facebook/dinov2-small", (518, 224, 112), 0.485),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("facebook/dinov2-with-registers-small", (518, 224, 112), 0.485),
                ("google/siglip-base-patch16-224", (224, 112), 0.5),
                ("google/siglip2-base-patch16-224", (224, 112), 0.5),
                ("timm/convnext_atto.d2_in1k", (224, 100), 0.485),
            ]
        ),
    ],
)
def test_public_models_give_their_own_librarys_features(name, sizes, mean, monkeypatch):
    import transformers

    monkeypatch.setenv("CSSL_TEST_DOWNLOADS_A_MODEL", "1")
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("XDG_CACHE_HOME")
    if name.startswith("timm/"):
        theirs = loaded_by_timm(f"hf_hub:{name}", num_classes=0)
    else:
        theirs = features_of(transformers.AutoModel.from_pretrained(name).eval())
    assert_same_features(name, theirs, sizes)
    data = load(name)[0].data
    size = 176 if "patch16" in name else 192 if "convnext" in name else 168
    assert (data.mean[0], data.image_size) == (mean, size)
