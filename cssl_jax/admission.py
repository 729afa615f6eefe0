"""Whether a config and its data may start, resume or continue the run in a directory."""

import dataclasses
import logging
from collections.abc import Sequence

from cssl_jax import hosts, paths, task_list
from cssl_jax.config import keys
from cssl_jax.config.plan import Plan
from cssl_jax.data.dataset import Dataset
from cssl_jax.data.scenarios import Task
from cssl_jax.data.streams import Past
from cssl_jax.errors import UserError, some
from cssl_jax.run_directory import CONTENTS, RunDirectory

log = logging.getLogger(__name__)

_PER_HOST = (".path", ".cache_dir", ".cache_gb", ".workers")


def check_hosts(plan: Plan) -> None:
    """First of all: with different configs, the hosts would not even ask the same questions."""
    values = keys.flatten(plan.to_dict())
    hosts.require_same({k: v for k, v in values.items() if not k.endswith(_PER_HOST)}, "config")


def inherit(run: RunDirectory, plan: Plan) -> Plan:
    """The precision `auto` gives way to one that the run has been trained in."""
    if plan.train.precision != "auto" or not run.is_run or not run.has_training:
        return plan
    train = dataclasses.replace(plan.train, precision=run.plan().train.precision)
    return dataclasses.replace(plan, train=train)


def check_plan(run: RunDirectory, plan: Plan) -> None:
    """Refuses a directory that holds something else, or training done with other settings."""
    if hosts.from_first(run.path.is_file):
        raise UserError(f"{run.path} is a file. Give a directory as --workdir.")
    if not run.is_run:
        if foreign := [name for name in run.files.names("") if name in CONTENTS]:
            raise UserError(
                f"{run.path} is not a run, and its {some(foreign)} would be overwritten. "
                "Choose another --workdir."
            )
    elif (changed := keys.differences(run.plan(), plan)) and run.has_training:
        lines = [f"  {key}: {old!r} there, {new!r} now" for key, (old, new) in changed.items()]
        remedy = "Use those settings to go on with it, or another --workdir for a new run."
        raise UserError("\n".join([f"{run.path} was trained with another config:", *lines, remedy]))


def past(run: RunDirectory) -> Past:
    """What a stream's next tasks must follow."""
    if not run.is_run or not run.has_training:
        return Past()
    record = run.files.read_json("tasks.json")
    begun = max([run.trained_stages(), *(at.task + 1 for at in run.positions())])
    names = [record["tasks"][i]["name"] for stage in run.stages()[:begun] for i in stage]
    return Past(names, record["classes"])


def prepare(run: RunDirectory, plan: Plan, dataset: Dataset, tasks: Sequence[Task]) -> None:
    """Makes `run` the directory of `plan`, keeping any training or scores that still apply."""
    check_plan(run, plan)
    found = task_list.describe(dataset, tasks)
    hosts.require_same(found, "data")
    started = run.has_encoder(None) and not keys.differences(run.plan(), plan)
    if run.has_training or (started and run.tasks() == found):
        if plan.scenario.kind == "stream":
            _extend_stream(run, plan, dataset, found)
        else:
            run.refuse(task_list.change(run.tasks(), found), dataset)
        # The run's first evaluations keep their claim to the names `linear` and `knn`.
        run.write_plan(dataclasses.replace(plan, evaluation=run.plan().evaluation))
        return
    run.start_anew(plan, dataset, found)


def _extend_stream(
    run: RunDirectory, plan: Plan, dataset: Dataset, found: list[task_list.Record]
) -> None:
    """The tasks that the run has begun are fixed. Those after them are taken as found."""
    stored, begun, saved = run.tasks(), len(past(run).tasks), run.positions()
    ended = max([run.trained_stages(), *(at.task + at.ended for at in saved)])
    trained = sum(map(len, run.stages()[:ended]))
    run.refuse(task_list.renamed(stored[:begun], found), dataset)
    before, is_recognised = run.plan().data.path, any(t["train_images"] for t in found[:begun])
    if str(paths.absolute(plan.data.path)) != before and not is_recognised:
        log.warning("The run was trained on %s, and goes on with %s.", before, plan.data.path)
    found = task_list.with_the_gone(stored, found, trained)
    same = task_list.agreeing(stored, found)
    remedy = "Restore that folder" + (", or remove it whole." if same < trained else ".")
    if same >= trained and (not ended or any(at.ended and at.task == ended - 1 for at in saved)):
        again = some((run.checkpoints / str(at.number) for at in saved if at.task >= ended), 99)
        remedy += f" To begin its task again, remove {again}."
    run.refuse(task_list.change(stored[:begun], found[:begun]), dataset, remedy)
    if begun and len(found) > begun and run.plan().strategy_name == "joint":
        remedy = "Use another --workdir for a new run."
        run.refuse("a joint run takes no later tasks", dataset, remedy)
    if found != stored:
        # In this order, a stop in between leaves nothing that belongs to another task.
        results = run.results()
        results.set_tasks(task_list.brief(found), same)
        run.write_results(results)
        run.write_tasks(dataset, found)
