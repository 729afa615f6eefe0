"""Whether a config and its data may start, resume or continue the run in a directory."""

import dataclasses
from collections.abc import Sequence

from cssl_jax import checkpoints, hosts, task_list
from cssl_jax.config import keys
from cssl_jax.config.plan import Plan
from cssl_jax.data.dataset import Dataset
from cssl_jax.data.scenarios import Task
from cssl_jax.data.streams import Past
from cssl_jax.errors import UserError, some
from cssl_jax.run_directory import CONTENTS, RunDirectory

_PER_HOST = ("data.path", "data.cache_", "data.workers")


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
    saved = hosts.from_first(lambda: [at.task for at in checkpoints.positions(run.checkpoints)])
    begun = max(run.trained_stages(), max(saved, default=-1) + 1)
    names = [record["tasks"][i]["name"] for stage in run.stages()[:begun] for i in stage]
    return Past(names, record["classes"])


def prepare(run: RunDirectory, plan: Plan, dataset: Dataset, tasks: Sequence[Task]) -> None:
    """Makes `run` the directory of `plan`, keeping any training or scores that still apply."""
    check_plan(run, plan)
    found = task_list.describe(dataset, tasks)
    shared = {k: v for k, v in keys.flatten(plan.to_dict()).items() if not k.startswith(_PER_HOST)}
    if not hosts.agree(repr([found, shared])):
        raise UserError("The hosts do not have the same config and data. Give each the same.")
    started = run.has_encoder(None) and not keys.differences(run.plan(), plan)
    if run.has_training or (started and run.tasks() == found):
        if plan.scenario.kind == "stream":
            _extend_stream(run, dataset, found)
        else:
            run.refuse(task_list.change(run.tasks(), found), dataset)
        # The run's first evaluations keep their claim to the names `linear` and `knn`.
        run.write_plan(dataclasses.replace(plan, evaluation=run.plan().evaluation))
        return
    run.start_anew(plan, dataset, found)


def _extend_stream(run: RunDirectory, dataset: Dataset, found: list[task_list.Record]) -> None:
    """The tasks that the run has begun are fixed. Those after them are taken as found."""
    stored, begun = run.tasks(), len(past(run).tasks)
    trained = sum(map(len, run.stages()[: run.trained_stages()]))
    run.refuse(task_list.renamed(stored[:begun], found), dataset)
    found = task_list.with_the_gone(stored, found, trained)
    same = task_list.agreeing(stored, found)
    remedy = "Restore that folder, or remove it whole."
    if same >= trained:
        saved = hosts.from_first(
            lambda: [p.number for p in checkpoints.positions(run.checkpoints) if p.task >= same]
        )
        again = some(run.checkpoints / str(number) for number in saved)
        remedy = f"Restore that folder. To begin its task again, remove {again}."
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
