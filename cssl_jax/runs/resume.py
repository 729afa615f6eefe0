"""Whether a config and its data may start, resume or continue the run in a directory."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cssl_jax.config import keys
from cssl_jax.config.plan import Plan, changed, to_plan
from cssl_jax.config.schema import Config
from cssl_jax.data import readers
from cssl_jax.data.dataset import Dataset, Deliveries
from cssl_jax.data.scenarios import Data, Task
from cssl_jax.errors import UserError, number_of, printable, quoted
from cssl_jax.evaluation.results import agreeing
from cssl_jax.models.pretrained import filled_in
from cssl_jax.runs import stream
from cssl_jax.runs.run import Run, record_of
from cssl_jax.system import hosts, paths
from cssl_jax.system.formats import TaskRecord

log = logging.getLogger(__name__)

_PER_HOST = (".path", ".cache_dir", ".cache_gb", ".workers")


def check_hosts(config: Config) -> None:
    """First of all: with different configs, the hosts would not even ask the same questions."""
    values = {key: value for key, value in config.flat().items() if not key.endswith(_PER_HOST)}
    hosts.require_same(values, "config")


def check(path: Path, config: Config) -> tuple[Config, Run | None]:
    """The run at `path`, if it has training to keep, and the config with what that has settled."""
    run, precision = Run.find(path), config.train.applied_precision
    if not run:
        Run.check_free(path)
    if not (run and run.has_training()):
        return changed(config, {"train.precision": precision}), None
    stored = run.plan
    if config.train.precision == "auto" and precision != stored.train.precision:
        precision = stored.train.applied_precision
        log.info("The run resumes in %s, as it began.", precision)
    encoder, data = config.encoder.completed(stored.encoder), filled_in(config.data, stored.data)
    plan, kept = to_plan(config, encoder=encoder, data=data), run.record.get("kept", ())
    if f"not {plan.strategy_name}" in kept:  # A default that has changed since.
        log.info("The run keeps the strategy %s, with which it began.", stored.strategy_name)
        plan = to_plan(plan, strategy=stored.strategy, strategy_name=stored.strategy_name)
    settled: dict[str, object] = {"train.precision": precision}
    settled["data.pixel_range"] = data.pixel_range or stored.data.pixel_range
    if plan.method_names == stored.method_names:  # A key that a config cannot set is a constant.
        given = plan.flat()
        settled |= {k: v for k, v in stored.flat().items() if k in kept or k not in given}
    plan = changed(plan, settled)
    if not keys.differences(run.plans(stored)[-1], plan):  # It knows of the later changes.
        plan = changed(plan, {key: old for key, (old, _) in keys.differences(stored, plan).items()})
    _require_same_keys(run, plan)
    return plan, run.settled()


def load_data(config: Config, run: Run | None) -> Data:
    """The data in their tasks. Those of a stream follow the tasks that the `run` has begun."""
    return _load(config, _history(run) if run and run.is_open_ended else stream.History())


def prepare(path: Path, plan: Plan, data: Data) -> Run:
    """Makes the locked `path` the run of `plan`, with any training or scores that still apply."""
    found, run = _records(data), Run.find(path)  # Read again: it may have changed before the lock.
    hosts.require_same(found, "data")
    started = run and run.has_encoder(None) and not keys.differences(run.plan, plan)
    if run and (run.has_training() or (started and run.tasks == found)):
        _require_same_keys(run, plan)
        if run.is_open_ended:
            run = _with_corrected_labels(run, data.dataset, found)
            found = _extended(run, plan, data.dataset, found)
        else:
            _refuse(_difference(run.tasks, found), run, data.dataset)
        run = _with_tasks(run, data, found)
        # The run's first evaluations keep their claim to the names `linear` and `knn`.
        record = record_of(to_plan(plan, evaluation=run.plan.evaluation))
        is_other = record != record_of(run.plan)
        if hosts.from_first(lambda: is_other):  # Their paths may differ.
            run = run.with_record(run.record | record)
    else:
        run = _with_tasks(Run.create(path, record_of(plan)), data, found)
        run.write_results(run.results())
    history, left = run.history, data.dataset.deliveries
    history.waiting, history.passed_over = dict(left.waiting), dict(left.passed_over)
    history.declined = list(left.declined)
    run.write_history()
    return run


def own_data(run: Run, plan: Plan) -> Data:
    """The run's data at `plan.data.path`, with the validation images that `plan` asks for.

    An open-ended run's task is empty where it is gone, or has changed before its training ended.
    """
    dataset, tasks = _stored_tasks(run, plan)
    as_trained = plan.scenario.tasks(dataset, plan.seed, run.plan.evaluation.validation)
    found, fixed = _records(Data(dataset, as_trained)), None
    if plan.scenario.is_open_ended:
        fixed = sum(map(len, run.stages[: run.trained_stages()]))
        found = _with_the_gone(run.tasks, found, fixed)
    _refuse(_difference(run.tasks[:fixed], found[:fixed]), run, dataset)
    none, compared = np.zeros(0, int), zip(tasks, run.tasks, found, strict=False)
    tasks = [t if old == new else Task(t.name, none, none, none) for t, old, new in compared]
    return Data(dataset, tasks)


def with_current_labels(run: Run, plan: Plan) -> Run:
    """A locked stream, after it has taken any labels that the user has corrected."""
    data = None
    with contextlib.suppress(UserError):  # Stored scores need no data.
        data = _stored_tasks(run, to_plan(plan, evaluation=run.plan.evaluation))
    found = _records(data) if data else []
    hosts.require_same(found, "data")
    return _with_corrected_labels(run, data.dataset, found) if data else run


def trained_images(run: Run, plan: Plan) -> list[stream.Member]:
    """From the data themselves, if the run has not stored them."""
    tasks = [i for stage in run.stages for i in stage]
    found = [each for i in tasks for each in run.members(i)]
    if tasks and not found and plan.data.name == "folder":
        try:
            dataset, own = own_data(run, to_plan(plan, evaluation=run.plan.evaluation))
        except UserError:
            log.warning("The run's data are gone, so it is unknown which images it trained on.")
            return []
        found = stream.members(dataset, np.concatenate([own[i].train for i in tasks]))
    return [each for each in found if not each.is_test]


def _stored_tasks(run: Run, plan: Plan) -> Data:
    tasks = range(len(run.tasks) if run.is_open_ended else 0)
    every = {i: own for i in tasks if (own := run.members(i))}
    known = stream.History([task["name"] for task in run.tasks], run.classes, every)
    return _load(plan.with_data(clip=True, unreadable="skip_all"), known, quietly=True)


def _with_corrected_labels(run: Run, dataset: Dataset, found: list[TaskRecord]) -> Run:
    """Those tasks get new records, and are scored again. Not if labels bore on the training."""
    plan, tasks = run.plan, list(run.tasks)
    uses_labels = getattr(plan.objective, "uses_labels", False)
    if uses_labels or plan.evaluation.validation or plan.scenario.fraction < 1:
        return run
    corrected, available = list[int](), [i for i, new in enumerate(found) if new["train_images"]]
    for i in (i for i in available if i < len(tasks) and tasks[i] != found[i]):
        now = stream.members(dataset, np.flatnonzero(dataset.domains == i))
        old, new = ([(each.content, each.is_test) for each in own] for own in (run.members(i), now))
        if old == new:
            log.info("The labels of %s have changed.", printable(found[i]["name"]))
            run.write_members(found[i], now)
            tasks[i], corrected = found[i], [*corrected, i]
    if not corrected:
        return run
    results = run.results()
    results.forget_tasks(corrected, available)
    run.write_results(results)
    return run.with_tasks(run.origin, dataset.classes, tasks, run.stages)


def _load(config: Config, history: stream.History, quietly: bool = False) -> Data:
    scenario = config.scenario
    # Validation images would be drawn anew from the rest, and so include trained ones.
    keeps_rest = scenario.is_growing and not config.evaluation.validation
    dataset = stream.read(
        config.data, scenario, dataclasses.replace(history, keeps_rest=keeps_rest)
    )
    readers.announced(
        dataset, config.data, quietly, scenario.kind == "stream" or bool(history.tasks)
    )
    return Data(dataset, scenario.tasks(dataset, config.seed, config.evaluation.validation))


def _history(run: Run) -> stream.History:
    """The tasks that a run has begun, which any later ones must follow."""
    begun, history = [i for stage in run.stages[: run.begun_stages()] for i in stage], run.history
    members = {i: own for i in begun if (own := run.members(i))}
    earlier = Deliveries(history.waiting, history.passed_over, history.declined)
    names, later = [task["name"] for task in run.tasks], range(len(begun), len(run.tasks))
    pending = {names[i]: own for i in later if (own := run.members(i))}
    return stream.History(
        [names[i] for i in begun], run.classes, members, earlier, pending, run.plan.trains_weights
    )


def _with_tasks(run: Run, data: Data, tasks: list[TaskRecord]) -> Run:
    dataset = data.dataset
    for i, task in enumerate(tasks if run.is_open_ended or run.plan.data.name == "folder" else ()):
        own = np.flatnonzero(dataset.domains == i) if run.is_open_ended else data.tasks[i].train
        run.write_members(task, stream.members(dataset, own))
    stages = run.plan.stages([task["held_out"] for task in tasks])
    return run.with_tasks(dataset.origin, dataset.classes, tasks, stages)


def _require_same_keys(run: Run, plan: Plan) -> None:
    if differences := keys.differences(run.plan, plan):
        lines = [f"  {key}: {old!r} there, {new!r} now" for key, (old, new) in differences.items()]
        remedy = (
            "For a new run use another --workdir. To change this one from its next task on, use:\n"
            f"  cssl-jax train --workdir={quoted(run.path)} --config.KEY=VALUE"
        )
        if all(key.startswith("own ") for key in differences):
            remedy = (
                "For a new run use another --workdir. If the change cannot affect a result, remove "
                "` with code ...` from own_methods in the run's config.json."
            )
        problem = f"{printable(run.path)} was trained with another config:"
        raise UserError("\n".join([problem, *lines, remedy]))


def _extended(run: Run, plan: Plan, dataset: Dataset, found: list[TaskRecord]) -> list[TaskRecord]:
    """The tasks that the run has begun are fixed. Those after them are taken as found."""
    stored, saved = run.tasks, run.positions()
    begun = sum(map(len, run.stages[: run.begun_stages()]))
    ended = max([run.trained_stages(), *(at.task + at.ended for at in saved)])
    while ended in run.history.skipped:
        ended += 1
    trained = sum(map(len, run.stages[:ended]))
    _refuse(_renamed(stored[:begun], found), run, dataset)
    before, is_recognised = run.plan.data.path, any(t["train_images"] for t in found[:begun])
    is_elsewhere = hosts.from_first(
        lambda: paths.absolute(plan.data.path) != paths.absolute(before)
    )
    if begun and is_elsewhere and not is_recognised and plan.data.new_images != "train":
        remedy = (
            "For other images use another --workdir. If the run's own have moved there, add "
            "--config.data.new_images=train"
        )
        _refuse(
            f"it was trained on {before}, and they have none of its tasks", run, dataset, remedy
        )
    tested = [i for i, task in enumerate(found) if task["test_images"]]
    found = _with_the_gone(stored, found, trained)
    same = agreeing(stored, found)
    again = min(same, run.trained_stages())
    remedy = (
        f"Restore that folder, or go back to before task {again}: {run.rollback_command(again)}"
    )
    _refuse(_difference(stored[:begun], found[:begun]), run, dataset, remedy)
    if begun and len(found) > begun and plan.strategy.merges_tasks:
        remedy = "Use another --workdir for a new run."
        _refuse(f"a {plan.strategy_name} run takes no later tasks", run, dataset, remedy)
    if found != stored:
        # In this order, a stop in between leaves nothing that belongs to another task.
        results = run.results()
        results.set_tasks(found, same)
        results.forget_baseline(tested if plan.scenario.is_growing else ())
        run.write_results(results)
    return found


def _refuse(difference: str | None, run: Run, dataset: Dataset, remedy: str = "") -> None:
    remedy = remedy or (
        "Restore the data, or use another --workdir for a new run. To score this run on other "
        "data, use `evaluate` with --config.evaluation.transfer.path."
    )
    if difference:
        raise UserError(
            f"The data in {dataset.origin} are not those of {printable(run.path)}: "
            f"{printable(difference)}.\n{remedy}"
        )


def _records(data: Data) -> list[TaskRecord]:
    return [
        {
            "name": task.name,
            "classes": data.dataset.classes_of(task.labelled),
            "train_images": len(task.train),
            "test_images": len(task.test),
            "held_out": task.held_out,
            "fingerprint": data.dataset.fingerprint(task.images),
        }
        for task in data.tasks
    ]


def _with_the_gone(
    stored: list[TaskRecord], found: list[TaskRecord], gone: int
) -> list[TaskRecord]:
    """`found`, with the stored record of each of the first `gone` tasks that has lost images."""

    def size(task: TaskRecord) -> int:
        return task["train_images"] and task["train_images"] + task["test_images"]

    return [stored[i] if i < gone and size(t) < size(stored[i]) else t for i, t in enumerate(found)]


def _difference(stored: Sequence[TaskRecord], found: Sequence[TaskRecord]) -> str | None:
    """The first, in words."""
    if stored == found:
        return None
    if (index := agreeing(stored, found)) == min(len(stored), len(found)):
        return f"it has {number_of(len(stored), 'task')}, and they give {len(found)}"
    counts = "{train_images} training and {test_images} test images"
    old, new = (counts.format(**each[index]) for each in (stored, found))
    words = "has other images or classes now" if old == new else f"had {old}, and now has {new}"
    return f"task {index} {words} ({stored[index]['name']})"


def _renamed(stored: Sequence[TaskRecord], found: Sequence[TaskRecord]) -> str | None:
    """Whether a task after the `stored` ones is one of them under another name, in words."""
    pairs = zip(stored, found, strict=False)
    gone = {old["fingerprint"]: old["name"] for old, new in pairs if not new["train_images"]}
    twins = (task for task in found[len(stored) :] if task["fingerprint"] in gone)
    return next((f"{t['name']} is the task {gone[t['fingerprint']]}, renamed" for t in twins), None)
