"""A model's config is honoured or refused, and its images are prepared as by its own library."""

import dataclasses
import json

import numpy as np
import pytest
from published import load, small_resnet
from safetensors.numpy import save_file
from stored_runs import noise

from cssl_jax.config import keys, loading
from cssl_jax.config.plan import resolve
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import UserError
from cssl_jax.models import configs, pretrained
from cssl_jax.models.registry import EncoderSettings

RESNET = {"model_type": "resnet"}


@pytest.fixture
def folder(tmp_path):
    def write(config, preprocessor=None):
        save_file(small_resnet(), tmp_path / "model.safetensors")
        for name, content in ("config", config), ("preprocessor_config", preprocessor):
            if content:
                text = content if isinstance(content, str) else json.dumps(content)
                (tmp_path / f"{name}.json").write_text(text)
        return tmp_path

    return write


def timms(architecture, **arguments):
    return {"architecture": architecture, "model_args": arguments, "pretrained_cfg": {}}


@pytest.mark.parametrize(
    ("config", "preprocessor", "field"),
    [
        ({"model_type": "siglip2"}, None, "model_type"),
        ({"model_type": "vit", "hidden_act": "relu"}, None, "hidden_act"),
        ({"model_type": "vit", "a_later_option": 3}, None, "a_later_option"),
        ({"model_type": "clip", "vision_config": {"hidden_act": "mish"}}, None, "hidden_act"),
        ({"model_type": "siglip_vision_model", "vision_use_head": False}, None, "vision_use_head"),
        ({"model_type": "dinov3_vit", "rope_theta": 1e4}, None, "rope_theta"),
        ({"model_type": "convnext", "layer_norm_eps": 0.01}, None, "layer_norm_eps"),
        (RESNET | {"downsample_in_bottleneck": True}, None, "downsample_in_bottleneck"),
        (timms("resnetblur18"), None, "resnetblur18"),
        ({"architecture": "resnetaa50", "mean": [0.5] * 3}, None, "resnetaa50"),
        (timms("resnet18", act_layer="silu"), None, "act_layer"),
        (timms("resnet18", global_pool="max"), None, "global_pool"),
        (timms("resnet18", output_stride=8), None, "output_stride"),
        (timms("convnext_tiny", output_stride=16), None, "output_stride"),
        (timms("vit_base_patch16_224", global_pool="max"), None, "global_pool"),
        (timms("vit_small_patch16_dinov3", rope_rotate_half=False), None, "rope_rotate_half"),
        (timms("swin_tiny_patch4_window7_224", always_partition=True), None, "always_partition"),
        ({"architecture": "resnet18", "crop_mode": "border"}, None, "crop_mode"),
        (RESNET, {"resample": 0}, "resample"),
        (RESNET, {"do_resize": False}, "do_resize"),
        (RESNET, {"do_flip_channel_order": True}, "do_flip_channel_order"),
        (RESNET, {"size": {"height": 24, "width": 12}}, "size"),
        (RESNET, {"image_processor_type": "DetrImageProcessor"}, "image_processor_type"),
        (RESNET, {"image_mean": [1, 2]}, "config"),
        (RESNET, {"image_mean": [None, 0, 0]}, "config"),
        (RESNET, {"image_std": 0}, "normalisation"),
        (RESNET, '{"image_mean": [0.5', r"preprocessor_config\.json"),
        ("[]", None, r"config\.json"),
    ],
)
def test_what_would_be_computed_otherwise_is_refused_by_name(config, preprocessor, field, folder):
    source = str(folder(config, preprocessor))
    for name in "auto", "resnet18":
        with pytest.raises(UserError) as raised:
            pretrained.load(EncoderSettings(name, source), DataSettings())
        assert pytest.RaisesExc(UserError, match=field).matches(raised.value.__cause__)


def test_the_many_fields_of_an_older_clip_do_no_harm():
    """Those that openai/clip-vit-base-patch32 has and that are not off or empty."""
    tower = {"hidden_act": "quick_gelu", "hidden_size": 768, "id2label": {"0": "LABEL_0"}}
    tower |= {"image_size": 224, "initializer_factor": 1.0, "initializer_range": 0.02}
    tower |= {"intermediate_size": 3072, "layer_norm_eps": 1e-05, "length_penalty": 1.0}
    tower |= {"max_length": 20, "model_type": "clip_vision_model", "num_attention_heads": 12}
    tower |= {"num_beam_groups": 1, "num_beams": 1, "num_hidden_layers": 12, "patch_size": 32}
    tower |= {"num_return_sequences": 1, "projection_dim": 512, "repetition_penalty": 1.0}
    tower |= {"return_dict": True, "temperature": 1.0, "tie_word_embeddings": True, "top_k": 50}
    tower |= {"top_p": 1.0, "transformers_version": "4.16.0.dev0", "label2id": {"LABEL_0": 0}}
    config = {"model_type": "clip", "vision_config": tower, "vision_config_dict": None}
    expected = {"heads": 12, "activation": "quick_gelu", "norm_epsilon": 1e-5}
    assert expected.items() <= configs.encoder_keys(config).items()


def assert_same_pixels(source, theirs):
    data = load(source)[0].data
    for image in noise(61, 40), noise(37, 90):
        expected = np.moveaxis(np.asarray(theirs(image)), 0, -1)
        steps = Preprocessing.of(dataclasses.replace(data, image_size=len(expected)))
        found = (steps.centre(image) / 255 - steps.mean) / steps.std
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
        assert data.image_size == min(len(expected), 168)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("ViT", {"size": 24}),
        ("ViT", {"size": 24, "image_mean": 0.3, "image_std": 0.4, "resample": 3}),
        ("ViT", {"size": 24, "do_rescale": False}),
        ("ViT", {"size": 24, "rescale_factor": 0.01, "do_normalize": False}),
        ("Bit", {"size": {"shortest_edge": 28}, "crop_size": {"height": 24, "width": 24}}),
        ("CLIP", {"size": 24, "crop_size": 24}),
        ("Siglip", {"size": {"height": 24, "width": 24}, "resample": 2}),
        ("DeiT", {"size": 28, "crop_size": 24}),
        ("ConvNext", {"size": 24, "crop_pct": 0.8}),
        ("ConvNext", {}),
    ],
)
def test_the_pixels_are_those_of_transformers(kind, fields, folder):
    import transformers

    source = folder(RESNET, fields | {"feature_extractor_type": f"{kind}FeatureExtractor"})
    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(source)
    assert_same_pixels(source, lambda image: processor(image).pixel_values[0])
    processor.save_pretrained(source)  # With every field.
    assert_same_pixels(source, lambda image: processor(image).pixel_values[0])
    (source / "preprocessor_config.json").unlink()
    nested = {"image_processor": json.loads(processor.to_json_string())}
    (source / "processor_config.json").write_text(json.dumps(nested))
    assert_same_pixels(source, lambda image: processor(image).pixel_values[0])


@pytest.mark.torch
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize(
    "fields",
    [{}, {"crop_pct": 0.95, "interpolation": "bilinear"}, {"crop_pct": 0.9, "crop_mode": "squash"}],
)
def test_the_pixels_are_those_of_timm(fields, is_flat, folder):
    import timm

    fields = fields | {"input_size": [3, 30, 30], "mean": [0.1, 0.2, 0.3]}
    config = {"architecture": "resnet18"} | (fields if is_flat else {"pretrained_cfg": fields})
    net = timm.create_model(f"local-dir:{folder(config)}")
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    assert_same_pixels(folder(config), theirs)


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ("folder", {}, (0.75, "crop", "bilinear")),
        ("cifar100", {"data.interpolation": "bicubic"}, (0.75, "crop", "bicubic")),
        ("folder", {"data.test_crop": "0.875"}, (0.875, "crop", "bilinear")),
        ("adapt", {}, (1, "stretch", "bilinear")),
        ("adapt", {"data.cropping": "model"}, (0.75, "crop", "bilinear")),
    ],
)
def test_the_models_crop_is_taken_unless_the_user_or_adapt_sets_one(
    config, flags, expected, folder
):
    source = folder(RESNET, {"size": 24, "crop_pct": 0.75, "resample": 2})
    loaded = loading.load_config(config)
    keys.override(loaded, flags)
    encoder = EncoderSettings("auto", str(source))
    data = pretrained.load(encoder, resolve(loaded).data).data
    assert (data.test_crop, data.fit, data.interpolation) == expected
