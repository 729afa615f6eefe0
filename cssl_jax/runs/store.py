"""A run's files, which docs/reference.md lists. Reading them needs neither JAX nor a method."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, Self

from cssl_jax.data.scenarios import Scenario
from cssl_jax.errors import UserError, printable, quoted, some
from cssl_jax.evaluation.results import Results
from cssl_jax.runs import migrations, stream
from cssl_jax.system import formats, hosts, locks, storage
from cssl_jax.system.formats import ENCODERS, TaskRecord, Verdict, weights_name
from cssl_jax.system.storage import SharedFolder
from cssl_jax.training import positions

log = logging.getLogger(__name__)


@dataclasses.dataclass
class History:
    """`history.json`: what was decided about the tasks. Unlike the scores it cannot be rebuilt.

    It counts stages from 0. A stage is a task, unless a run learns all its tasks at once.
    """

    verdicts: dict[int, Verdict] = dataclasses.field(default_factory=dict)
    changes: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)  # Keys, from then.
    skipped: list[int] = dataclasses.field(default_factory=list)
    rollbacks: list[formats.Rollback] = dataclasses.field(default_factory=list)
    # Of a stream: why some folders are no tasks, and the images that the user has declined.
    waiting: dict[str, str] = dataclasses.field(default_factory=dict)
    passed_over: dict[str, str] = dataclasses.field(default_factory=dict)
    declined: list[str] = dataclasses.field(default_factory=list)

    def fraction(self, stage: int) -> float:
        """How much of a stage's change was kept."""
        return self.verdicts[stage]["fraction"] if stage in self.verdicts else 1.0

    def kept(self, stages: int) -> list[int]:
        """Those of the first `stages` that changed the encoder."""
        return [stage for stage in range(stages) if self.fraction(stage)]

    def last_kept(self, stages: int) -> int:
        return max(self.kept(stages), default=-1)

    def changes_before(self, stage: int | None = None) -> dict[str, Any]:
        """The latest value of each key that was changed, in all stages or in the earlier ones."""
        chosen = [own for i, own in sorted(self.changes.items()) if stage is None or i < stage]
        return {key: value for own in chosen for key, value in own.items()}

    @property
    def unfinished_rollback(self) -> formats.Rollback | None:
        return next((each for each in self.rollbacks if not each["is_done"]), None)


@dataclasses.dataclass(frozen=True)
class RunStore:
    """It reads the config, tasks and history once. A run of any format looks like today's."""

    files: SharedFolder

    @classmethod
    def find(cls, path: Path) -> Self | None:
        files = SharedFolder(path)
        return cls(migrations.view(files)) if files.has(formats.CONFIG) else None

    @classmethod
    def open(cls, path: Path) -> Self:
        if run := cls.find(path):
            return run
        raise UserError(
            f"{printable(path)} is not a run: it has no config.json. Give a run's --workdir."
        )

    @classmethod
    @contextlib.contextmanager
    def lock(cls, path: Path) -> Iterator[None]:
        """Keeps other writers out. It first migrates the run, and finishes a stopped rollback."""
        with contextlib.ExitStack() as held:
            hosts.from_first(lambda: held.enter_context(locks.lock(path)))
            migrations.migrate(SharedFolder(path))
            if run := cls.find(path):
                run._finish_rollback()
            yield

    def settled(self) -> Self:
        """The run as a writer will find it."""
        if not (self.history.unfinished_rollback or isinstance(self.files, migrations.View)):
            return self
        with self.lock(self.path):
            return self.open(self.path)

    @staticmethod
    def check_free(path: Path) -> None:
        """Refuses a place where a new run would overwrite something."""
        if hosts.from_first(path.is_file):
            raise UserError(f"{printable(path)} is a file. Give a directory as --workdir.")
        if taken := [name for name in SharedFolder(path).names("") if name in formats.RUN_CONTENTS]:
            raise UserError(
                f"{printable(path)} is not a run, and its {some(taken)} would be overwritten. "
                "Choose another --workdir."
            )

    @classmethod
    def create(cls, path: Path, record: dict[str, Any]) -> Self:
        """A run with this `config.json`, in place of any that has no training to keep."""
        files = SharedFolder(path)
        for name in formats.RESULTS, *formats.OUTPUTS:
            files.remove(name)
        return cls(files).with_record(record)

    def with_record(self, record: dict[str, Any]) -> Self:
        self._write_json(formats.CONFIG, record)
        return self.open(self.path)

    def with_tasks(
        self, origin: str, classes: Sequence[str], tasks: list[TaskRecord], stages: list[list[int]]
    ) -> Self:
        record = {"origin": origin, "classes": classes, "tasks": tasks, "stages": stages}
        self._write_json(formats.TASKS, record)
        return self.open(self.path)

    @property
    def path(self) -> Path:
        return self.files.path

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        """`config.json`: the `config`, its `own_methods`, and the keys `kept` as stored."""
        return self.files.read_json(formats.CONFIG)

    @functools.cached_property
    def _task_file(self) -> dict[str, Any]:
        return self.files.read_json(formats.TASKS)

    @property
    def tasks(self) -> list[TaskRecord]:
        return self._task_file["tasks"]

    @property
    def stages(self) -> list[list[int]]:
        """The tasks that are learned together, in turn."""
        return self._task_file["stages"]

    @property
    def classes(self) -> list[str]:
        return self._task_file["classes"]

    @property
    def origin(self) -> str:
        """The data, in words."""
        return self._task_file["origin"]

    @property
    def is_stream(self) -> bool:
        return self.record["config"]["scenario"]["kind"] == "stream"

    @property
    def is_open_ended(self) -> bool:
        return Scenario(**self.record["config"]["scenario"]).is_open_ended

    @property
    def is_guarded(self) -> bool:
        keys = {f"guard.{key}": v for key, v in self.record["config"].get("guard", {}).items()}
        keys |= self.history.changes_before()
        mode = keys.get("guard.mode", "auto")
        return mode == "on" or (mode == "auto" and bool(keys.get("guard.path")))

    @property
    def trained_images(self) -> int:
        kept = (i for stage in self.history.kept(len(self.stages)) for i in self.stages[stage])
        return sum(self.tasks[i]["train_images"] for i in kept)

    def stage_name(self, stage: int) -> str:
        if len(self.tasks) == 1 and not self.is_stream:
            data = self.record["config"]["data"]
            return PurePath(data["path"]).name or data["name"]
        return some([self.tasks[i]["name"] for i in self.stages[stage]], 3)

    def members(self, task: int) -> list[stream.Member]:
        """An open-ended run's task's images, or another's training images, if they were stored."""
        name = _members_name(self.tasks[task])
        stored = self.files.read_json(name) if self.files.has(name) else {"images": []}
        fields = (line.rsplit(" ", 2) for line in stored["images"])
        hashes = (stored.get(key) or itertools.repeat(0) for key in ("groups", "pictures"))
        return [
            stream.Member(content, int(label), is_test == "1", *more)
            for (content, label, is_test), *more in zip(fields, *hashes, strict=False)
        ]

    def write_members(self, task: TaskRecord, members: Sequence[stream.Member]) -> None:
        if members and not self.files.has(_members_name(task)):
            lines = [f"{each.content} {each.label} {each.is_test:d}" for each in members]
            groups, pictures = zip(*((each.group, each.picture) for each in members), strict=True)
            stored = {
                "images": lines,
                "groups": groups if any(groups) else (),
                "pictures": pictures,
            }
            self._write_json(_members_name(task), stored)

    @functools.cached_property
    def history(self) -> History:
        stored = self.files.read_json(formats.HISTORY) if self.files.has(formats.HISTORY) else {}
        for key in "verdicts", "changes":
            stored[key] = {int(stage): value for stage, value in stored.get(key, {}).items()}
        return History(**{key: stored[key] for key in formats.HISTORY_KEYS if key in stored})

    def write_history(self) -> None:
        content = {key: getattr(self.history, key) for key in formats.HISTORY_KEYS}
        if any(content.values()) or self.files.has(formats.HISTORY):
            self._write_json(formats.HISTORY, content)

    def results(self) -> Results:
        """Scores can be computed again from the encoders, so the file may be gone or damaged."""
        results = Results()
        try:
            if self.files.has(formats.RESULTS):
                results = Results(self.files.read_json(formats.RESULTS))
        except storage.DamagedError:
            log.warning("%s is damaged. `train` scores the run again.", self.path / formats.RESULTS)
        results.set_tasks(self.tasks)
        return results

    def write_results(self, results: Results) -> None:
        self.files.remove(formats.REPORT)  # It shows the results so far.
        results.set_history(self.history.verdicts, self.history.changes)
        self._write_json(formats.RESULTS, results.content)

    def logged(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        has_log = self.files.has(formats.METRICS)
        return storage.from_json_lines(self.files.read(formats.METRICS)) if has_log else []

    def provenance(self) -> dict[str, Any]:
        """Its `entries`, and the `start` record of any pretrained model."""
        stored = (
            self.files.read_json(formats.PROVENANCE) if self.files.has(formats.PROVENANCE) else {}
        )
        return {"entries": []} | stored

    def pretrained_record(self) -> formats.StartRecord | None:
        with contextlib.suppress(storage.DamagedError):
            return self.provenance().get("start")
        return None

    def write_pretrained_record(self, record: formats.StartRecord) -> None:
        self._write_json(formats.PROVENANCE, self.provenance() | {"start": record})

    def write_environment(self, environment: dict[str, Any], run_step: int) -> None:
        """Adds an entry for the training from `run_step` on, unless the last entry still holds."""
        stored = self.provenance()
        if not any(environment.items() <= last.items() for last in stored["entries"][-1:]):
            stored["entries"].append({"from_step": run_step, "time": _now(), **environment})
        self._write_json(formats.PROVENANCE, stored)  # Always, since the hosts may differ.

    def positions(self) -> list[positions.Position]:
        found = hosts.from_first(lambda: positions.positions(self.path / formats.CHECKPOINTS))
        return [positions.Position(*at) for at in found]

    @property
    def encoder_tasks(self) -> list[int | None]:
        """The task under which each encoder is stored: the first, then one for each stage."""
        return [None, *(stage[-1] for stage in self.stages)]

    @property
    def encoder_names(self) -> list[str]:
        """The words for each of those."""
        is_pretrained = self.record["config"]["encoder"]["init_from"]
        after = ["trained jointly" if s[1:] else f"after task {s[0]}" for s in self.stages]
        return ["pretrained" if is_pretrained else "untrained", *after]

    def has_encoder(self, task: int | None, folder: str = ENCODERS) -> bool:
        return self.files.has(f"{folder}/{weights_name(task)}")

    def has_training(self) -> bool:
        """Whether starting again would lose training, or the scores of a run that has none."""
        if hosts.from_first(lambda: positions.numbers(self.path / formats.CHECKPOINTS)):
            return True
        if any(name.startswith("task-") for name in self.files.names(ENCODERS)):
            return True
        only_scores = not self.record["config"]["train"]["epochs"] and self.has_encoder(None)
        return only_scores or bool(self.history.rollbacks)

    def stage_classes(self, stage: int) -> list[int]:
        return sorted({c for i in self.stages[stage] for c in self.tasks[i]["classes"]})

    def is_finished(self) -> bool:
        """Whether every task is learned. Scores may still be missing."""
        return self.has_encoder(self.encoder_tasks[-1])

    def trained_stages(self) -> int:
        """Up to the last stored encoder. Earlier ones may have been deleted."""
        stored, tasks = self.files.names(ENCODERS), enumerate(self.encoder_tasks)
        count = max((n for n, task in tasks if weights_name(task) in stored), default=0)
        rollback = self.history.unfinished_rollback
        return min(count, rollback["kept"]) if rollback else count

    def begun_stages(self) -> int:
        """Their tasks and keys are fixed."""
        begun = [*(at.task for at in self.positions()), *self.history.skipped]
        return max(self.trained_stages(), 1 + max(begun, default=-1))

    def current_task(self) -> int | None:
        """The task whose file has the current encoder. A task that was not kept stores a copy."""
        trained = self.trained_stages()
        same = self.encoder_tasks[self.history.last_kept(trained) + 1 : trained + 1]
        return next(filter(self.has_encoder, same), same[0])

    def current_words(self) -> str:
        kept = self.history.last_kept(self.trained_stages())
        name = self.encoder_names[kept + 1]
        return f"The current encoder is the {f'{name} one' if kept < 0 else f'one {name}'}."

    def forget_from(self, stage: int, results: Results) -> None:
        """Removes the encoders, verdicts and scores of the stages that are to be learned again."""
        history = self.history
        history.verdicts = {i: verdict for i, verdict in history.verdicts.items() if i < stage}
        self.write_history()
        stored = [task for task in self.encoder_tasks[stage + 1 :] if self.has_encoder(task)]
        for task in reversed(stored):
            self.files.remove(f"{ENCODERS}/{weights_name(task)}")
        if stored or results.rows > stage:
            results.forget_from(stage, self.stages)
            self.write_results(results)

    def rollback_command(self, kept: int) -> str:
        to = self.encoder_tasks[kept] if kept else "start"
        return f"cssl-jax rollback {quoted(self.path)} --to={to}"

    def rollback_folders(self) -> list[str]:
        count = len(self.history.rollbacks)
        return [f"{formats.SET_ASIDE}/rollback-{n + 1}" for n in range(count)]

    def roll_back(self, kept: int, skip: bool = False) -> list[int]:
        """Keeps the first `kept` stages of a locked run, and returns those that are set aside.

        The intention is stored first, and each later step can be repeated. So whoever next holds
        the lock finishes a rollback that was killed.
        """
        history = self.history
        fingerprints = [self.tasks[stage[-1]]["fingerprint"] for stage in self.stages]
        later = [*range(kept, self.begun_stages())]
        if not later and history.rollbacks:  # The user thinks again about skipping them.
            before = history.rollbacks[-1]["fingerprints"]
            later = [i for i in range(kept, len(fingerprints)) if fingerprints[i] in before]
        history.skipped = [stage for stage in history.skipped if stage < kept] + later * skip
        aside = [fingerprints[stage] for stage in later]
        history.rollbacks.append(
            {"kept": kept, "fingerprints": aside, "time": _now(), "is_done": False}
        )
        self.write_history()
        self._finish_rollback()
        return later

    def _finish_rollback(self) -> None:
        if not (rollback := self.history.unfinished_rollback):
            return
        kept, files, aside = rollback["kept"], self.files, self.rollback_folders()[-1]
        for name in (
            formats.CONFIG,
            formats.TASKS,
            formats.RESULTS,
            formats.METRICS,
            formats.HISTORY,
        ):
            if files.has(name) and not files.has(f"{aside}/{name}"):
                files.write(f"{aside}/{name}", files.read(name))
        last = max((at.number for at in self.positions() if at.task < kept), default=-1)
        numbers = (name for name in files.names(formats.CHECKPOINTS) if name.isdecimal())
        later = [f"{formats.CHECKPOINTS}/{number}" for number in numbers if int(number) > last]
        for folder in formats.TASK_FOLDERS:
            later += [f"{folder}/{weights_name(stage[-1])}" for stage in self.stages[kept:]]
        for name in filter(files.has, [*later, formats.REPORT]):
            files.move(name, f"{aside}/{name}")
        self.forget_from(kept, self.results())
        rollback["is_done"] = True
        self.write_history()

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        """Only if it changes, so that a finished run may lie on a read-only disk."""
        with contextlib.suppress(storage.DamagedError):
            stored = self.files.read_json(name) if self.files.has(name) else None
            if hosts.from_first(lambda: stored == json.loads(json.dumps(content))):
                return
        self.files.write(name, storage.to_json(content))


def _members_name(task: TaskRecord) -> str:
    return f"{formats.MEMBERS}/{task['fingerprint']}.json"


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
