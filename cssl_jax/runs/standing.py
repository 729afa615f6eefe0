"""Where a run stands, from its small files alone: the verdicts, the current encoder, what waits."""

import contextlib
from typing import Any

from cssl_jax.data.sources.listing import composed
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import UserError
from cssl_jax.runs.directory import Run
from cssl_jax.runs.judging import verdicts
from cssl_jax.system import formats, paths


def current(run: Run) -> str:
    """In words."""
    if (kept := run.history.last_kept(run.trained_stages())) < 0:
        return "The current encoder is the start."
    return f"The current encoder is the one {run.encoder_names[kept + 1]}."


def of(run: Run) -> dict[str, Any]:
    """docs/guard.md describes it, as the output of `status --json`."""
    history, trained, begun = run.history, run.trained_stages(), run.begun_stages()
    tasks = []
    for stage, own in enumerate(run.stages):
        state = "trained" if stage < trained else "under way" if stage < begun else "not begun"
        verdict = history.verdicts.get(stage)
        if verdict and (stage < trained or verdict["outcome"] == "diverged"):
            state = verdict["outcome"]
        else:
            state, verdict = "skipped" if stage in history.skipped else state, None
        about = {"task": own[-1], "name": verdicts.name(run, stage), "state": state}
        tasks.append(about | {"verdict": verdict, "changes": history.changes.get(stage, {})})
    task, copy = run.encoder_tasks[history.last_kept(trained) + 1], run.current_copy()
    file = run.path / formats.ENCODERS / formats.weights_name(copy)
    return {
        "current": {"task": "start" if task is None else task, "file": str(file)}
        if run.has_encoder(copy)
        else None,
        "is_finished": run.is_finished(),
        "is_guarded": history.latest(run.plan).guard.is_on,
        "tasks": tasks,
        "next_changes": history.changes.get(len(run.stages), {}),
        **_inbox(run),
    }


def _inbox(run: Run) -> dict[str, Any]:
    """By name, as the last `train` found them. It takes the next to look into a new folder."""
    history, names = run.history, list[str]()
    if run.plan.scenario.is_open_ended:
        with contextlib.suppress(UserError):  # It may be a manifest, or on another machine.
            top = Folder(paths.locate(run.plan.data.path), run.plan.data)
            names = [*map(composed, [*(folder.name for folder in top.folders()), *top.files()])]
    known = {*(task["name"] for task in run.tasks), *history.waiting, *history.passed_over}
    return {
        "new": [name for name in names if name not in known],
        "waiting": {name: why for name, why in history.waiting.items() if name in names},
        "passed_over": {name: why for name, why in history.passed_over.items() if name in names},
    }
