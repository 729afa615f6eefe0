"""Folders as they really arrive: the policy on its own, and then whole runs."""

import dataclasses
import errno
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import streams
import tiny
from pictures import read
from stored_runs import write_run
from streams import arrive, weights

from cssl_jax import main
from cssl_jax.data.dataset import Deliveries
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import NothingYetError
from cssl_jax.runs import stream
from cssl_jax.runs.run import Run
from cssl_jax.runs.stream import Available, History, Member
from cssl_jax.system import storage

# A folder is a word with a letter for each image. Capitals are test images.
TWO_DAYS = {"day1": "abcD", "day2": "efgH"}


def arranged(inbox, history, waiting=None, **settings):
    """Each task's letters, and the history once they have all been begun."""
    folders = {
        name: [Available(c, c.isupper(), f"inbox/{name}/{c}.png") for c in letters]
        for name, letters in inbox.items()
    }
    found = Deliveries(waiting or {})
    tasks, deliveries, _ = stream.arrange(folders, found, history, DataSettings(**settings))
    members = {i: [Member(c, 0, test) for c, test, *_ in t.images] for i, t in enumerate(tasks)}
    names = [task.name for task in tasks]
    after = History(names, (), members | history.members, deliveries, {}, history.trains_weights)
    return [(task.name, "".join(image.content for image in task.images)) for task in tasks], after


def rolled_back(history, kept):
    pending = {name: history.members[i] for i, name in enumerate(history.tasks) if i >= kept}
    members = {i: own for i, own in history.members.items() if i < kept}
    return dataclasses.replace(
        history, tasks=history.tasks[:kept], members=members, pending=pending
    )


@pytest.fixture
def history():
    return arranged(TWO_DAYS, History())[1]


def test_a_half_copied_folder_waits_and_keeps_its_claim(history):
    inbox = TWO_DAYS | {"day3": "ij", "day5": "qrsT"}
    _, history = arranged(inbox, history, {"day4": "It is still arriving."}, min_images=4)
    assert sorted(history.earlier.waiting) == ["day3", "day4"]
    tasks, history = arranged(inbox | {"day3": "ijkL", "day4": "mnoP"}, history, min_images=4)
    assert tasks[2:] == [("day5", "qrsT"), ("day3", "ijkL"), ("day4", "mnoP")]
    assert not history.earlier.waiting


@pytest.mark.parametrize(
    ("change", "trained", "again"),
    [
        ({"day2": "efgHxY"}, ("day2 (2)", "xY"), ["efgHxY"]),
        ({"day1b": "xyZ"}, ("day1b", "xyZ"), ["xyZ", "efgH"]),
    ],
)
def test_whatever_is_new_is_the_next_task_unless_it_is_declined(change, trained, again, history):
    inbox, old = TWO_DAYS | change, list(TWO_DAYS.items())
    for settings, expected in ({}, [*old, trained]), ({"new_images": "ignore"}, old):
        tasks, after = arranged(inbox, history, **settings)
        assert tasks == expected == arranged(inbox, after)[0]
        later, _ = arranged(inbox | {"day2": inbox["day2"] + "w"}, after)
        assert later[:-1] == expected and later[-1][1] == "w"
    assert [letters for _, letters in arranged(inbox, rolled_back(history, 1))[0][1:]] == again


def test_no_image_is_learned_from_twice_but_a_test_set_may_be_shared(history):
    assert arranged(TWO_DAYS | {"day3": "aijkD"}, history)[0][2:] == [("day3", "ijkD")]


@pytest.mark.parametrize("trains_weights", [False, True])
def test_a_few_late_images_wait_only_where_weights_train(trains_weights, history):
    history = dataclasses.replace(history, trains_weights=trains_weights)
    tasks, after = arranged(TWO_DAYS | {"day1": "abcDx"}, history, min_images=3)
    assert (len(tasks), [*after.earlier.waiting]) == ((2, ["day1"]) if trains_weights else (3, []))


def test_folders_are_known_by_their_content(history):
    inbox = {"done": "abcD", "renamed": "Hgfe", "day2 copy": "efgH"}
    tasks, after = arranged(inbox | {"day3": "ijK", "day3 copy": "ijK"}, history)
    assert tasks == [*TWO_DAYS.items(), ("day3", "ijK")]
    whose = {name: why[-2] for name, why in after.earlier.passed_over.items()}
    assert whose == {"done": "0", "renamed": "1", "day2 copy": "1", "day3 copy": "2"}


def test_a_task_without_stored_members_is_the_folder_of_its_name():
    tasks, _ = arranged({"day2": "efgH", "day3": "ijK"}, History(["day1", "day2"]))
    assert tasks == [("day1", ""), ("day2", "efgH"), ("day3", "ijK")]


def test_a_task_that_loses_an_image_is_empty(history):
    assert arranged(TWO_DAYS | {"day1": "bcD"}, history)[0] == [("day1", ""), ("day2", "efgH")]


@pytest.mark.parametrize(("left", "kept"), [("bcD", "bcD"), ("abc", "abc"), ("D", "")])
def test_a_growing_folders_task_goes_on_with_the_rest(left, kept, history):
    history = dataclasses.replace(history, keeps_rest=True)
    assert arranged(TWO_DAYS | {"day1": left}, history)[0] == [("day1", kept), ("day2", "efgH")]


def test_a_late_test_image_is_named_and_is_no_task(history):
    tasks, after = arranged(TWO_DAYS | {"day1": "abcDX"}, history)
    assert dict(tasks) == TWO_DAYS and "X.png" in after.earlier.passed_over["day1"]


@pytest.mark.parametrize("kept", [0, 1])
def test_tasks_that_were_moved_are_taken_again_as_they_were(kept, history):
    assert arranged({"done": "HgfeDcba"}, rolled_back(history, kept))[0] == [*TWO_DAYS.items()]


@pytest.mark.parametrize("answer", ["ask", "ignore"])
def test_a_folder_that_was_taken_is_taken_again_after_a_rollback(answer, history):
    inbox = TWO_DAYS | {"day1b": "ijK", "day2": "efgHxY"}
    tasks, history = arranged(inbox, history)
    assert tasks[2:] == [("day1b", "ijK"), ("day2 (2)", "xY")]
    assert arranged(inbox, rolled_back(history, 2), new_images=answer)[0] == tasks
    del inbox["day1b"]
    assert arranged(inbox, rolled_back(history, 1))[0] == [("day1", "abcD"), ("day2", "efgHxY")]


def test_a_pending_task_whose_images_are_gone_is_named(history):
    tasks, _, notes = stream.arrange({}, Deliveries(), rolled_back(history, 1), DataSettings())
    assert len(tasks) == 1 and "day2" in notes[-1]


def test_late_images_in_a_renamed_folder_can_be_trained_with_it(history):
    inbox = {"day1": "abcD", "renamed": "efgHxY"}
    assert arranged(inbox, history)[0][2:] == [("renamed", "xY")]
    assert arranged(inbox, rolled_back(history, 1))[0] == list(inbox.items())


def test_what_is_no_task_is_set_aside_with_its_reason(tmp_path):
    arrive(tmp_path, "day1", "day2", "scratch-1", numbers=range(2))
    for name in "day2/dog/2.png.part", "day3.tar.gz":
        (tmp_path / name).touch()
    (tmp_path / "day4").symlink_to("nowhere")
    data = read(tmp_path, History(), ignore=("scratch*",))
    reasons = data.deliveries.waiting | data.deliveries.passed_over
    causes = {"day2": "2.png.part", "day3.tar.gz": "unpack", "day4": "link", "scratch-1": "ignore"}
    assert data.domain_names == ("day1",) and reasons.keys() == causes.keys()
    assert all(cause in reasons[name] for name, cause in causes.items())
    with pytest.raises(NothingYetError):
        read(tmp_path, History(), min_images=5)


def test_files_that_become_readable_are_late_images(tmp_path, monkeypatch):
    arrive(tmp_path, "day1", numbers=range(11))
    opening = Path.open

    def denying(file, *arguments, **named):  # Root could read them whatever their mode.
        if file.name.endswith("10.png"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return opening(file, *arguments, **named)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", denying)
        data = read(tmp_path, History())
    assert "cat10.png: Permission denied" in data.faults[0]
    history = History(data.domain_names, data.classes, {0: stream.members(data, np.arange(20))})
    assert np.bincount(read(tmp_path, history).domains).tolist() == [20, 2]


def test_a_first_folder_that_is_half_copied_is_no_failure(command, tmp_path):
    arrive(tmp_path / "inbox", "day1", numbers=range(3))
    assert "No task is ready yet" in command(*streams.flags(tmp_path, {"data.min_images": 10}))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_run_follows_its_inbox(command, tmp_path):
    inbox, run = arrive(tmp_path / "inbox", "day1", "day2"), tmp_path / "run"
    command(*(flags := streams.flags(tmp_path, {"data.min_images": 10})))
    expected, whole = tiny.outcome(run), tiny.results(run)

    def is_scored():
        last = tiny.results(run)["evaluations"]["knn"]["accuracy"][-1]
        return [score is not None for score in last]

    # A task that has moved is trained and scored on the same images, by the same labels.
    (inbox / "done").mkdir()
    (inbox / "day1").rename(inbox / "done/day1")
    command("rollback", run, "--to=start")
    command(*flags, "--config.evaluation.recent_tasks=1")
    assert is_scored() == [False, True]
    command("evaluate", run, "--config.evaluation.recent_tasks=0")
    assert tiny.results(run)["evaluations"] == whole["evaluations"]
    np.testing.assert_equal(tiny.outcome(run), expected)

    arrive(inbox, "day2", numbers=range(10, 15))
    arrive(inbox, "day3", numbers=range(3))
    (inbox / "done/day1/cat/cat0.png").unlink()
    command(*flags)
    late = tiny.results(run)["tasks"][2]
    assert (late["name"], late["train_images"] + late["test_images"]) == ("day2 (2)", 10)
    assert is_scored()[:2] == [False, True]
    assert list(json.loads(command("status", run, "--json"))["waiting"]) == ["day3"]
    arrive(inbox, "day2", numbers=range(15, 16))
    command("train", f"--workdir={run}")  # Two images are too few to train weights on.
    assert {*json.loads(command("status", run, "--json"))["waiting"]} == {"day2", "day3"}


class Courier:
    """Does to an inbox, and to its run, what people and machines do."""

    def __init__(self, seed, inbox, run):
        self.rng, self.inbox, self.run, self.count = random.Random(seed), inbox, run, 0

    def _next(self):
        self.count += 1
        return self.count

    def _folder(self):
        found = [each for each in sorted(self.inbox.iterdir()) if each.is_dir()]
        return self.rng.choice(found) if found else self.deliver()

    def deliver(self, numbers=range(6), name="day"):
        return arrive(self.inbox, day := f"{name}{self._next()}", numbers=numbers) / day

    def deliver_half(self):
        self.deliver(range(3))

    def deliver_unfinished(self):
        (self.deliver() / "cat/last.png.part").touch()

    def deliver_early(self):
        self.deliver(name="a\x1b[31m\n")

    def add_late(self):
        arrive(self.inbox, self._folder().name, numbers=range(n := 10 * self._next(), n + 3))

    def finish_copying(self):
        for file in self.inbox.rglob("*.part"):
            file.unlink()

    def move_to_done(self):
        if (folder := self._folder()).name != "done":
            (self.inbox / "done").mkdir(exist_ok=True)
            folder.rename(self.inbox / "done" / f"{folder.name}-{self._next()}")

    def copy(self):
        shutil.copytree(folder := self._folder(), f"{folder} copy {self._next()}")

    def rename(self):
        self._folder().rename(self.inbox / f"{self.rng.choice('az')}{self._next()}")

    def delete(self):
        shutil.rmtree(self._folder())

    def delete_one(self):
        for file in sorted(self._folder().rglob("*.png"))[:1]:
            file.unlink()

    def litter(self):
        (self.inbox / f"{self._next()}.tar.gz").touch()
        (self.inbox / f"link{self.count}").symlink_to("nowhere")

    def damage(self):
        for folder in sorted(self.run.glob("checkpoints/[0-9]*"), key=lambda f: len(f.name))[-1:]:
            for file in folder.glob("state/_METADATA"):
                file.write_text("{")

    def cut_results(self):
        (self.run / "results.json").write_text('{"format_version": 1, "tas')


@pytest.mark.slow
def test_any_sequence_ends_in_a_finished_run(photos, tmp_path, capsys, monkeypatch):
    inbox, run = arrive(tmp_path / "inbox", "day0"), tmp_path / "run"
    courier = Courier(0, inbox, run)
    rng, events = courier.rng, [name for name in vars(Courier) if not name.startswith("_")]
    start, _ = write_run(tmp_path / "start", photos, {"data.image_size": 8})
    keys = {"data.path": inbox, "encoder.init_from": start, "train.batch_size": 8}
    keys |= {"evaluation.methods": "knn", "evaluation.report": False, "checkpoint.every_steps": 1}
    train = ["--config=adapt_stream", f"--workdir={run}"]
    train += [f"--config.{key}={value}" for key, value in keys.items()]

    def call(*arguments, is_killed=False):
        """A kill comes in place of any one write or move."""
        left = [rng.randrange(14) if is_killed else -1]

        def is_due(*_):
            left[0] -= 1
            return left[0] == -1

        with monkeypatch.context() as patch:
            tiny.interrupt(patch, storage, "write_bytes", is_due)
            tiny.interrupt(patch, storage, "move", is_due)
            status = main.main([*map(str, arguments)])
        output = capsys.readouterr()
        assert "\x1b" not in output.err + output.out
        return status, output.err

    assert call(*train)[0] == 0
    for _ in range(12):
        for event in rng.choices(events + ["deliver"] * 3, k=2):
            getattr(courier, event)()
        if rng.random() < 0.3:
            to = rng.choice(["start", *range(Run.open(run).trained_stages())][-4:])
            skip = rng.choice([[], ["--skip"]])
            assert call("rollback", run, f"--to={to}", *skip, is_killed=rng.random() < 0.5)[0] != 2
            courier.deliver()
        if rng.random() < 0.4:
            call(*train, is_killed=True)
            continue
        status, message = call(*train)
        assert status in (0, 3), message
        found = Run.open(run)
        assert found.is_finished() and call("status", run)[0] == 0
        assert all(np.isfinite(each).all() for each in weights(run, len(found.tasks) - 1).values())
        contents = [found.members(i)[0].content for i in range(len(found.tasks))]
        assert len(set(contents)) == len(contents)  # No folder was taken twice.
