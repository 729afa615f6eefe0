"""What a user can get wrong ends in a short error that names the cause, and harms nothing."""

import json
import os
import shutil

import pytest
import tiny

import cssl_jax
from cssl_jax.config import plan
from cssl_jax.errors import UserError
from cssl_jax.runs.run import Run


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--config.train.epoch=3", "Did you mean train.epochs?"),
        ("--config.train.learning_rate=3", "Did you mean optimizer.learning_rate?"),
        ("--config.strategy.weight=3", "augneg has no config key strategy.weight"),
        ("--config.objective.name=byol", "as in --config=configs/demo.py:moco,cassle"),
        ("--config.train.epochs", "needs a value"),
        ("--config.train.epochs=-1", "train.epochs is -1"),
        ("--config.encoder.name=resnet19", "'resnet18', 'resnet34', 'resnet50'"),
        ("--config.scenario.num_tasks=5", "the data have only 4 classes"),
        ("--config.scenario.held_out=2", "leaves none of the 2 tasks"),
        ("--config.scenario.kind=domain", "there are no domains in"),
        ("--config.scenario.classes=class0,klass1", "Did you mean 'class1'?"),
        ("--config.scenario.class_order=paper", "is for 100 classes, and the data have 4"),
        ("--config.data.path=nowhere", "nowhere, which does not exist"),
        ("--config.data.path=", "needs your images"),
        ("--config.data.name=cifar100", "cifar100 has 100 classes, but there are 4"),
        ("--config=demo:moko,augneg", "no objective 'moko'. Did you mean moco?"),
        ("--config=demo:moco,casle", "no strategy 'casle'. Did you mean cassle?"),
        ("--config=demo:moco", "does not name two methods"),
        ("--config=augneg_moco:byol,cassle", "fixes its methods"),
        ("--config=configs/dmeo.py", "Did you mean demo?"),
        ("--work-dir=x", "Did you mean --workdir?"),
    ],
)
def test_a_bad_flag(flag, words, photos, refused, tmp_path):
    assert words in refused(*tiny.flags(photos, tmp_path / "run"), flag)
    assert not (tmp_path / "run").exists()


def test_a_wrong_key_in_a_config_file(refused, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "import cssl_jax\n"
        "def get_config():\n"
        "    config = cssl_jax.load_config('demo')\n"
        "    config.train.epoch = 3\n"
        "    return config\n"
    )
    message = refused(f"--config={file}", f"--workdir={tmp_path / 'run'}")
    assert "mine.py, line 4" in message
    assert '"epochs"' in message


def test_a_loaded_config_takes_no_new_keys():
    with pytest.raises((KeyError, AttributeError), match="epochs"):
        cssl_jax.load_config("demo").train.update(epoch=3)


def test_a_batch_that_the_devices_cannot_share(photos, refused, use_devices, tmp_path):
    use_devices(4)
    message = refused(*tiny.flags(photos, tmp_path, changes={"train.batch_size": 10}))
    assert "10, which 4 devices cannot share evenly. Use a multiple of 4, such as 12" in message


@pytest.mark.parametrize(
    "section", ["train", "evaluation", "evaluation.paper", "evaluation.finetune"]
)
def test_a_huge_batch(section, photos, refused, tmp_path):
    changes = {"evaluation.protocol": "paper", "evaluation.methods": "linear,finetune"}
    changes[f"{section}.batch_size"] = 10**8
    message = refused(*tiny.flags(photos, tmp_path / "run", changes=changes))
    assert f" {section}.batch_size is 100,000,000, but must be at most 1,048,576." in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("key", "pixels", "limit"),
    [("train.batch_size", 200, 4000), ("evaluation.batch_size", 100, 16_000)],
)
def test_a_batch_may_fill_half_of_the_memory(key, pixels, limit, monkeypatch):
    def check(size):
        sizes = {"data.image_size": 200, "evaluation.image_size": 100, "data.canvas_scale": 1.5}
        config = tiny.config(changes={**sizes, key: size})
        plan.check_devices(plan.resolve(config), training=True)

    # 8,000 canvases of 300 × 300 × 3 bytes.
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 8000, "SC_PAGE_SIZE": 270_000}.get)
    check(limit)
    with pytest.raises(UserError, match=f"at most {limit:,}, since no more images of {pixels} px"):
        check(limit + 1)


def test_a_batch_is_checked_while_the_image_size_is_left_to_the_model(photos, refused, tmp_path):
    flags = f"--config.data.path={photos}", "--config.evaluation.batch_size=100000000"
    assert "at most 1,048,576." in refused("--config=adapt", f"--workdir={tmp_path}", *flags)


def test_an_empty_task(refused, tmp_path):
    data = tiny.write_folders(tmp_path / "data", classes=3)
    for file in (data / "train/class2").iterdir():
        file.unlink()
    assert "Task 1 (class2) has no training images" in refused(*tiny.flags(data, tmp_path / "run"))


def test_damaged_images_are_named_and_counted_before_training(refused, tmp_path):
    data = tiny.write_folders(tmp_path / "data")
    for name in "train/class3/5.png", "test/class0/1.png":
        (data / name).write_bytes(b"not an image")
    message = refused(*tiny.flags(data, tmp_path / "run", changes={"data.unreadable": "refuse"}))
    assert all(words in message for words in ("2 of 64", "class3/5.png", "class0/1.png"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("methods", "changes", "words"),
    [
        ("moco,augneg", {"train.epochs": 3}, "train.epochs: 2 there, 3 now"),
        ("moco,augneg", {"evaluation.split": "validation"}, "'test' there, 'validation' now"),
        ("moco,cassle", {}, "strategy.name: 'augneg' there, 'cassle' now"),
    ],
)
def test_a_run_made_with_another_config(methods, changes, words, finished, photos, refused):
    before = tiny.contents(finished)
    assert words in refused(*tiny.flags(photos, finished, methods, changes))
    assert tiny.contents(finished) == before


def test_a_run_made_with_other_data(finished, photos, refused, tmp_path):
    data, before = shutil.copytree(photos, tmp_path / "data"), tiny.contents(finished)
    (data / "train/class2/0.png").unlink()
    assert "task 1 had 24 training" in refused(*tiny.flags(data, finished))
    assert tiny.contents(finished) == before


def test_a_directory_that_is_not_a_run(photos, refused, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    assert "results.json would be overwritten" in refused(*tiny.flags(photos, tmp_path))
    (tmp_path / "config.json").write_text('{"model": "mine"}')
    assert "was not written by cssl-jax" in refused(*tiny.flags(photos, tmp_path))
    assert (tmp_path / "results.json").read_text() == "mine"


def test_a_run_that_another_process_is_using(finished, photos, refused):
    with Run.lock(finished):
        assert "Another process" in refused(*tiny.flags(photos, finished))


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "tasks.json",
        "results.json",
        "provenance.json",
        "checkpoints/14/position/metadata",
    ],
)
def test_a_run_from_a_later_release(name, finished, photos, refused):
    (finished / "encoders/task-1.safetensors").unlink()
    stored = json.loads((finished / name).read_text())
    assert stored["format_version"] == 3
    (finished / name).write_text(json.dumps(stored | {"format_version": 99}))
    assert "Upgrade cssl-jax" in refused(*tiny.flags(photos, finished))
    assert json.loads((finished / name).read_text())["format_version"] == 99
