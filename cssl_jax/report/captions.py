"""The sentences of a report: what a probe measures, what was run, and the guard's verdicts."""

import collections
import dataclasses
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from cssl_jax.errors import listed, number_of, printable
from cssl_jax.runs.store import RunStore
from cssl_jax.system.formats import OUTCOME_WORDS, Evaluation, Verdict

if TYPE_CHECKING:  # It imports JAX.
    from cssl_jax.report.groups import Snapshot

_WIDTH = 96
_EARLIER_VERDICTS = 3
_PROBES = {  # The name of each, and what gives an image its label.
    "knn": ("k-NN", "a vote of the {k} nearest of {images}, {frozen}"),
    "linear": ("linear probe", "a linear classifier fitted {by_sgd}to {images}, {frozen}"),
    "five_shot": ("five-shot", "the nearest mean of five of {images} for each class, {frozen}"),
    "finetune": ("fine-tuning", "a copy of the encoder, fine-tuned with a new head on {images}"),
    "head": ("own head", "the head, and any adapters, that were trained with that task"),
}
_PUBLISHED = ("CIFAR-10", "CIFAR-100", "STL-10", "ImageNet", "ImageNet-100", "DomainNet")
_DATA = {name.lower().replace("-", ""): name for name in _PUBLISHED} | {"digits": "the digits"}


def wrap(text: str, indent: str = "") -> list[str]:
    """The lines of a paragraph, for a terminal."""
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(printable(text), _WIDTH, subsequent_indent=indent, **options)


def outcome(stored: str) -> str:
    return OUTCOME_WORDS.get(stored, stored)


def verdicts(judged: Sequence[Verdict], every: bool = False) -> list[str]:
    """The last verdict, and the last few before it that were not fully accepted or were novel."""
    notable = [
        verdict
        for verdict in judged[:-1]
        if verdict["fraction"] < 1 or ((new := verdict.get("novelty")) and new["is_unlike"])
    ]
    shown = judged if every else [*notable[-_EARLIER_VERDICTS:], *judged[-1:]]
    lines = [line for verdict in shown for line in wrap(verdict["words"], "  ")]
    if len(shown) < len(judged):
        counts = collections.Counter(outcome(verdict["outcome"]) for verdict in judged)
        lines.insert(0, f"Verdicts: {', '.join(f'{n} {word}' for word, n in counts.items())}.")
    return lines


def probe(settings: dict[str, Any]) -> str:
    method = settings["method"]
    return _PROBES[method][0] if method in _PROBES else method


def is_plain(name: str) -> bool:
    """Whether an evaluation of this name changes no setting but the data."""
    return bool(re.fullmatch(r"\w+(:transfer=[^=]*)?", name))


def scored(run: RunStore, entry: Evaluation) -> list[str]:
    """The name of each set of images in an evaluation. A run's only task goes by its data."""
    if "tasks" in entry or run.is_stream or len(run.tasks) > 1:
        return [task["name"] for task in entry.get("tasks", run.tasks)]
    return [run.stage_name(0)]


def accuracy(entry: Evaluation) -> str:
    """What the numbers of an evaluation's matrix are. It starts in lower case."""
    settings = entry["settings"]
    if "tasks" in entry:
        images, source = entry["tasks"][0]["name"], "its"
    else:
        images = "each task"
        source = "all tasks'" if settings.get("scope") == "shared" else "that task's"
    fraction = settings.get("label_fraction", 1)
    part = f"{100 * fraction:g}% of " if fraction < 1 else ""
    how = _PROBES[settings["method"]][1].format(
        images=f"{part}{source} training images",
        frozen="on the frozen encoder's features",
        k=settings.get("knn_neighbors"),
        by_sgd="by SGD " if settings.get("protocol") == "paper" else "",
    )
    return (
        f"the percentage of {images}'s {settings['split']} images that get the right label from "
        f"{how}. Each row is the encoder at one time."
    )


def setting(runs: Sequence["Snapshot"], settings: dict[str, Any] | None = None) -> str:
    """Sentences on some runs' data, encoder and training. The first starts with "on"."""
    data = _either(map(_data, runs))
    if settings:
        entries = filter(None, (run.entry(settings) for run in runs))
        if other := _either(task["name"] for entry in entries for task in entry.get("tasks", ())):
            data = f"{other}, after training on {data}"
        fraction = settings.get("label_fraction", 1)
        labels = f", with {100 * fraction:g}% of the labels" if fraction < 1 else ""
        protocol = ", by the paper's protocol" if settings.get("protocol") == "paper" else ""
        data = f"the {settings.get('split', 'test')} images of {data}{labels}{protocol}"
    encoder = _either(f"{_encoder(run)} at {run.plan.data.image_size} px" for run in runs)
    objectives = {run.plan.method_titles[0] for run in runs}
    objective = f", and the objective is {objectives.pop()}" if len(objectives) == 1 else ""
    length = _either(_length(run) for run in runs if run.plan.trains_weights)
    training = f" Each task trains for {length}." if length else ""
    return f"on {data}. The encoder is {encoder}{objective}.{training}"


def _length(run: "Snapshot") -> str:
    train = run.plan.train
    count, unit = (train.epochs, "epoch") if train.epochs >= 0 else (train.steps, "step")
    return number_of(count, unit)


def _either(words: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(words))


def _data(run: "Snapshot") -> str:
    data, scenario = run.plan.data, run.plan.scenario
    name = _DATA.get(data.name, data.name)
    if data.name == "folder":
        name = listed(scenario.domains, 6) or PurePath(data.path).stem
    if len(run.tasks) == 1:
        return f"{name} (one task)"
    kind = f"{scenario.kind}-incremental " if scenario.kind in ("class", "data", "domain") else ""
    held_out = sum(task["held_out"] for task in run.tasks)
    return f"{name} ({len(run.tasks)} {kind}tasks{f', {held_out} held out' if held_out else ''})"


def _encoder(run: "Snapshot") -> str:
    if source := run.pretrained:
        return source["name"] if source["revision"] else PurePath(source["name"]).name
    encoder = run.plan.encoder
    family = type(encoder.build(run.plan.data.image_size)).__name__
    variant = encoder.name.removeprefix(family.lower()).lstrip("_")
    if encoder.with_sizes() != dataclasses.replace(encoder, depths=(), width=0).with_sizes():
        return f"a custom-sized {family}"
    return f"{family}-{variant if variant.isdecimal() else variant[0].upper()}"
