"""The last encoder beside the starting one: what a run that adapts a model ends with."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from cssl_jax.errors import printable
from cssl_jax.runs.directory import Run
from cssl_jax.runs.results import Results
from cssl_jax.system.formats import Evaluation

_PROBES = {"knn": "k-NN", "five_shot": "five-shot", "linear": "linear probe"}
_HEADING = ["", "start", "adapted", "difference", "95% interval", ""]


class Answer(NamedTuple):
    about: str
    rows: list[list[str]]  # A heading, and a row for each probe.


def has_answer(entry: Evaluation) -> bool:
    return "gain" in entry["also"]


def answers(run: Run, results: Results, names: Sequence[str]) -> list[Answer]:
    """One for each set of scored images, from those of the named evaluations that compare."""
    found: dict[str, list[list[str]]] = {}
    for name in names:
        for about, row in _rows(run, results.evaluations[name]):
            found.setdefault(about, [_HEADING]).append(row)
    return [Answer(*pair) for pair in found.items()]


def _rows(run: Run, entry: Evaluation) -> Iterator[tuple[str, list[str]]]:
    if not has_answer(entry) or len(entry["rows"]) != len(run.stages):
        return
    gains, margins = (entry["also"][key]["trained"][-1] for key in ("gain", "gain_margin"))
    method, split = entry["settings"]["method"], entry["settings"]["split"]
    tasks = entry.get("tasks", run.tasks)
    for task, after, gain, margin in zip(tasks, entry["accuracy"][-1], gains, margins, strict=True):
        if gain is None:
            continue
        is_all = len(tasks) == 1 and "tasks" not in entry and not run.plan.scenario.is_open_ended
        data = PurePath(run.plan.data.path).name or run.plan.data.name if is_all else task["name"]
        same = "tasks" in entry or split == run.plan.evaluation.split
        count = f"{task['test_images']:,}" if same else "the"
        verdict = "better" if gain > margin else "worse" if gain < -margin else "no clear change"
        numbers = f"{after - gain:.1f}", f"{after:.1f}", f"{gain:+.1f}"
        interval = f"{gain - margin:+.1f} to {gain + margin:+.1f}"
        about = f"Accuracy on {count} {split} images of {printable(data)}"
        yield about, [_PROBES[method], *numbers, interval, verdict]
