"""What every family in the registry must do."""

import functools

import jax
import numpy as np
import pytest

from cssl_jax.export.onnx import to_onnx
from cssl_jax.models import state_dicts
from cssl_jax.models.model import Model
from cssl_jax.models.registry import FAMILIES, EncoderSettings

IMAGES = np.random.default_rng(0).normal(size=(1, 3, 32, 32, 3)).astype(np.float32)
pytestmark = pytest.mark.parametrize("family", FAMILIES)


def small(family, depths):
    name = next(iter(family.variants))
    return EncoderSettings(name, depths=depths, width=12, heads=3, patch_size=4).build(32)


@functools.cache
def model_of(family):
    return Model().add("encoder", small(family, (1, 1, 2, 1)), jax.random.key(0))


@jax.jit
def features(model):
    return model.apply("encoder", IMAGES, train=False)[0]


def test_one_pass_gives_the_output_of_each_block(family):
    model = model_of(family)
    backbone = model.modules["encoder"]
    variables = {"params": model.params["encoder"], "batch_stats": model.batch_stats["encoder"]}

    @jax.jit
    def pooled(variables):
        outputs = backbone.apply(variables, IMAGES, False, range(5), method="forward_intermediates")
        own = backbone.apply(variables, outputs.pop(), method="read_out")
        return [*map(backbone.pool, outputs), own]

    before = pooled(variables)
    np.testing.assert_allclose(before[-1], features(model), atol=1e-5)
    for changed, name in enumerate(backbone.blocks):
        other = jax.tree.map(lambda x: np.asarray(x) * 1.5 + 0.01, variables["params"][name])
        after = pooled(variables | {"params": variables["params"] | {name: other}})
        is_same = [np.array_equal(a, b) for a, b in zip(before, after, strict=True)]
        assert is_same == [block < changed for block in range(5)]


def test_the_joined_blocks_of_the_usual_models_never_change(family):
    """Stored maps read them, and do not name them."""
    expected = {
        "resnet18": {3: 128, 5: 256, 7: 512},
        "resnet50": {6: 512, 12: 1024, 15: 2048},
        "vit_small": {5: 384, 7: 384, 9: 384, 11: 384},
        "vit_large": {11: 1024, 15: 1024, 19: 1024, 23: 1024},
        "clip_base": {5: 768, 7: 768, 9: 768, 11: 768},
        "siglip_so400m": {13: 1152, 17: 1152, 22: 1152, 26: 1152},
        "dinov3_small": {5: 384, 7: 384, 9: 384, 11: 384},
        "convnext_tiny": {5: 192, 14: 384, 17: 768},
        "swin_tiny": {3: 192, 9: 384, 11: 768},
    }
    found = {name: EncoderSettings(name).build(224).joined_blocks for name in family.variants}
    assert found.keys() & expected.keys()
    assert all(expected.get(name, blocks) == blocks for name, blocks in found.items())


def test_onnx_takes_a_linear_map_to_another_size(family):
    import onnxruntime

    model, rng = model_of(family), np.random.default_rng(1)
    kernel, bias = rng.normal(size=(model.feature_dim, 4)), rng.normal(size=4)
    session = onnxruntime.InferenceSession(to_onnx(model, 32, {}, (kernel, bias)))
    [found] = session.run(None, {"images": np.moveaxis(IMAGES[0], -1, 1)})
    assert session.get_outputs()[0].shape == ["n", 4]
    np.testing.assert_allclose(found, np.asarray(features(model)[0]) @ kernel + bias, atol=1e-4)


@pytest.mark.torch
def test_the_pytorch_code_takes_a_linear_map_to_another_size(family):
    import torch

    model, scope = model_of(family), {}
    backbone = model.modules["encoder"]
    exec("\n".join(backbone.torch_code(model.feature_dim, 4)), scope)
    tensors = state_dicts.to_torch(model)
    tensors[f"{backbone.last_layer}.weight"] = np.eye(4, model.feature_dim)
    tensors[f"{backbone.last_layer}.bias"] = np.ones(4)
    scope["model"].load_state_dict({name: torch.tensor(x) for name, x in tensors.items()})
    found = scope["model"].eval()(torch.from_numpy(IMAGES[0]).movedim(-1, 1)).detach()
    np.testing.assert_allclose(found, features(model)[0, :, :4] + 1, atol=1e-4)
