"""`cssl-jax check-data`: what a run would read, in which tasks, and what is wrong with it."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from cssl_jax.cli.outputs import Output, open_out
from cssl_jax.config import loading
from cssl_jax.config.plan import Plan
from cssl_jax.config.schema import Config
from cssl_jax.data import inspection, readers
from cssl_jax.data.dataset import UNLABELLED, Dataset
from cssl_jax.data.layouts import walking
from cssl_jax.data.scenarios import Data, Task
from cssl_jax.errors import UserError, printable, some
from cssl_jax.report import sheets, tables
from cssl_jax.runs import preflight, stream
from cssl_jax.system import console, process

_FEW = 5  # Training images of a class.


def check_data(
    path: str,
    config: str,
    out: str | None,
    overrides: Mapping[str, str],
    overwrite: bool = False,
    **own: str | None,
) -> str:
    process.leave_accelerator()
    plan, _ = loading.from_flags(config, {**overrides, "data.path": path}, own)
    sheet = open_out(out, "check-data", overwrite, ".html") if out else None
    if sheet:
        sheet.check(sheet.path)
    text, would_start = check(plan, sheet)
    if not would_start:
        console.show(text)
        raise UserError("These data cannot be trained on as they are, for the reason above.")
    return text


def check(plan: Config, out: Output | None = None) -> tuple[str, bool]:
    """The text to print, and whether a new run would start."""
    try:
        dataset = stream.read(plan.data, plan.scenario, stream.History())
    except UserError as error:
        return _text([_verdict([str(error)])]), False

    refusals, tasks = list[str](), list[Task]()
    try:
        readers.require_readable(dataset, plan.data, plan.scenario.kind == "stream")
    except UserError as error:
        refusals.append(str(error))
    is_refused = bool(refusals)
    train, test = np.flatnonzero(~dataset.is_test), np.flatnonzero(dataset.is_test)
    try:
        tasks = plan.scenario.tasks(dataset, plan.seed, plan.evaluation.validation)
        train = np.unique(np.concatenate([np.union1d(t.train, t.labelled) for t in tasks]))
        test = np.unique(np.concatenate([task.test for task in tasks]))
        plan, _ = preflight.check_new_run(plan, Data(dataset, tasks), None, counts_devices=False)
    except UserError as error:
        refusals += [] if refusals and not len(train) else [str(error)]

    fate = "refused" if is_refused else "left out"
    about_pixels, blank = _pixels(dataset, train, test, plan.data.workers)
    sections = [
        _overview(dataset, train, test),
        [plan.scenario.describe(dataset), *_table(dataset, tasks)] if tasks else [],
        _section("Notes", dataset.notes),
        _section(f"Images that cannot be read, and are {fate}", dataset.faults),
        _ignored(dataset.ignored),
        *about_pixels,
        _section("Classes with few images", _small_classes(dataset, train, test)),
        _verdict(refusals),
    ]
    if out and tasks and isinstance(plan, Plan):
        page = sheets.contact_sheet(plan, Data(dataset, tasks), _text(sections), blank)
        out.write({out.path: page})
        sections.insert(-1, [f"Wrote {out.path}"])
    return _text(sections), not refusals


def _overview(dataset: Dataset, train: np.ndarray, test: np.ndarray) -> list[str]:
    classes = [name for name in dataset.classes if name]
    counts = f"Images: {len(train):,} to train on, {len(test):,} to score on"
    if unlabelled := np.count_nonzero(dataset.labels[train] == UNLABELLED):
        counts += f"; {unlabelled:,} have no label"
    if unused := len(dataset.labels) - len(train) - len(test):
        counts += f"; {unused:,} more are in no task"
    named = f"Classes: {len(classes):,} ({some(classes, 10)})" if classes else "Classes: none"
    lines = [f"Data: {dataset.about}", counts, named]
    if not len(test):
        lines.append(
            "No accuracy can be measured on them. To score on other, labelled images, set "
            "evaluation.transfer.path."
        )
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
    kinds = ["hidden" if walking.is_clutter(f) else Path(f).suffix.lower() for f in ignored]
    counts = collections.Counter(kind or "without an extension" for kind in kinds)
    common = some([f"{count:,} {kind}" for kind, count in counts.most_common()], 8)
    return [f"Other files, which are ignored: {len(ignored):,} ({common})"] if ignored else []


def _pixels(data: Dataset, train: np.ndarray, test: np.ndarray, workers: int) -> tuple[list, list]:
    """Sections on what the pixels show, and the images that are nearly blank."""
    try:
        identical, alike, blank = inspection.duplicates(data, train, test, workers)
    except UserError as error:  # TFDS's records are first decoded here.
        return [[f"The test images could not be compared with the training images. {error}"]], []
    same = [f"{data.name(scored)} = {data.name(trained)}" for scored, trained in identical]
    near = [f"{data.name(scored)} ~ {data.name(trained)}" for scored, trained in alike]
    warning = (
        "Images that look nearly blank. If they should not, check data.pixel_range and data.bands"
    )
    return [
        ["No test image is identical to a training image."] if len(test) and not same else [],
        _section("Test images identical to a training image, which inflates the scores", same),
        _section(
            "Test images that nearly equal a training image (a table's column `group` keeps them "
            "apart from training)",
            near,
        ),
        _section(warning, [data.name(i) for i in blank], most=10),  # Sea, say, is rightly so.
    ], blank


def _small_classes(dataset: Dataset, train: np.ndarray, test: np.ndarray) -> list[str]:
    trained, scored = (collections.Counter(dataset.labels[each].tolist()) for each in (train, test))
    return [
        f"{dataset.classes[label]}: {trained[label]:,} to train on, {scored[label]:,} to score on"
        for label in sorted({*trained, *scored} - {UNLABELLED})
        if trained[label] < _FEW or (len(test) and not scored[label])
    ]


def _verdict(refusals: Sequence[str]) -> list[str]:
    reasons = [f"  {line}" for refusal in refusals for line in refusal.split("\n")]
    return (
        ["Training would not start:", *reasons] if reasons else ["Nothing here prevents training."]
    )


def _section(title: str, lines: Sequence[str], most: int | None = None) -> list[str]:
    shown = [*lines[:most], *(["..."] if most and lines[most:] else [])]
    return [f"{title} ({len(lines):,}):", *(f"  {line}" for line in shown)] if lines else []


def _text(sections: Sequence[Sequence[str]]) -> str:
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)
