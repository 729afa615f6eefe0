"""`cssl-jax status`."""

import json as json_module

from cssl_jax.cli import summary, tables
from cssl_jax.errors import printable, some
from cssl_jax.runs import standing
from cssl_jax.runs.directory import Run
from cssl_jax.system import paths, process

_TASKS = 10


def status(run: str, json: bool, every: bool) -> str:
    process.leave_accelerator()
    found = standing.of(opened := Run.open(paths.locate(run)))
    if json:
        return json_module.dumps(found, indent=1)
    lines = [standing.current(opened) if found["current"] else "There is no encoder yet."]
    if not found["is_guarded"]:
        lines.append("The guard is off. guard.path turns it on.")
    shown = found["tasks"] if every else found["tasks"][-_TASKS:]
    if len(shown) < len(found["tasks"]):
        lines.append(f"These are the last {_TASKS} of {len(found['tasks'])} tasks; see --all.")
    rows = [[str(t["task"]), t["name"], t["state"], _keys(t["changes"])] for t in shown]
    lines += ["", *tables.lines([["Task", "Name", "State", ""], *rows], words=(1, 2, 3))]
    if words := summary.verdicts([task["verdict"] for task in shown if task["verdict"]], every):
        lines += ["", *words]

    more = [f"For the next task: {_keys(found['next_changes'])}"] if found["next_changes"] else []
    more += [f"New, for the next `train` to read: {some(found['new'])}"] if found["new"] else []
    for verb, key in ("Waiting", "waiting"), ("Passed over", "passed_over"):
        own = [printable(f"{verb}: {name}. {why}") for name, why in found[key].items()]
        more += own if every else own[-_TASKS:]
    return "\n".join([*lines, "", *more]).rstrip()


def _keys(changes: dict[str, object]) -> str:
    return some([f"{key}={value}" for key, value in changes.items()], 3)
