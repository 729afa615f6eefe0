"""`cssl-jax status`. It reads only small files, and imports no JAX."""

import json as json_module
from typing import Any

from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import printable, some
from cssl_jax.report import captions, tables
from cssl_jax.runs import stream
from cssl_jax.runs.store import RunStore
from cssl_jax.system import formats, paths

_TASKS = 10


def status(run: str, json: bool, every: bool) -> str:
    opened = RunStore.open(paths.locate(run))
    found = _describe(opened)
    if json:
        return json_module.dumps(found, indent=1)
    lines = [opened.current_words() if found["current"] else "There is no encoder yet."]
    if not found["is_guarded"]:
        lines.append(
            "The guard is off. To turn it on, train with --config.guard.path=LABELLED_IMAGES."
        )
    shown = found["tasks"] if every else found["tasks"][-_TASKS:]
    if len(shown) < len(found["tasks"]):
        lines.append(f"These are the last {_TASKS} of {len(found['tasks'])} tasks; see --all.")
    rows = [[str(t["task"]), t["name"], captions.outcome(t["state"]), _notes(t)] for t in shown]
    lines += ["", *tables.lines([["Task", "Name", "State", ""], *rows], words=(1, 2, 3))]
    if words := captions.verdicts([task["verdict"] for task in shown if task["verdict"]], every):
        lines += ["", *words]

    more = [
        f"On {each['time'][:10]}, the run was rolled back to "
        + ("the start." if each["to"] == "start" else f"task {each['to']}.")
        for each in (found["rollbacks"] if every else found["rollbacks"][-_TASKS:])
    ]
    more += [f"For the next task: {_keys(found['next_changes'])}"] if found["next_changes"] else []
    more += [f"New, for the next `train` to read: {some(found['new'])}"] if found["new"] else []
    for verb, key in ("Waiting", "waiting"), ("Passed over", "passed_over"):
        own = [printable(f"{verb}: {name}. {why}") for name, why in found[key].items()]
        more += own if every else own[-_TASKS:]
    return "\n".join([*lines, "", *more]).rstrip()


def _notes(task: dict[str, Any]) -> str:
    novelty = (task["verdict"] or {}).get("novelty")
    notes = ["unlike the earlier tasks"] if novelty and novelty["is_unlike"] else []
    notes += ["its folder is gone"] if task["is_gone"] else []
    return "; ".join(filter(None, [*notes, _keys(task["changes"])]))


def _keys(changes: dict[str, object]) -> str:
    return some([f"{key}={value}" for key, value in changes.items()], 3)


def _last(run: RunStore, stages: int) -> int | str:
    """The last task of so many stages. A stream may have fewer by now, each of one task."""
    if not stages:
        return "start"
    return run.stages[stages - 1][-1] if stages <= len(run.stages) else stages - 1


def _describe(run: RunStore) -> dict[str, Any]:
    """The output of `--json`, which docs/streams.md describes."""
    history, trained, begun = run.history, run.trained_stages(), run.begun_stages()
    tasks: list[dict[str, Any]] = []
    for stage, own in enumerate(run.stages):
        state = "trained" if stage < trained else "under way" if stage < begun else "not begun"
        verdict = history.verdicts.get(stage)
        if verdict and (stage < trained or verdict["outcome"] == "diverged"):
            state = verdict["outcome"]
        else:
            state, verdict = "skipped" if stage in history.skipped else state, None
        about = {"task": own[-1], "name": run.stage_name(stage), "state": state}
        tasks.append(about | {"verdict": verdict, "changes": history.changes.get(stage, {})})
    task, copy = run.encoder_tasks[history.last_kept(trained) + 1], run.current_task()
    file = run.path / formats.ENCODERS / formats.weights_name(copy)
    current = {"task": "start" if task is None else task, "file": str(file)}
    # The reasons are as the last `train` found them. It takes the next to look into a new folder.
    data = run.record["config"]["data"]
    inbox = stream.inbox_names(DataSettings(**data)) if run.is_stream else None
    names = inbox or []
    for each in tasks:  # A folder's late images are a task named `FOLDER (2)`.
        spellings = {each["name"], each["name"].rpartition(" (")[0]}
        each["is_gone"] = inbox is not None and spellings.isdisjoint(names)
    present = names if run.is_stream else [*history.waiting, *history.passed_over]
    known = {*(task["name"] for task in run.tasks), *history.waiting, *history.passed_over}
    return {
        "current": current if run.has_encoder(copy) else None,
        "is_finished": run.is_finished(),
        "is_guarded": run.is_guarded,
        "tasks": tasks,
        "rollbacks": [{"time": r["time"], "to": _last(run, r["kept"])} for r in history.rollbacks],
        "next_changes": history.changes.get(len(run.stages), {}),
        "new": [name for name in names if name not in known],
        "waiting": {name: why for name, why in history.waiting.items() if name in present},
        "passed_over": {name: why for name, why in history.passed_over.items() if name in present},
    }
