"""Records each task's verdict, in words that stand on their own."""

import logging
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from cssl_jax.errors import first_line, some
from cssl_jax.evaluation import harm
from cssl_jax.runs.directory import Run
from cssl_jax.system.formats import Comparison, Drift

log = logging.getLogger(__name__)

ALL_IMAGES = "the training images"
TURNED_DOWN = "turned down"
_PARTS = {0.5: "a half", 0.25: "a quarter"}
_ENCODERS = {"start": "the start's", "current": "the current encoder's"}

Attempts = Sequence[list[Comparison]]  # The whole change first, and then less of it.


def keep(run: Run, stage: int, fraction: float, attempts: Attempts, drift: Drift | None) -> None:
    if not (sets := attempts[-1]):
        outcome = "not judged"
        words = "was kept, but not judged: no labelled images are at hand. See guard.path."
        if drift:
            words += (
                f" On {drift['name']} ({drift['images']} images), {drift['neighbours']:.0f}% of "
                "the nearest neighbours are no longer the start's. That may be for better or worse."
            )
            earlier = [each["drift"] for each in run.history.verdicts.values() if each["drift"]]
            if earlier and earlier[-1]["name"] != drift["name"]:
                words += (
                    f" It does not compare with the last, which was on {earlier[-1]['name']}. A "
                    "folder given as guard.path, even without labels, keeps the images the same."
                )
    elif fraction == 1:
        outcome, words = "accepted", f"was accepted.{_changes(sets)}"
    else:
        outcome = "pulled back"
        words = f"was pulled back to {_PARTS[fraction]} of its change. {_harm(attempts[0])}"
        words += _changes(sets)
    cause = "harm" if fraction < 1 else None
    _record(run, stage, outcome, words, fraction=fraction, cause=cause, sets=sets, drift=drift)


def turn_down(run: Run, stage: int, attempts: Attempts, drift: Drift | None) -> None:
    """With no attempts, it has collapsed."""
    cause, reason = "collapsed", "Its features collapsed: all images look alike to it."
    if attempts:
        cause, reason = "harm", f"{_harm(attempts[0])} A half and a quarter of it did harm too."
    words = f"was turned down, and the encoder is as before. {reason}"
    _record(run, stage, TURNED_DOWN, words, cause=cause, sets=[*attempts, []][0], drift=drift)


def diverged(run: Run, stage: int, error: Exception, goes_on: bool) -> None:
    words = "was turned down, and the encoder is as before." if goes_on else "stopped."
    words += f" {first_line(error).partition('. ')[0].removesuffix('.')}."
    words += " To try it again, roll back to before it and lower optimizer.learning_rate."
    _record(run, stage, TURNED_DOWN if goes_on else "diverged", words, cause="diverged")


def skip(run: Run, stage: int) -> None:
    _record(run, stage, "skipped", "was skipped after a rollback.")


def name(run: Run, stage: int) -> str:
    if len(run.tasks) == 1 and not run.plan.scenario.is_open_ended:
        return PurePath(run.plan.data.path).name or run.plan.data.name
    return some([run.tasks[i]["name"] for i in run.stages[stage]], 3)


def _record(run: Run, stage: int, outcome: str, words: str, **more: Any) -> None:
    task = run.stages[stage][-1]
    verdict: Any = {"task": task, "outcome": outcome, "fraction": 0.0, "cause": None}
    verdict |= {"words": f"Task {task} ({name(run, stage)}) {words}", "sets": [], "drift": None}
    run.history.record(stage, verdict | more)
    if outcome in (TURNED_DOWN, "pulled back"):
        log.info("Task %d is %s.", task, outcome)


def _harm(sets: Sequence[Comparison]) -> str:
    falls = [
        f"on {each['name']} ({each['images']:,} images) from {_ENCODERS[against]} "
        f"{each[against]:.1f}% to {each['candidate']:.1f}%"  # type: ignore[literal-required]
        for each in sets
        for against in each["harmed"][:1]
    ]
    return f"In full it lowered k-NN accuracy {some(falls, 3)}."


def _changes(sets: Sequence[Comparison]) -> str:
    counted = [each for each in sets if each["images"] >= harm.FEWEST_IMAGES]
    pairs = ", ".join("{current:.1f} → {candidate:.1f}% on {name}".format(**s) for s in counted)
    words = f" As kept, k-NN accuracy goes {pairs}." if counted else ""
    if small := ["{name} ({images:,} images)".format(**s) for s in sets if s["too_small"]]:
        words += f" Too small to show a fall of {harm.VISIBLE_FALL} points: {some(small, 3)}."
    return words
