"""Going back to an earlier task's end. What came later is moved to `set-aside/`.

The intention is stored first, and each later step can be repeated. So whoever next holds the lock
finishes a rollback that was killed.
"""

import datetime

from cssl_jax.runs import directory
from cssl_jax.runs.directory import Run
from cssl_jax.system import formats
from cssl_jax.training.checkpoints import Position


def roll_back(run: Run, kept: int, skip: bool = False) -> list[int]:
    """Keeps the first `kept` stages of a locked run, and returns those that are set aside."""
    history, fingerprints = run.history, [run.tasks[s[-1]]["fingerprint"] for s in run.stages]
    later = [*range(kept, run.begun_stages())]
    if not later and history.rollbacks:  # The user thinks again about skipping them.
        before = history.rollbacks[-1]["fingerprints"]
        later = [i for i in range(kept, len(fingerprints)) if fingerprints[i] in before]
    history.skipped = [stage for stage in history.skipped if stage < kept]
    if skip:
        history.skipped += later
    history.rollbacks.append(
        {
            "kept": kept,
            "fingerprints": [fingerprints[stage] for stage in later],
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "is_done": False,
        }
    )
    history.write()
    _finish(run)
    return later


def settled(run: Run) -> Run:
    """The run once no rollback is half done."""
    if run.history.unfinished_rollback:
        with directory.lock(run.path):
            _finish(run := Run.open(run.path))
    return run


def folder(run: Run) -> str:
    """That of the last rollback."""
    return f"{formats.SET_ASIDE}/rollback-{len(run.history.rollbacks)}"


def _finish(run: Run) -> None:
    if not (rollback := run.history.unfinished_rollback):
        return
    kept, files, aside = rollback["kept"], run.files, folder(run)
    for name in formats.CONFIG, formats.TASKS, formats.RESULTS, formats.METRICS, formats.HISTORY:
        if files.has(name) and not files.has(f"{aside}/{name}"):
            files.write(f"{aside}/{name}", files.read(name))
    last = Position(kept - 1, sum(run.steps[:kept]), ended=True).number
    numbers = (name for name in files.names(formats.CHECKPOINTS) if name.isdecimal())
    later = [f"{formats.CHECKPOINTS}/{number}" for number in numbers if int(number) > last]
    for part in formats.ENCODERS, formats.HEADS, formats.TURNED_DOWN:
        later += [f"{part}/{formats.weights_name(stage[-1])}" for stage in run.stages[kept:]]
    for name in filter(files.has, [*later, formats.REPORT]):
        files.move(name, f"{aside}/{name}")
    run.history.forget_from(kept)
    results = run.results()
    results.forget_from(kept, run.stages)
    run.write_results(results)
    rollback["is_done"] = True
    run.history.write()
