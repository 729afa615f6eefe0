"""A key means the same in Python, as a flag, and in a user's copy of a config."""

import copy
from pathlib import Path

import numpy as np
import pytest

import cssl_jax
from cssl_jax.config import keys, loading, plan
from cssl_jax.errors import UserError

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
    # A crop that a user's config sets holds against a pretrained model's, as it did then.
    assert plan.resolve(theirs) == plan.resolve(ours).with_data(cropping="own")


def resolved_with(key, value, as_flag):
    config = cssl_jax.load_config("folder")
    if as_flag:
        keys.override(config, {key: value})
    else:
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = value
    return plan.resolve(config).flat()[key]


@pytest.mark.parametrize(
    ("key", "given", "as_flag", "wanted"),
    [
        ("train.epochs", np.int64(3), False, 3),
        ("optimizer.learning_rate", np.float32(0.5), False, 0.5),
        ("optimizer.learning_rate", 1, False, 1.0),
        ("data.download", np.False_, False, False),
        ("data.mean", np.array([0, 0.5, 1]), False, (0.0, 0.5, 1.0)),
        ("encoder.depths", [np.int8(1), 2], False, (1, 2)),
        ("data.path", Path("a/\udce9"), False, "a/\udce9"),
        ("guard.path", Path("/a,b"), False, ("/a,b",)),
        ("data.path", "\udce9", True, "\udce9"),
        ("data.path", "007", True, "007"),
        ("data.download", "false", True, False),
        ("optimizer.learning_rate", "1e-3", True, 0.001),
        ("scenario.classes", "['a,b', 'c']", True, ("a,b", "c")),
        ("objective.ema_decay", "(0.5, 1)", True, (0.5, 1.0)),
    ],
    ids=ascii,
)
def test_a_value_becomes_a_plain_one_of_its_type(key, given, as_flag, wanted):
    assert repr(resolved_with(key, given, as_flag)) == repr(wanted)


BAD_VALUES = {
    "train.epochs": [True, None, 2.5, "many", [1], 2**40, np.True_],
    "objective.temperature": [-1, float("nan"), 1j, Path("a")],
    "objective.ema_decay": [0.9, [0.9], [0.9] * 3, [0.9, 2], [0.9, True], {0.5, 0.9}],
    "objective.name": [None],
    "data.download": ["maybe", None],
    "data.path": [None, 3],
    "data.mean": [[0.5, 0.5]],
    "augment.preset": [["natural"], "\udce9"],
    "encoder.name": ["resnet19", None],
    "evaluation.methods": ["knn", ["kn"]],
    "checkpoint": [None],
}
BAD_FLAGS = {
    "train.epochs": ["True", "", "2.5", "\udce9"],
    "objective.temperature": ["-1", "nan", "inf"],
    "objective.ema_decay": ["0.9", "0.9,2", "0.9,0.9,0.9"],
    "data.download": ["maybe"],
    "encoder.name": ["\udce9"],
}


@pytest.mark.parametrize("as_flag", [False, True])
def test_a_bad_value_is_refused_in_one_line_that_names_its_key(as_flag):
    for key, values in (BAD_FLAGS if as_flag else BAD_VALUES).items():
        for value in values:
            with pytest.raises(UserError, match=rf"^(A value of )?{key} is .*, but should \w.*\.$"):
                resolved_with(key, value, as_flag)


def test_default_names_are_those_of_the_release():
    """A changed name would start a new run beside the user's own."""
    changes = {"data.path": "/photos", "train.steps": "5", "objective.temperature": "1"}
    config, name = loading.from_flags("adapt:simclr,finetune", changes, {})
    assert (name, loading.digest_name(config)) == (
        "adapt-simclr-finetune-photos-objective.temperature=1.0-train.steps=5",
        "simclr-finetune-4fa7b9e4",
    )
