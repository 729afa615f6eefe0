"""The families that come from pretrained models train as the others do."""

import jax
import numpy as np
import pytest
import tiny

from cssl_jax.errors import UserError

TOWER = tiny.VIT | {"encoder.width": 12, "encoder.patch_size": 4}
FAMILIES = {
    "clip": TOWER | {"encoder.name": "clip_base", "encoder.projection": 5},
    "siglip": TOWER | {"encoder.name": "siglip_base"},
    "dinov3": TOWER | {"encoder.name": "dinov3_small", "encoder.registers": 2},
    "convnext": {"encoder.name": "convnext_atto", "encoder.depths": "1,1"},
}
# The layers that train with the last block.
LAST = {
    "clip": {"blocks.1", "norm", "head"},
    "siglip": {"blocks.1", "norm", "attn_pool"},
    "dinov3": {"blocks.1", "norm"},
    "convnext": {"stages.1.blocks.0", "head.norm", *(f"stages.1.downsample.{i}" for i in (0, 1))},
}


def after_a_step(methods, changes, views):
    step = tiny.train_step(methods, changes | {"optimizer.warmup_epochs": 0})
    before = step.begin_task(step.init(0), 0, 4, 0, tiny.CLASSES)
    after, _ = tiny.on_devices(step.apply)(before, tiny.batch(0, views=views))
    assert np.isfinite(tiny.flat(after.model.params)).all()
    return before.model, after.model


@pytest.mark.parametrize("name", FAMILIES)
def test_the_last_block_trains_with_all_that_follows_it(name):
    changes = {"optimizer.train_last_blocks": 1, "train.protect_start": True}
    changes |= {"encoder.init_from": "weights", "train.precision": "bfloat16"}
    changes |= {"train.rematerialize": True}
    before, after = after_a_step("simclr,finetune", FAMILIES[name] | changes, views=2)
    old, new = before.params["encoder"], after.params["encoder"]
    assert {n for n in old if (tiny.flat(old[n]) != tiny.flat(new[n])).any()} == LAST[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dinov3", "siglip", "clip"])
def test_glads_adapters_start_neutral_and_learn(name):
    before, after = after_a_step("simmim,glad", FAMILIES[name] | {"objective.mask_size": 4}, 1)
    views = tiny.batch(1).views
    plain = tiny.encode(before.only("encoder"), views)
    np.testing.assert_allclose(tiny.encode(before, views), plain, atol=1e-6)
    assert all((each != 1).any() for each in jax.tree.leaves(after.params["adapters"]))


@pytest.mark.parametrize("name", ["siglip", "dinov3", "convnext"])
def test_mae_refuses_those_that_cannot_drop_patches(name):
    with pytest.raises(UserError, match="mae cannot be used"):
        tiny.train_step("mae,finetune", FAMILIES[name])
