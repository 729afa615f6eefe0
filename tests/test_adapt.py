"""`adapt` and `adapt_stream`, from a tiny model that stands for the download."""

import functools
import json
import re
import shutil

import jax
import numpy as np
import pytest
import streams
import tiny
from PIL import Image, PngImagePlugin
from safetensors.numpy import load_file
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from stored_runs import write_run
from whitened import assert_same_but_for_signs, by_the_formula, on_blocks

import cssl_jax
from cssl_jax.cli.export import export
from cssl_jax.data.shuffling import folds
from cssl_jax.evaluation import harm
from cssl_jax.features.store import FeatureStore
from cssl_jax.features.whitening import Whitening
from cssl_jax.runs.run import Run

VIEW = {"data.image_size": 8, "data.mean": "0.3,0.5,0.6"}


@pytest.fixture(scope="module")
def model(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    run, _ = write_run(folder / "run", photos, VIEW | {"encoder.depths": "1,1"})
    export(run, folder / "model.safetensors", None)
    return folder / "model.safetensors"


@pytest.fixture
def adapt(model, tmp_path):
    def flags(data, name="run", changes=None, config="adapt"):
        keys = {"data.path": data, "encoder.init_from": model, "train.batch_size": 20}
        keys |= {"evaluation.report": False, "data.cache_dir": tmp_path / "cache"} | (changes or {})
        overrides = [f"--config.{key}={value}" for key, value in keys.items()]
        return [f"--config={config}", f"--workdir={tmp_path / name}", *overrides]

    return flags


@pytest.fixture
def computed(monkeypatch):
    """Each image that has gone through the network, with its kind of view."""
    found, compute = [], FeatureStore.compute

    def counting(store, encoder, images, view):
        found.extend((store.dataset.name(i), view.kind) for i in images)
        return compute(store, encoder, images, view)

    monkeypatch.setattr(FeatureStore, "compute", counting)
    monkeypatch.setattr(FeatureStore, "seconds_per_image", lambda *_: 0)  # It fills three batches.
    return found


def embedded(run, folder, task=None):
    files = sorted(folder.rglob("*.png"))
    return cssl_jax.load_encoder(run, task)(files), [file.parent.name for file in files]


def joined(run, images):
    """The pretrained model's pooled maps of its two stages."""
    encoder = Run.open(run).encoder(None)
    model, pixels = encoder.model, (images / 255 - encoder.data.mean) / encoder.data.std
    variables = {"params": model.params["encoder"], "batch_stats": model.batch_stats["encoder"]}
    forward = functools.partial(model.modules["encoder"].apply, method="forward_intermediates")
    maps = jax.jit(lambda x: forward(variables, x, False, [0, 1]))(pixels[None])
    return np.hstack([np.mean(np.asarray(each[0]), axis=(1, 2)) for each in maps])


@pytest.mark.parametrize(("devices", "source"), [(1, "blocks"), (4, "blocks"), (1, "last_block")])
def test_whiten_is_the_formula_on_each_image_once(
    devices, source, adapt, command, use_devices, tmp_path
):
    """The one view that these keys leave is the mirror image, which needs none of our code."""
    use_devices(devices)
    data = tiny.write_folders(tmp_path / "data", train=21, size=(8, 8))  # 84 images, in 2 batches.
    mirror = {"crop_scale_from": 1, "jitter_probability": 0, "flip_probability": 1}
    changes = {f"augment.{key}": value for key, value in mirror.items()}
    changes |= {"data.canvas_scale": 1, "evaluation.methods": "", "train.whiten_from": source}
    images = tiny.pixels(data / "train")
    if source == "blocks":  # A copy counts once.
        shutil.copy(data / "train/class0/0.png", data / "train/class0/copy.png")
    command(*adapt(data, changes=changes | {"guard.mode": "off"}))

    found = cssl_jax.load_encoder(tmp_path / "run")(images)
    x, v = (joined(tmp_path / "run", each) for each in (images, images[:, :, ::-1]))
    if source == "blocks":
        assert_same_but_for_signs(found, on_blocks([(x, v)], [6, 12], x), atol=1e-4)
    else:
        np.testing.assert_allclose(found, by_the_formula(x[:, 6:], v[:, 6:], x[:, 6:]), atol=1e-4)
    assert found.std(axis=0).max() > 0.5
    assert streams.weights(tmp_path / "run", 0, "transforms")["count"] == 84


@pytest.mark.slow
def test_the_order_of_tasks_the_names_and_the_batches_make_no_difference(
    adapt, photos, command, tmp_path
):
    unscored = {"evaluation.methods": ""}
    command(*adapt(photos, "joint", unscored))
    for name, order, size in ("forwards", "0123", 32), ("backwards", "3210", 8):
        for place, label in enumerate(order):
            inbox = tmp_path / f"inbox-{name}"
            shutil.rmtree(inbox, ignore_errors=True)  # Earlier images are gone.
            shutil.copytree(photos / f"train/class{label}", inbox / f"day{place}")
            text = command(*adapt(inbox, name, {"evaluation.batch_size": size}, "adapt_stream"))
        assert "use --config=adapt or" in text and "evaluation.transfer.path=held-out/" in text
        found, joint = (embedded(tmp_path / run, photos / "test")[0] for run in (name, "joint"))
        np.testing.assert_allclose(found, joint, atol=1e-4)
    command(*adapt(photos, "seed", unscored | {"seed": 1}))
    assert abs(embedded(tmp_path / "seed", photos / "test")[0] - joint).max() > 0.01


def test_adapt_goes_on_when_its_folder_has_grown(adapt, command, refused, computed, tmp_path):
    """Both parts are too small for neighbours, so the map is that of all the images at once."""
    data, run = tiny.write_folders(tmp_path / "data", train=15, size=(9, 9)), tmp_path / "run"
    changes = {"evaluation.methods": "knn", "guard.mode": "off"}
    command(*adapt(data, "whole", changes | {"data.cache_gb": 0}))
    late = [*data.glob("train/*/1[34].png"), *data.glob("test/*/3.png")]
    contents = {file: file.read_bytes() for file in late}
    for file in late:
        file.unlink()
    command(*adapt(data, changes=changes))
    command("embed", run, data / "test", f"--out={tmp_path}/old.npz")
    command("embed", run, data / "test", f"--out={tmp_path}/start.npz", "--task=start")
    before = tiny.results(run)["evaluations"]["knn"]["accuracy"]

    for file, content in contents.items():
        file.write_bytes(content)
    computed.clear()
    command("train", f"--workdir={run}")
    assert {name for name, _ in computed} == {*map(str, late)} and len(computed) == 2 * 8 + 4
    sizes = [(task["train_images"], task["test_images"]) for task in tiny.results(run)["tasks"]]
    assert sizes == [(52, 12), (8, 4)]
    first, second = tiny.results(run)["evaluations"]["knn"]["accuracy"]
    assert first == [*before[0], None] and None not in second
    found, expected = (embedded(each, data)[0] for each in (run, tmp_path / "whole"))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert "has finished" in command(*adapt(data, changes=changes))

    command("embed", run, tmp_path / "old.npz", f"--out={tmp_path}/new.npz")
    carried = np.load(tmp_path / "new.npz")
    fresh = cssl_jax.load_encoder(run)(carried["paths"].tolist())
    np.testing.assert_allclose(carried["features"], fresh, atol=1e-4)
    assert "--task=start" in refused(
        "embed", run, tmp_path / "start.npz", f"--out={tmp_path}/x.npz"
    )

    other = tiny.write_folders(tmp_path / "other/data", size=(7, 7))
    assert "--workdir" in refused(*adapt(other, changes=changes))
    shutil.rmtree(data)
    assert "k-NN" in command("evaluate", run)  # Stored scores need no images.


def test_a_growing_folder_may_be_tidied(adapt, command, tmp_path):
    data, run = tiny.write_folders(tmp_path / "photos (1)", size=(9, 9)), tmp_path / "run"
    command(*adapt(data, changes={"evaluation.methods": "knn", "guard.mode": "off"}))
    (data / "train/class0/0.png").unlink()
    (data / "train/class0/broken.png").write_bytes(b"no image")
    info = PngImagePlugin.PngInfo()
    info.add_text("Title", "tagged")
    Image.open(tagged := data / "train/class1/0.png").save(tagged, pnginfo=info)
    assert "has finished" in command("train", f"--workdir={run}")

    more = tiny.write_folders(tmp_path / "more", classes=5, size=(10, 10))
    for split in "train", "test":
        shutil.move(more / split / "class4", data / split / "class4")
    data = data.rename(tmp_path / "moved")
    command("train", f"--workdir={run}", f"--config.data.path={data}")
    assert [task["train_images"] for task in tiny.results(run)["tasks"]] == [48, 12]
    (data / "train/class0/broken.png").unlink()
    (data / "train/class1/0.png").unlink()
    entry = tiny.results(run)["evaluations"]["knn"]
    for task, line in ("start", entry["untrained"]), (None, entry["accuracy"][-1]):
        knn = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
        rows, labels = embedded(run, data / "test", task)
        hits = knn.fit(*embedded(run, data / "train", task)).predict(rows) == labels
        assert line == pytest.approx([100 * hits[:16].mean(), 100 * hits[16:].mean()])


def test_a_stopped_fit_goes_on_from_the_stored_features(
    adapt, photos, command, computed, tmp_path, monkeypatch
):
    changes = {"evaluation.methods": "", "guard.mode": "off"}
    command(*adapt(photos, "whole", changes | {"data.cache_gb": 0}))
    computed.clear()
    tiny.interrupt(monkeypatch, Whitening, "finalize", lambda *_: True)
    command(*adapt(photos, "stopped", changes), status=130)
    assert len(computed) == 2 * 48
    command(*adapt(photos, "stopped", changes))
    assert len(computed) == 2 * 48
    for name in "encoders/task-0.safetensors", "transforms/task-0.safetensors", "results.json":
        assert tiny.sha256(tmp_path / "stopped" / name) == tiny.sha256(tmp_path / "whole" / name)


def test_a_rollback_to_any_task_keeps_what_its_images_taught(
    adapt, photos, command, refused, tmp_path
):
    inbox, run = streams.arrive(tmp_path / "inbox", *"abcde"), tmp_path / "run"
    command(*adapt(inbox, changes={"evaluation.methods": ""}, config="adapt_stream"))
    expected = embedded(run, photos)[0]
    (run / "transforms/task-0.safetensors").rename(tmp_path / "sums")
    command("rollback", run, "--to=0")
    command("train", f"--workdir={run}")  # Without the sums, it takes the images.
    np.testing.assert_allclose(embedded(run, photos)[0], expected, atol=1e-5)

    shutil.rmtree(inbox / "a")
    command("rollback", run, "--to=0")
    sums = (tmp_path / "sums").read_bytes()
    (run / "transforms/task-0.safetensors").write_bytes(sums[:-99] + b"x" + sums[-98:])
    assert "--to=start" in refused("train", f"--workdir={run}")
    (run / "transforms/task-0.safetensors").write_bytes(sums)
    assert "Warning" not in command("train", f"--workdir={run}")
    np.testing.assert_array_equal(embedded(run, photos)[0], expected)
    assert streams.weights(run, 4).keys() == {"whitening.weight", "whitening.bias"}


@pytest.mark.slow
def test_a_stream_is_scored_again_on_corrected_labels(adapt, command, refused, tmp_path):
    inbox, run = streams.arrive(tmp_path / "inbox", "day1", "day2"), tmp_path / "run"
    changes = {"evaluation.methods": "knn"}
    command(*adapt(inbox, changes=changes, config="adapt_stream"))
    before = tiny.results(run)
    assert {each["outcome"] for each in before["verdicts"]} == {
        "not judged"
    }  # Of 16 and 32 images.
    shutil.rmtree(inbox / "day2")
    shutil.copytree(inbox / "day1", tmp_path / "right")
    (inbox / "day1/fox").mkdir()
    for i, file in enumerate(sorted(inbox.glob("day1/*/*.png"))):  # The classes are mixed up,
        file.rename(inbox / "day1" / ("cat", "dog", "fox")[i % 3] / file.name)
    command("evaluate", run)
    mixed, last = (
        each["evaluations"]["knn"]["accuracy"][-1] for each in (tiny.results(run), before)
    )
    assert mixed[0] != last[0] and mixed[1] == last[1]
    shutil.rmtree(inbox / "day1")
    shutil.copytree(tmp_path / "right", inbox / "day1")  # and then corrected.
    command("train", f"--workdir={run}")
    assert tiny.results(run)["evaluations"] == before["evaluations"]

    other = ["train", f"--workdir={run}", f"--config.data.path={tmp_path}/other"]
    streams.arrive(tmp_path / "other", "day3")
    remedy = refused(*other).split()[-1]
    assert len(tiny.results(run)["tasks"]) == 2
    command(*other, remedy)
    assert len(tiny.results(run)["tasks"]) == 3


def test_transfer_scores_every_image_that_was_not_trained_on(adapt, command, refused, tmp_path):
    labelled = tiny.write_folders(tmp_path / "all", classes=5, train=10) / "train"
    shutil.copytree(labelled / "class0", tmp_path / "seen/class0")
    shutil.copytree(tmp_path / "all/test", tmp_path / "seen", dirs_exist_ok=True)  # 4 are replaced.
    command(*adapt(tmp_path / "seen", changes={"data.labels": "none"}))
    shutil.rmtree(tmp_path / "seen")
    evaluate = ["evaluate", tmp_path / "run", "--config.evaluation.methods=knn"]
    refused(*evaluate, f"--config.evaluation.transfer.path={tmp_path}/all/test")
    command(*evaluate, f"--config.evaluation.transfer.path={labelled}")
    entry = tiny.results(tmp_path / "run")["evaluations"]["knn:transfer=train"]
    assert entry["tasks"][0]["test_images"] == 44

    rows, labels = embedded(tmp_path / "run", labelled)
    split = PredefinedSplit(folds(np.arange(50) // 10, np.arange(50)))
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    hits = np.delete(cross_val_predict(knn, rows, labels, cv=split) == labels, range(4, 10))
    assert entry["final"] == pytest.approx(100 * hits.mean(), abs=1e-3)


def test_a_score_on_the_guards_images_has_a_warning_and_train_recalls_a_score(
    adapt, photos, command, tmp_path
):
    guarding = tiny.write_folders(tmp_path / "guard", classes=3, train=10, size=(9, 9)) / "train"
    command(*adapt(photos, changes={"data.labels": "none", "guard.path": guarding}))
    evaluate = ["evaluate", run := tmp_path / "run", "--config.evaluation.methods=knn"]
    for path, warns in (guarding, True), (guarding.parent, False):  # The second has test images.
        text = command(*evaluate, f"--config.evaluation.transfer.path={path}")
        assert ("Warning" in text) == warns
    final = tiny.results(run)["evaluations"]["knn:transfer=guard"]["final"]
    text = command("train", f"--workdir={run}")
    assert f"{final:.1f}" in text and "not been measured" not in text


def test_the_whole_of_a_long_image_is_seen_and_an_index_keeps_its_encoder(adapt, command, tmp_path):
    strips = np.random.default_rng(0).integers(0, 256, (12, 8, 24, 3), np.uint8)
    strips[:, :, 8:] = strips[0, :, 8:]
    strips[:, :, :4] = strips[:, :1, :1]
    (day := tmp_path / "inbox/a").mkdir(parents=True)
    for i, strip in enumerate(strips):
        Image.fromarray(strip).save(day / f"{i}.png")
    command(*adapt(day.parent, config="adapt_stream"))
    command("embed", tmp_path / "run", day, f"--out={tmp_path}/index.npz")
    stored = np.load(tmp_path / "index.npz")["features"]
    assert cosine_similarity(stored)[np.triu_indices(12, 1)].mean() < 0.99

    command(*adapt(streams.arrive(day.parent, "b"), config="adapt_stream"))
    squares = [Image.fromarray(strip).resize((8, 8), Image.Resampling.BICUBIC) for strip in strips]
    encoder = cssl_jax.load_encoder(tmp_path / "run", index=tmp_path / "index.npz")
    np.testing.assert_allclose(encoder(squares), stored, atol=1e-5)
    assert abs(cssl_jax.load_encoder(tmp_path / "run")(squares) - stored).max() > 0.01


def test_a_run_on_whole_images_is_not_taken_for_one_with_the_models_crop(
    adapt, photos, command, refused
):
    command(*adapt(photos, changes={"evaluation.methods": ""}))
    assert "data.cropping" in refused(*adapt(photos, changes={"data.cropping": "model"}))


def test_a_run_with_a_mean_of_its_own_is_not_taken_for_one_with_the_models(
    adapt, photos, command, refused, tmp_path
):
    own = {"evaluation.methods": "", "data.mean": "0.1,0.2,0.3"}
    command(*adapt(photos, changes=own))
    again = "train", f"--workdir={tmp_path / 'run'}"
    assert "data.normalisation" in refused(*adapt(photos, changes={"evaluation.methods": ""}))
    assert "data.normalisation" in refused(*again, "--config.data.normalisation=model")
    command(*again)
    command(*adapt(photos, changes=own))


@pytest.mark.parametrize("mean", [None, [0.1, 0.2, 0.3]])
def test_any_config_takes_a_models_normalisation_unless_one_is_set(
    mean, model, photos, command, tmp_path
):
    changes = {"encoder.init_from": model, "encoder.depths": "1,1", "train.epochs": 0}
    changes |= {"evaluation.methods": ""} | ({"data.mean": mean} if mean else {})
    for _ in "started", "resumed":
        command(*tiny.flags(photos, tmp_path / "run", changes=changes))
    config = json.loads((tmp_path / "run/config.json").read_text())["config"]
    assert config["data"]["mean"] == (mean or [0.3, 0.5, 0.6])


@pytest.mark.slow
def test_the_guard_lowers_a_transforms_strength_and_a_rejected_task_leaves_no_sums(
    adapt, command, tmp_path, monkeypatch
):
    def train(name, inbox, changes=None, status=0):
        changes = {"evaluation.methods": "", "guard.path": tmp_path / "inbox/a"} | (changes or {})
        command(*adapt(tmp_path / inbox, name, changes, "adapt_stream"), status=status)

    streams.arrive(tmp_path / "inbox", *"abc")
    streams.arrive(tmp_path / "without-b", *"ac")
    train("weak", "without-b", {"objective.strength": 0.5, "guard.mode": "off"})
    # Of each task, the guard is told that so many fractions do harm.
    answers = iter([True, False] + [True] * 3 + [True, False])
    told = {"name": "a", "images": 99, "start": 9, "current": 9, "candidate": 1, "too_small": False}
    monkeypatch.setattr(harm, "compare", lambda *_: [told | {"harmed": ["start"] * next(answers)}])
    train("run", "inbox", status=3)
    assert [each["fraction"] for each in tiny.results(tmp_path / "run")["verdicts"]] == [
        0.5,
        0,
        0.5,
    ]
    for ours, theirs in (0, 0), (1, 0), (2, 1):
        found = streams.weights(tmp_path / "run", ours)
        np.testing.assert_equal(found, streams.weights(tmp_path / "weak", theirs))


def test_pca_stands_in_whitenings_place_with_any_strategy(adapt, photos, command, tmp_path):
    changes = {"evaluation.methods": "", "objective.ridge": 1e-9, "guard.mode": "off"}
    assert "no effect: ewc" in command(*adapt(photos, changes=changes, config="adapt:pca,ewc"))
    rows = embedded(tmp_path / "run", photos / "train")[0]
    live = rows[:, rows.std(axis=0) > 0.5]  # A random network has dead channels.
    assert live.shape[1] > 6
    np.testing.assert_allclose(np.cov(live.T, bias=True), np.eye(live.shape[1]), atol=1e-2)


def test_the_answer_can_be_reproduced_from_embed(adapt, command, tmp_path):
    data = tiny.write_folders(tmp_path / "data", classes=6, train=25, test=20, size=(21, 34))
    text = command(*adapt(data, changes={"evaluation.report": True, "data.test_crop": 0.8}))
    hits = []
    for task in "start", None:
        classifier = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
        classifier.fit(*embedded(tmp_path / "run", data / "train", task))
        rows, labels = embedded(tmp_path / "run", data / "test", task)
        hits.append(100.0 * (classifier.predict(rows) == labels))
    gain, error = np.mean(hits[1] - hits[0]), np.std(hits[1] - hits[0]) / 120**0.5
    assert error > 1

    [line] = re.findall(r"^  k-NN .*", text, re.MULTILINE)
    found = [float(number) for number in re.findall(r"[-+]?\d+\.\d", line)]
    assert found[:3] == pytest.approx([hits[0].mean(), hits[1].mean(), gain], abs=0.051)
    assert 1.5 * error < gain - found[3] < 3 * error and 1.5 * error < found[4] - gain < 4 * error
    assert "Accuracy on 120 test images of data:" in text and "It should take about" in text
    assert "five-shot" in text and "linear probe" in text and "Final accuracy" not in text
    assert "adapt_stream" not in text  # The folders are splits.
    report = (tmp_path / "run/report.html").read_text()
    assert "model.safetensors" in report and f"<td>{found[1]:.1f}</td>" in report
    assert "Nearest neighbours before adapting" in report
    assert tmp_path.parent.name not in report


def test_each_images_features_are_computed_once(adapt, photos, command, computed, tmp_path):
    shutil.copytree(photos, tmp_path / "inbox/a")
    command(*adapt(tmp_path / "inbox", config="adapt_stream"))
    tiny.write_folders(tmp_path / "inbox/b", size=(9, 9))
    text = command(*adapt(tmp_path / "inbox", config="adapt_stream"))
    assert (
        len(set(computed)) == len(computed) == 128 + 96
    )  # And a view of those that are fitted on.
    assert "16 test images of a:" in text and "16 test images of b:" in text

    expected = tiny.results(tmp_path / "run")
    for file in (tmp_path / "cache").glob("*.features"):
        file.write_bytes(b"damaged" * 1000)
    (tmp_path / "run/results.json").unlink()
    command(*adapt(tmp_path / "inbox", config="adapt_stream"))
    found = tiny.results(tmp_path / "run")
    assert (
        found["evaluations"]["knn"]["accuracy"][1] == expected["evaluations"]["knn"]["accuracy"][1]
    )


def test_without_labels_the_printed_command_gives_a_score(adapt, photos, command, tmp_path):
    text = command(*adapt(photos / "train", changes={"data.labels": "none"}))
    assert "use --config=adapt_stream" in text.split("The encoder starts from")[0]
    advice = re.search(r"cssl-jax (evaluate .*)held-out/", text)[1] + str(photos)
    assert "Accuracy on 16 test images of photos:" in command(*advice.split())


@pytest.mark.slow
def test_a_last_task_without_two_classes_says_how_to_get_a_score(adapt, photos, command, tmp_path):
    shutil.copytree(photos, tmp_path / "inbox/a")
    command(*adapt(tmp_path / "inbox", config="adapt_stream"))
    shutil.rmtree(tmp_path / "inbox/a")
    tiny.write_folders(tmp_path / "inbox/b", classes=1, size=(9, 9))
    text = command(*adapt(tmp_path / "inbox", changes={}, config="adapt_stream"))
    assert "not been measured" in text and "100.0" not in text and "mean" not in text
    text = command(*adapt(tmp_path / "inbox/b", "one", {"optimizer.low_rank": 2}))
    assert "not been measured" in text and "100.0" not in text and "trains no weights" in text


def test_a_whitened_export_keeps_its_map_as_a_start(adapt, photos, command, tmp_path):
    command(*adapt(photos))
    command("export", tmp_path / "run", f"--out={tmp_path}/w.safetensors")
    command("export", tmp_path / "run", f"--out={tmp_path}/start.safetensors", "--task=start")
    for file, task in ("w", None), ("start", "start"):
        changes = {"encoder.init_from": tmp_path / f"{file}.safetensors", "train.epochs": 0}
        assert "pretrained" in command(*adapt(photos, file, changes))
        np.testing.assert_equal(
            embedded(tmp_path / file, photos), embedded(tmp_path / "run", photos, task)
        )


def test_the_chosen_size_and_the_start_are_stored(adapt, model, photos, command, refused, tmp_path):
    command(*adapt(photos))
    config = json.loads((tmp_path / "run/config.json").read_text())["config"]
    assert (config["data"]["image_size"], config["data"]["mean"]) == (8, [0.3, 0.5, 0.6])
    assert (config["encoder"]["name"], config["encoder"]["depths"]) == ("resnet18", [1, 1])
    start = json.loads((tmp_path / "run/provenance.json").read_text())["start"]
    assert start["sha256"] == tiny.sha256(model)
    assert "image_size: 8 there, 12 now" in refused(*adapt(photos, changes={"data.image_size": 12}))
    assert "Set encoder.init_from" in refused(*adapt(photos, "new", {"encoder.init_from": ""}))
    assert "after task 0." in refused("export", tmp_path / "run", "--out=a.safetensors", "--task=x")


@pytest.mark.slow
def test_trained_weights_with_a_map_from_the_images_at_hand(adapt, photos, command, tmp_path):
    changes = {"train.steps": 3, "optimizer.train_last_blocks": 1, "optimizer.low_rank": 0}
    text = command(*adapt(photos, "plain", changes | {"train.whiten": False}, "adapt:simclr"))
    assert "3 steps of 20 images" in text
    start, trained = (
        load_file(tmp_path / f"plain/encoders/{n}.safetensors") for n in ("untrained", "task-0")
    )
    moved = {name for name in start if (start[name] != trained[name]).any()}
    assert moved == {n for n in start if n.startswith("layer2.") and "running" not in n}

    command(*adapt(photos, "mapped", changes | {"train.whiten": True}, "adapt:simclr"))
    assert Run.open(tmp_path / "mapped").plan.strategy_name == "anchor"
    command(*adapt(photos, "chained", {"encoder.init_from": tmp_path / "plain"}))
    mapped, chained = (embedded(tmp_path / run, photos)[0] for run in ("mapped", "chained"))
    np.testing.assert_allclose(mapped, chained, atol=1e-5)


@pytest.mark.torch
@pytest.mark.parametrize("encoder", [{}, tiny.VIT, tiny.SWIN], ids=["resnet", "vit", "swin"])
def test_the_exported_lines_include_the_map(encoder, adapt, photos, command, tmp_path, monkeypatch):
    import torch

    monkeypatch.chdir(tmp_path)
    start, _ = write_run(tmp_path / "start", photos, encoder)
    command(*adapt(photos, changes={"encoder.init_from": start, "evaluation.methods": ""}))
    exec(export(tmp_path / "run", tmp_path / "w.safetensors", None), defined := {})
    views = [defined["preprocess"](Image.open(file)) for file in sorted(photos.rglob("*.png"))]
    with torch.no_grad():
        theirs = defined["model"](torch.stack(views))
    np.testing.assert_allclose(embedded(tmp_path / "run", photos)[0], theirs, atol=1e-4)
