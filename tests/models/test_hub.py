"""Models by name, from a hub on this machine, through Hugging Face's own client."""

import json
import shutil

import numpy as np
import pytest
import tiny
from huggingface_hub import constants
from published import COMMIT, load, small_resnet
from safetensors.numpy import save_file

from cssl_jax.errors import UserError
from cssl_jax.features.transform import Transform
from cssl_jax.models import state_dicts

PREPROCESSOR = {"image_mean": [0.1, 0.2, 0.3], "size": 24}


@pytest.fixture
def weights():
    return small_resnet()


@pytest.fixture
def hub(served, weights):
    """Its model is in two shards."""
    shards = {name: f"part{i % 2}.safetensors" for i, name in enumerate(weights)}
    for shard in set(shards.values()):
        own = {name: weights[name] for name in shards if shards[name] == shard}
        save_file(own, served.folder / shard)
    index = json.dumps({"weight_map": shards})
    (served.folder / "model.safetensors.index.json").write_text(index)
    return served


def with_configs(hub):
    (hub.folder / "config.json").write_text(json.dumps({"model_type": "resnet"}))
    (hub.folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))


def test_shards_in_a_folder_or_on_the_hub(hub, weights):
    for source in hub.folder, "owner/model", "owner/model@v2":
        completed, model = load(source)
        np.testing.assert_equal(state_dicts.to_torch(model), weights)
        assert (completed.encoder.stem, completed.data.image_size) == ("small", 32)
    (hub.folder / "part1.safetensors").unlink()
    for source in hub.folder, "owner/other":
        with pytest.raises(UserError, match=r"part1\.safetensors"):
            load(source)


@pytest.mark.parametrize("revision", ["main", "refs/pr/1"])
def test_a_revision_is_resolved_once(revision, hub):
    with_configs(hub)
    assert load(f"owner/model@{revision}")[0].record["revision"] == COMMIT
    assert {file for file, at in hub.asked if at != COMMIT} == {"config.json"}
    assert hub.asked[0] == ("config.json", revision) and len(set(hub.asked)) > 4


@pytest.mark.parametrize("file", ["config.json", "preprocessor_config.json"])
@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (403, None, "HF_TOKEN"),
        (403, "GatedRepo", "Accept its terms"),
        (404, "RepoNotFound", "no such model"),
        (400, None, "connection"),
    ],
)
def test_a_config_that_cannot_be_had_is_not_taken_for_absent(file, status, code, words, hub):
    with_configs(hub)
    hub.faults[file] = status, code
    with pytest.raises(UserError, match=words) as raised:
        load("owner/model")
    assert ("connection" in str(raised.value)) == (status == 400)


def test_offline_a_file_is_absent_only_if_the_hub_has_said_so(hub, tmp_path, monkeypatch):
    load("owner/bare")
    with_configs(hub)
    load("owner/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert load("owner/bare")[0].data.mean == (0.485, 0.456, 0.406)
    assert load("owner/model")[0].data.mean == (0.1, 0.2, 0.3)
    [file] = tmp_path.glob("**/*--model/snapshots/*/preprocessor_config.json")
    file.unlink()
    with pytest.raises(UserError, match=r"preprocessor_config\.json"):
        load("owner/model")
    assert not hub.asked


def test_a_licence_reaches_every_export_and_a_later_run(hub, photos, command, tmp_path):
    import onnx

    stated = {"license": "other", "license_name": "own-terms", "license_link": "LICENSE.md"}
    header = "".join(f"{key}: {value}\n" for key, value in stated.items())
    (hub.folder / "README.md").write_text(f"---\n{header}---\n")
    for name, source in ("a", "owner/model"), ("b", tmp_path / "a"):
        changes = {"encoder.init_from": source, "train.epochs": 0, "evaluation.methods": ""}
        command(*tiny.flags(photos, tmp_path / name, changes=changes))
    for out in "x.onnx", "x.safetensors":
        command("export", tmp_path / "b", f"--out={tmp_path / out}")
    found = {each.key: each.value for each in onnx.load(tmp_path / "x.onnx").metadata_props}
    assert stated.items() <= found.items()
    assert stated.items() <= load(tmp_path / "x.safetensors")[0].record.items()


def test_a_run_needs_the_hub_only_once(hub, photos, command, tmp_path, monkeypatch):
    flags = ["--config=adapt", f"--config.data.path={photos}", f"--workdir={tmp_path}/run"]
    flags += ["--config.encoder.init_from=owner/model", "--config.evaluation.methods="]
    flags += ["--config.data.image_size=8", "--config.evaluation.report=False"]
    tiny.interrupt(monkeypatch, Transform, "fit", lambda *_: True)  # Before anything is learned.
    assert "at revision 0123456:" in command(*flags, status=130)
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.asked.clear()
    command(*flags)
    start = json.loads((tmp_path / "run/provenance.json").read_text())["start"]
    assert (start["name"], start["revision"]) == ("owner/model", COMMIT)
    assert not hub.asked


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
