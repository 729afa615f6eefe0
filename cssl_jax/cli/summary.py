"""The closing tables, with words for each number."""

import collections
import textwrap
from collections.abc import Iterable, Sequence

import numpy as np

from cssl_jax.cli import tables
from cssl_jax.errors import number_of, printable, quoted, some
from cssl_jax.evaluation import metrics
from cssl_jax.experiment import Outcome
from cssl_jax.report import answer
from cssl_jax.runs import standing
from cssl_jax.runs.results import Results, averaged_tasks, mean_over_trained
from cssl_jax.system.formats import Evaluation, Verdict

_WIDTH = 96
_TASKS_PER_TABLE = 8
_ANSWERS, _VERDICTS = 4, 3


def summarise(outcome: Outcome) -> str:
    run, results, names, files, _ = outcome
    answers = answer.answers(run, results, names)
    is_unscored = _is_unscored(outcome)
    lines = [] if answers or is_unscored else _tasks(outcome)
    for name in names:
        entry = results.evaluations[name]
        if not entry["also"] or is_unscored or (answers and answer.has_answer(entry)):
            continue
        if entry["settings"]["method"] == "attention":
            lines += ["", *_attention(name, entry)]
        else:
            lines += ["", *_wrap(f"{name}: {_caption(entry)}"), *_tables(entry, run.encoder_names)]
            for text in _metrics(entry, run.encoder_names[0]):
                lines += _wrap(f"  {text}", "    ")
    if answers or is_unscored:
        lines += ["", *_answers(outcome, answers)]
    if judged := [*run.history.verdicts.values()]:
        lines += ["", *verdicts(judged), standing.current(run)]
    lines += ["", f"All numbers are in {' and '.join(map(printable, files))}"]
    return "\n".join(["", *lines] if lines[0] else lines)


def verdicts(judged: Sequence[Verdict], every: bool = False) -> list[str]:
    """The last, and the last few before it that were not simply kept."""
    notable = [each for each in judged[:-1] if each["fraction"] < 1][-_VERDICTS:]
    shown = judged if every else [*notable, *judged[-1:]]
    lines = [line for each in shown for line in _wrap(printable(each["words"]), "  ")]
    if len(shown) < len(judged):
        counts = collections.Counter(each["outcome"] for each in judged)
        lines.insert(0, f"Verdicts: {', '.join(f'{n} {word}' for word, n in counts.items())}.")
    return lines


def _is_unscored(outcome: Outcome) -> bool:
    """Whether a run that was to be compared with its start has no score of its last encoder."""
    run, entries = outcome.run, outcome.results.evaluations
    is_scored = any(
        score is not None
        for name in outcome.evaluations
        for table in entries[name]["also"].values()
        for score in [[], *table["trained"]][-1]
    )
    return run.plan.evaluation.compare and bool(run.stages) and not is_scored


def _tasks(outcome: Outcome) -> list[str]:
    lines = ["Tasks"]
    for i, task in enumerate(outcome.run.tasks):
        counts = f"{task['train_images']:,} to train on, {task['test_images']:,} to score"
        lines.append(
            f"  {i}: {printable(task['name'])} ({'held out; ' if task['held_out'] else ''}{counts})"
        )
    if outcome.run.history.verdicts:  # Their drift is of one set of images, and these rows are not.
        return lines
    return lines + _features(outcome.results, outcome.run.encoder_names)


def _answers(outcome: Outcome, answers: Sequence[answer.Answer]) -> list[str]:
    run = outcome.run
    start, images = run.plan.encoder.init_from or "a random encoder", run.trained_images
    method = run.plan.method_names[0] + (" and a whitening map" if run.plan.whitening_step else "")
    adapted = f"{method} adapted it to {number_of(images, 'image')}."
    lines = [f"The start is {printable(start)}. {adapted}"]
    if not images:
        return [f"The start is {printable(start)}. No task has changed it."]
    if len(answers) > _ANSWERS:
        lines.append(f"These are the last {_ANSWERS} of {len(answers)} scored tasks.")
    for about, rows in answers[-_ANSWERS:]:
        lines += ["", f"{printable(about)}:", *_table(rows)]
    if not answers:
        flag = "--config.evaluation.transfer.path=labelled/"
        lines += [
            "Whether that made it better is not known, since no labelled images were scored.",
            "To find out, put a few hundred images into a folder for each class, and run:",
            f"  cssl-jax evaluate {quoted(run.path)} {flag}",
        ]
    return lines


def _features(results: Results, labels: Sequence[str]) -> list[str]:
    if not any(results.features):
        return []
    caption = _wrap(
        "Without labels: the loss at each task's end, and on that task's images the features' "
        "spread (0 if they have collapsed, at most 1) and the number of directions that they use."
    )
    rows = [["", "loss", "spread", "rank"]]
    for label, values in zip(labels, results.features, strict=False):
        shown = ("loss", 3), ("spread", 3), ("effective_rank", 1)
        rows.append([label, *(_number(values.get(key), digits) for key, digits in shown)])
    return ["", *caption, *_table(rows)]


def _caption(entry: Evaluation) -> str:
    settings = entry["settings"]
    if "tasks" in entry:
        scored, source = f"{printable(entry['tasks'][0]['name'])}'s", "its"
    else:
        scored = "each task's"
        source = "all tasks'" if settings.get("scope") == "shared" else "that task's"
    fraction = settings.get("label_fraction", 1)
    images = f"{f'{100 * fraction:g}% of ' if fraction < 1 else ''}{source} training images"
    frozen = "on the frozen encoder's features"
    sgd = "by SGD " if settings.get("protocol") == "paper" else ""
    how = {
        "knn": f"a vote of the {settings.get('knn_neighbors')} nearest of {images}, {frozen}",
        "linear": f"a linear classifier fitted {sgd}to {images}, {frozen}",
        "five_shot": f"the nearest mean of five of {images} for each class, {frozen}",
        "finetune": f"a copy of the encoder, fine-tuned with a new head on {images}",
        "head": "the head, and any adapters, that were trained with that task",
    }[settings["method"]]
    return (
        f"the percentage of {scored} {settings['split']} images that get the right label from "
        f"{how}. Each row is the encoder at one time."
    )


def _tables(entry: Evaluation, labels: Sequence[str]) -> list[str]:
    labelled = zip(labels, [entry["untrained"], *entry["accuracy"]], strict=False)
    rows = {label: values for label, values in labelled if any(v is not None for v in values)}
    if "tasks" in entry:
        return _table([[label, _number(values[0])] for label, values in rows.items()])
    scored = sorted({i for values in rows.values() for i, v in enumerate(values) if v is not None})
    lines = []
    for first in range(0, len(scored), _TASKS_PER_TABLE):
        tasks = scored[first : first + _TASKS_PER_TABLE]
        columns = {f"task {i}": [values[i] for values in rows.values()] for i in tasks}
        if tasks[-1] == scored[-1] and len(scored) > 1:
            columns["mean"] = [mean_over_trained(entry, values) for values in rows.values()]
        cells = zip(rows, *(map(_number, column) for column in columns.values()), strict=True)
        lines += _table([("", *columns), *cells])
    return lines


def _metrics(entry: Evaluation, start: str) -> Iterable[str]:
    if (final := entry["final"]) is not None:
        words = "the last row" if "tasks" in entry else "the last row's mean over its trained tasks"
        if "tasks" not in entry and (averaged := averaged_tasks(entry)) != entry["rows"][-1]:
            words = f"the last row's mean over task {some(averaged)}, as is each row's"
        if (before := mean_over_trained(entry, entry["untrained"])) is not None:
            words += f"; {final - before:+.1f} points from the {start} encoder"
        yield f"Final accuracy {final:.1f}: {words}."
    if (transfer := entry.get("backward_transfer")) is not None:
        yield (
            f"Backward transfer {transfer:+.1f}: how earlier tasks changed after their training "
            "(below 0 is forgetting)."
        )
    if (stability := entry.get("stability")) is not None:
        yield (
            f"Stability {stability:.1f}: how far earlier tasks end below their best "
            "(lower is better)."
        )
    for baseline, plasticity in entry.get("plasticity", {}).items():
        yield (
            f"Plasticity {_number(plasticity)}: accuracy on tasks still to come, less what "
            f"fine-tuning has after them (higher is better; against {baseline})."
        )
    if "train_loss" in entry["also"]:
        train, scored = (entry["also"][name]["trained"] for name in ("train_loss", "loss"))
        own = [(t, i) for t, row in enumerate(train) for i, v in enumerate(row) if v is not None]
        means = [metrics.mean(table[t][i] for t, i in own) for table in (train, scored)]
        yield (
            f"Loss {means[0]} on the training images and {means[1]} on the scored ones: the mean "
            "cross-entropy of a task at its end."
        )


def _attention(name: str, entry: Evaluation) -> list[str]:
    lines = _wrap(
        f"{name}: for each block of the last encoder, how far its heads look in pixels, the "
        "entropy of their attention, and that entropy's std between heads. Means over the "
        "scored tasks."
    )
    measured = (entry["also"][metric] for metric in ("distance", "entropy"))
    last = ([each["untrained"], *each["trained"]][-1] for each in measured)
    distances, entropies = (zip(*filter(None, row), strict=True) for row in last)
    rows = [["", "pixels", "entropy", "spread"]]
    for i, (distance, entropy) in enumerate(zip(distances, entropies, strict=True)):
        cells = np.mean(distance), np.mean(entropy), np.std(entropy, axis=1).mean()
        rows.append([f"block {i}", *(f"{cell:.2f}" for cell in cells)])
    return lines + _table(rows)


def _wrap(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    return tables.lines(rows, words_width=15) if rows else []


def _number(value: float | None, digits: int = 1) -> str:
    return "-" if value is None else f"{value:.{digits}f}"
