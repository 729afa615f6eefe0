"""A key means the same in Python, as a flag, and in a user's copy of a config."""

import copy
from pathlib import Path

import pytest

import cssl_jax
from cssl_jax.config import keys, plan

RELEASED_FOLDER = Path(__file__).parents[1] / "recorded/bee85ae/folder.py"


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({"name": "resnet50"}, ((3, 4, 6, 3), 64)),
        ({"name": "resnet18"}, ((2, 2, 2, 2), 64)),
        ({"width": 32, "name": "resnet34"}, ((3, 4, 6, 3), 32)),
        ({"name": "resnet34", "width": 32}, ((3, 4, 6, 3), 32)),
        ({"width": 16, "name": "resnet34"}, ((3, 4, 6, 3), 16)),
        ({"width": 32}, ((1, 1, 1, 1), 32)),
    ],
)
def test_an_encoders_name_brings_its_own_sizes(changes, sizes):
    flagged, assigned, updated = (cssl_jax.load_config("stream") for _ in range(3))
    keys.override(flagged, {f"encoder.{key}": str(value) for key, value in changes.items()})
    assigned = copy.deepcopy(assigned)
    for key, value in changes.items():
        setattr(assigned.encoder, key, value)
    updated = updated.copy_and_resolve_references()
    updated.update(encoder=changes)
    for config in flagged, assigned, updated:
        encoder = plan.resolve(config).train_step.encoder
        assert (encoder.depths, encoder.width) == sizes


def test_a_config_file_may_return_a_frozen_config(tmp_path):
    frozen = "    from ml_collections import FrozenConfigDict\n    return FrozenConfigDict(config)"
    (tmp_path / "mine.py").write_text(
        RELEASED_FOLDER.read_text().replace("    return config", frozen)
    )
    assert plan.resolve(cssl_jax.load_config(str(tmp_path / "mine.py"))).encoder.width == 16


def test_it_does_so_in_a_config_file(tmp_path):
    named = "    config.encoder.name = 'resnet34'\n    return config"
    (tmp_path / "mine.py").write_text(
        RELEASED_FOLDER.read_text().replace("    return config", named)
    )
    config = cssl_jax.load_config(str(tmp_path / "mine.py"))
    assert plan.resolve(config).train_step.encoder.depths == (3, 4, 6, 3)
    with pytest.raises(AttributeError, match="width"):
        config.encoder.widht = 3


@pytest.mark.parametrize("methods", ["", ":byol,augneg", ":simmim,glad"])
def test_a_copy_of_the_first_releases_config_gives_what_the_shipped_one_does(methods):
    theirs, ours = (
        cssl_jax.load_config(f"{name}{methods}") for name in (RELEASED_FOLDER, "folder")
    )
    assert plan.resolve(theirs) == plan.resolve(ours)
