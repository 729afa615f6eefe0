"""Folders as they really arrive. Every message's remedy is followed."""

import errno
import json
import random
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import streams
import tiny
from stored_runs import write_run
from streams import arrive, weights

from cssl_jax import main
from cssl_jax.runs.directory import Run
from cssl_jax.system import storage

pytestmark = pytest.mark.slow

WAITS = {"data.min_images": 10}


@pytest.fixture(scope="module")
def _two_days(tmp_path_factory, _own_directories_and_one_device):
    folder = tmp_path_factory.mktemp("days")
    arrive(folder / "inbox", "day1", "day2")
    assert main.main(streams.flags(folder, WAITS)) == 0
    return folder


@pytest.fixture
def inbox(_two_days, tmp_path):
    return shutil.copytree(_two_days, tmp_path, dirs_exist_ok=True) / "inbox"


@pytest.fixture
def flags(inbox, tmp_path):
    return streams.flags(tmp_path, WAITS)


def tasks(inbox):
    found = tiny.results(inbox.parent / "run")["tasks"]
    return [(task["name"], task["train_images"] + task["test_images"]) for task in found]


def choices(message):
    """Each as the flags to add to the command, and a command to run before it."""
    found = [([flag], []) for flag in re.findall(r"add (--\S+)", message)]
    return found + [
        ([], shlex.split(line)) for line in re.findall("cssl-jax (rollback .*)", message)
    ]


def test_a_half_copied_folder_waits_and_keeps_its_claim(inbox, flags, command):
    arrive(inbox, "day3", numbers=range(3))
    arrive(inbox, "day4", "day5")
    (part := inbox / "day4/cat/cat10.png.part").touch()
    text = command(*flags)
    assert "Waiting: day3. It has 6 images" in text and "remove day4/cat/cat10.png.part" in text
    waiting = json.loads(command("status", inbox.parent / "run", "--json"))["waiting"]
    assert sorted(waiting) == ["day3", "day4"]
    arrive(inbox, "day3", numbers=range(3, 10))
    part.unlink()
    assert "Waiting" not in command(*flags)
    assert tasks(inbox)[2:] == [("day5", 20), ("day3", 20), ("day4", 20)]


def test_a_first_folder_that_is_half_copied_is_no_failure(command, tmp_path):
    arrive(tmp_path / "inbox", "day1", numbers=range(3))
    assert "No task is ready yet" in command(*streams.flags(tmp_path, WAITS))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("choice", "expected"),
    [(0, [("day2", 20), ("day2 (2)", 6)]), (1, [("day2", 20)]), (2, [("day2", 26)])],
    ids=["train", "ignore", "roll back"],
)
def test_late_images(choice, expected, inbox, flags, command, refused):
    arrive(inbox, "day2", numbers=range(10, 13))
    before, message = tiny.contents(inbox.parent / "run"), refused(*flags)
    assert "day2 has 6 new images" in message and "dog/dog10.png" in message
    assert tiny.contents(inbox.parent / "run") == before
    more, first = choices(message)[choice]
    if first:
        command(*first)
    command(*flags, *more)
    command(*flags)  # The answer is remembered.
    assert tasks(inbox)[1:] == expected
    arrive(inbox, "day2", numbers=range(13, 14))
    assert "2 new images" in refused("train", f"--workdir={inbox.parent / 'run'}")


@pytest.mark.parametrize(
    ("choice", "names"), [(0, "day1 day2 day1b"), (1, "day1 day2"), (2, "day1 day1b day2")]
)
def test_a_new_folder_that_sorts_earlier(choice, names, inbox, flags, command, refused):
    arrive(inbox, "day1b")
    more, first = choices(refused(*flags))[choice]
    if first:
        command(*first)
    command(*flags, *more)
    command(*flags)
    assert [name for name, _ in tasks(inbox)] == names.split()


def test_folders_are_known_by_their_content(inbox, flags, command, tmp_path):
    calm = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-calm"))
    arrive(calm / "inbox", "day3")
    command(*streams.flags(calm, WAITS))

    (inbox / "done").mkdir()
    (inbox / "day1").rename(inbox / "done/day1")
    shutil.copytree(inbox / "day2", inbox / "day2 copy")
    (inbox / "day2").rename(inbox / "renamed")
    shutil.copytree(arrive(inbox, "day3") / "day3", inbox / "day3 copy")
    arrive(inbox, "scratch-1")
    (inbox / "day4.tar.gz").touch()
    (inbox / "day5").symlink_to(tmp_path / "nowhere")
    text = command(*flags, "--config.data.ignore=scratch*")
    for words in (
        "done. Its images are those of task 0",
        "day2 copy, renamed. Its images are those of task 1",
        "day3 copy. Its images are those of task 2",
        "scratch-1. data.ignore names it",
        "day4.tar.gz. It is a file",
        "day5. It is a link that leads nowhere",
    ):
        assert f"Passed over: {words}" in text
    # The moved tasks are still scored, on the same images and by the same labels.
    np.testing.assert_equal(tiny.outcome(tmp_path / "run"), tiny.outcome(calm / "run"))


def test_a_trained_folder_that_loses_images_is_scored_no_more(inbox, flags, command, tmp_path):
    (inbox / "day1/cat/cat0.png").unlink()
    arrive(inbox, "day3")
    assert "day1 has lost images" in command(*flags)
    last = tiny.results(tmp_path / "run")["evaluations"]["knn"]["accuracy"][2]
    assert [score is None for score in last] == [True, False, False]


def test_a_long_stream_scores_only_recent_tasks_unless_asked(inbox, flags, command, tmp_path):
    arrive(inbox, "day3", "day4")
    whole = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-whole"))
    command(*streams.flags(whole, WAITS))
    command(*flags, "--config.evaluation.recent_tasks=2")
    last = tiny.results(tmp_path / "run")["evaluations"]["knn"]["accuracy"][3]
    assert [score is None for score in last] == [True, True, False, False]
    command("evaluate", tmp_path / "run", "--config.evaluation.recent_tasks=0")
    assert tiny.results(tmp_path / "run") == tiny.results(whole / "run")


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


@pytest.mark.parametrize("seed", range(2))
def test_any_sequence_ends_in_a_finished_run(seed, photos, tmp_path, capsys, monkeypatch):
    inbox, run = arrive(tmp_path / "inbox", "day0"), tmp_path / "run"
    courier = Courier(seed, inbox, run)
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
        more = []
        for _ in range(4):
            status, message = call(*train, *more)
            if status != 2:
                break
            assert choices(message), message
            more, first = rng.choice(choices(message))
            assert not first or call(*first)[0] == 0
        assert status in (0, 3), message
        found = Run.open(run)
        assert found.is_finished() and call("status", run)[0] == 0
        assert all(np.isfinite(each).all() for each in weights(run, len(found.tasks) - 1).values())
        contents = [found.members(i)[0].content for i in range(len(found.tasks))]
        assert len(set(contents)) == len(contents)  # No folder was taken twice.


@pytest.mark.parametrize("to", ["start", 0])
def test_tasks_that_were_moved_are_taken_again_as_they_were(to, inbox, flags, command):
    expected = tiny.outcome(run := inbox.parent / "run")
    (inbox / "done").mkdir()
    for day in "day1", "day2":
        (inbox / day).rename(inbox / "done" / day)
    command("rollback", run, f"--to={to}")
    command(*flags)
    np.testing.assert_equal(tiny.outcome(run), expected)


def test_a_folder_that_was_taken_is_not_asked_about_again(inbox, flags, command, monkeypatch):
    arrive(inbox, "day1b")
    arrive(inbox, "day2", numbers=range(10, 13))
    tiny.interrupt(monkeypatch, streams.Trainer, "train", lambda *_: True)
    command(*flags, "--config.data.new_images=train", status=130)
    command(*flags)
    assert tasks(inbox)[2:] == [("day1b", 20), ("day2 (2)", 6)]
    expected = tiny.outcome(run := inbox.parent / "run")
    command("rollback", run, "--to=1")
    command(*flags, "--config.data.new_images=ignore")
    np.testing.assert_equal(tiny.outcome(run), expected)

    command("rollback", run, "--to=0")
    shutil.rmtree(inbox / "day1b")
    assert "Left out, as the images are gone: day1b." in command(*flags)
    assert tasks(inbox) == [("day1", 20), ("day2", 26)]


def test_late_images_in_a_renamed_folder_can_be_trained_with_it(inbox, flags, command, refused):
    (arrive(inbox, "day2", numbers=range(10, 13)) / "day2").rename(inbox / "renamed")
    command(*choices(refused(*flags))[2][1])
    command(*flags)
    assert tasks(inbox) == [("day1", 20), ("renamed", 26)]


def test_files_that_become_readable_are_late_images(inbox, flags, command, refused, monkeypatch):
    arrive(inbox, "day3", numbers=range(11))
    opening = Path.open

    def denying(file, *arguments, **named):  # Root could read them whatever their mode.
        if file.name.endswith("10.png"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return opening(file, *arguments, **named)

    flags += ["--config.data.unreadable=skip"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", denying)
        assert "cat10.png: Permission denied" in command(*flags)
    message = refused(*flags)
    assert "day3 has 2 new images" in message and len(choices(message)) == 3
    command(*flags, *choices(message)[0][0])
    assert tasks(inbox)[2:] == [("day3", 20), ("day3 (2)", 2)]


def test_one_late_image_is_named_even_if_it_is_held_out(inbox, flags, capsys):
    messages = []
    for place in range(10):  # Its place among its class's files decides whether it is held out.
        late = inbox / f"day1/cat/cat{place}b.png"
        late.write_bytes((inbox / "day1/cat/cat0.png").read_bytes() + b"0")
        main.main(flags)
        messages.append(capsys.readouterr().err)
        assert f"cat/{late.name}." in messages[-1]
        late.unlink()
    for words in "day1 has 1 new image beside", "day1. All that is new is in the test set":
        assert words in "".join(messages)
