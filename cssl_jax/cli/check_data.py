"""`cssl-jax check-data`: what a run would read, in which tasks, and what is wrong with it."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from cssl_jax.cli import tables
from cssl_jax.config import checks, files, keys, own_methods
from cssl_jax.config.plan import Plan, resolve
from cssl_jax.data import UNLABELLED, Data, Dataset, Task, duplicates
from cssl_jax.data.sources import deliveries, readers, walking
from cssl_jax.errors import UserError, printable, some
from cssl_jax.system import console

_FEW = 5  # Training images of a class.


def check_data(path: str, config: str, overrides: Mapping[str, str]) -> str:
    loaded, _ = own_methods.split(files.load_config(config))
    keys.override(loaded, {**overrides, "data.path": path})
    text, would_start = check(resolve(loaded))
    if not would_start:
        console.show(text)
        raise UserError("These data cannot be trained on as they are, for the reason above.")
    return text


def check(plan: Plan) -> tuple[str, bool]:
    """The text to print, and whether the data would let a new run start."""
    past = deliveries.Past() if plan.scenario.is_open_ended else None
    try:
        dataset = readers.read(plan.data, plan.scenario.domains, past)
    except UserError as error:
        return _text([_verdict([str(error)])]), False

    refusals, tasks = [], []
    if dataset.faults and plan.data.unreadable == "refuse":
        refusals.append("Some images cannot be read. --config.data.unreadable=skip omits them.")
    try:
        tasks = plan.scenario.tasks(dataset, plan.seed, plan.evaluation.validation)
        checks.check_data(plan, Data(dataset, tasks))
    except UserError as error:
        refusals.append(str(error))
    train, test = np.flatnonzero(~dataset.is_test), np.flatnonzero(dataset.is_test)
    if tasks:
        train = np.unique(np.concatenate([np.union1d(t.train, t.labelled) for t in tasks]))
        test = np.unique(np.concatenate([task.test for task in tasks]))

    fate = "left out" if plan.data.unreadable == "skip" else "refused"
    sections = [
        _overview(dataset, train, test),
        [plan.scenario.describe(dataset), *_table(dataset, tasks)] if tasks else [],
        _section("Notes", dataset.notes),
        _section(f"Images that cannot be read, and are {fate}", dataset.faults),
        _ignored(dataset.ignored),
        _leaks(dataset, train, test, plan.data.workers),
        _section("Classes with few images", _small_classes(dataset, train, test)),
        _verdict(refusals),
    ]
    return _text(sections), not refusals


def _overview(dataset: Dataset, train: np.ndarray, test: np.ndarray) -> list[str]:
    classes = [name for name in dataset.classes if name]
    counts = f"Images: {len(train):,} to train on, {len(test):,} to score on"
    if unlabelled := np.count_nonzero(dataset.labels[train] == UNLABELLED):
        counts += f"; {unlabelled:,} have no label"
    if unused := len(dataset.labels) - len(train) - len(test):
        counts += f"; {unused:,} more are in no task"
    named = f"Classes: {len(classes):,} ({some(classes, 10)})" if classes else "Classes: none"
    lines = [f"Data: {dataset.origin}", counts, named]
    if not len(test):
        lines.append("No accuracy can be measured on them. See evaluation.transfer.path.")
    return lines


def _table(dataset: Dataset, tasks: Sequence[Task]) -> list[str]:
    rows = [["Task", "Train", "Test", "Classes", "Name"]]
    for i, task in enumerate(tasks):
        classes = [dataset.classes[label] for label in dataset.classes_of(task.train)]
        name = printable(task.name)
        if classes and name != some(classes, 4):
            name += f" ({some(classes, 4)})"
        counts = (f"{len(each):,}" for each in (task.train, task.test, classes))
        rows.append([str(i), *counts, f"{name}; held out" if task.held_out else name])
    return tables.lines(rows, words=(4,))


def _ignored(ignored: Sequence[str]) -> list[str]:
    kinds = collections.Counter(
        "hidden" if walking.is_clutter(file) else _extension(file) for file in ignored
    )
    counts = some([f"{count:,} {kind}" for kind, count in kinds.most_common()], 8)
    return [f"Other files, which are ignored: {len(ignored):,} ({counts})"] if ignored else []


def _extension(file: str) -> str:
    suffix = walking.suffix(file.rpartition("/")[2])
    return f".{suffix}" if suffix else "without an extension"


def _leaks(dataset: Dataset, train: np.ndarray, test: np.ndarray, workers: int) -> list[str]:
    try:
        pairs = duplicates.in_both(dataset, train, test, workers)
    except UserError as error:  # TFDS's records are first decoded here.
        return [f"The test images could not be compared with the training images. {error}"]
    lines = [f"{dataset.name(scored)} = {dataset.name(trained)}" for scored, trained in pairs]
    if not lines and len(test):
        return ["No test image is identical to a training image."]
    return _section("Test images identical to a training image, which inflates the scores", lines)


def _small_classes(dataset: Dataset, train: np.ndarray, test: np.ndarray) -> list[str]:
    trained, scored = (collections.Counter(dataset.labels[each].tolist()) for each in (train, test))
    return [
        f"{dataset.classes[label]}: {trained[label]:,} to train on, {scored[label]:,} to score on"
        for label in sorted({*trained, *scored} - {UNLABELLED})
        if trained[label] < _FEW or (len(test) and not scored[label])
    ]


def _verdict(refusals: Sequence[str]) -> list[str]:
    reasons = [f"  {line}" for refusal in refusals for line in refusal.split("\n")]
    return ["Training would not start:", *reasons] if reasons else ["Training would start."]


def _section(title: str, lines: Sequence[str]) -> list[str]:
    return [f"{title} ({len(lines):,}):", *(f"  {line}" for line in lines)] if lines else []


def _text(sections: Sequence[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)
