"""Going on with a run's stored config, and changing its keys from the next task on."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from cssl_jax.config import keys, schema
from cssl_jax.config.plan import Plan, changed, check_devices
from cssl_jax.data import readers
from cssl_jax.errors import UserError, printable
from cssl_jax.runs.run import Run
from cssl_jax.system import paths

log = logging.getLogger(__name__)


def go_on(path: Path, overrides: Mapping[str, str]) -> Plan:
    """Records what the flags change, and returns the plan to train the run with."""
    if not (run := Run.find(path)):
        raise UserError(
            f"{printable(path)} is not a run yet. To start one, give --config, such as adapt."
        )
    if run.plan.plugins:
        raise UserError(
            f"{printable(path)} has a method of your own. Repeat the command that began it."
        )
    run = run.settled()
    if not run.has_training():
        return changed(run.plan, _parsed(run.plan, overrides))
    given = {}
    if overrides:
        with Run.lock(path):
            given = _record(run := Run.open(path), overrides)
    latest = run.history.changes_before() | given
    return changed(run.plan, {key: value for key, value in latest.items() if keys.is_free(key)})


def _record(run: Run, overrides: Mapping[str, str]) -> dict[str, Any]:
    history, stage = run.history, run.begun_stages()
    begun = stage
    while (verdict := history.verdicts.get(stage - 1)) and verdict["cause"] == "diverged":
        stage -= 1
    plan = run.plans(run.plan)[stage]
    given, old = _parsed(plan, overrides), plan.flat()
    new = {
        key: value for key, value in given.items() if not keys.is_free(key) and value != old[key]
    }
    if stage < begun and not new:  # With the same keys it would diverge again.
        stage = begun
    # The guard's keys also hold for the verdict on a task that is under way.
    waiting = [key for key in new if run.is_finished() or not key.startswith("guard.")]
    if waiting and stage >= len(run.stages) and not plan.scenario.is_open_ended:
        raise UserError(
            f"{waiting[0]} would apply from the next task, but the run has begun its last one. "
            f"Roll back first, or start a new run:\n  {run.rollback_command(max(stage - 1, 0))}"
        )
    check_devices(changed(plan, given), training=True)
    for path in new.get("guard.path", ()):  # Now, and not on the night of the next delivery.
        readers.read(plan.data.for_other_images("folder", path), key="guard.path")
    if stage < begun:
        run.roll_back(stage)
        log.info("Task %d diverged, and so begins again.", run.stages[stage][-1])

    # config.json takes the other free keys. Its evaluation stays the first, which names the scores.
    lasting = {k: v for k, v in given.items() if not keys.is_free(k) or k.startswith("evaluation.")}
    for later in (own for i, own in history.changes.items() if i >= stage):
        for key in lasting:
            later.pop(key, None)
    before = run.plan.flat() | history.changes_before(stage)
    # A scheduler may give the same keys every time. JSON has made lists of the stored tuples.
    lasting = {k: v for k, v in lasting.items() if json.dumps(v) != json.dumps(before[k])}
    history.changes.setdefault(stage, {}).update(lasting)
    history.changes = {i: own for i, own in sorted(history.changes.items()) if own}
    run.write_history()
    if new:
        log.info("From task %d on: %s.", stage, ", ".join(f"{k}={v}" for k, v in new.items()))
    if waiting and stage > run.trained_stages() and stage - 1 not in history.skipped:
        log.info(
            "Task %d has begun, and keeps its keys. To change those too, stop, and give them again "
            "after: %s",
            stage - 1,
            run.rollback_command(stage - 1),
        )
    return given


def _parsed(plan: Plan, overrides: Mapping[str, str]) -> dict[str, Any]:
    """The flags' values, with those of the keys that they bring."""
    config = keys.as_defaults(ConfigDict(plan.to_dict(), type_safe=False))
    keys.override(config, overrides)
    old, new = plan.flat(), schema.flatten(config.to_dict())
    given = {key: value for key, value in new.items() if key in overrides or value != old[key]}
    for key in (key for key in [*overrides, *given] if new[key] != old[key]):
        if not keys.may_change(key, old[key], new[key]):
            raise UserError(
                f"{key} is {old[key]!r}, and cannot change within a run. Start a new one with "
                "--config and another --workdir. encoder.init_from can name this run's encoder."
            )
    if transfer := given.get("evaluation.transfer.path"):  # A run goes on from any directory.
        given["evaluation.transfer.path"] = str(paths.absolute(transfer))
    applied = changed(plan, given).flat()
    return {key: applied[key] for key in given}
