"""What a table's caption says of its runs: the probe, the data and the model."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any

from cssl_jax.errors import listed
from cssl_jax.models.encoders import SIZES
from cssl_jax.report.groups import Snapshot

_PROBES = {
    **{"linear": "linear-probe", "knn": "k-NN", "five_shot": "five-shot"},
    **{"finetune": "fine-tuning", "head": "own-head"},
}
_DATA = {
    **{"cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "stl10": "STL-10", "digits": "the digits"},
    **{"imagenet": "ImageNet", "imagenet100": "ImageNet-100", "domainnet": "DomainNet"},
}
_FAMILIES = {"resnet": "ResNet", "vit": "ViT", "swin": "Swin"}


def probe(settings: dict[str, Any]) -> str:
    return _PROBES.get(settings["method"], settings["method"])


def setting(runs: Sequence[Snapshot], settings: dict[str, Any] | None = None) -> str:
    """Two sentences, of which the first starts with "on"."""
    data = _either(f"{_data(run)} ({_tasks(run)})" for run in runs)
    if settings:
        entries = filter(None, (run.entry(settings) for run in runs))
        if other := _either(task["name"] for entry in entries for task in entry.get("tasks", ())):
            data = f"{other}, after training on {data}"
        fraction = settings.get("label_fraction", 1)
        labels = f", with {100 * fraction:g}% of the labels" if fraction < 1 else ""
        protocol = ", by the paper's protocol" if settings.get("protocol") == "paper" else ""
        data = f"the {settings.get('split', 'test')} images of {data}{labels}{protocol}"
    objectives = {run.plan.method_titles[0] for run in runs}
    objective = f", and the objective is {objectives.pop()}" if len(objectives) == 1 else ""
    return f"on {data}. The encoder is {_either(map(_model, runs))}{objective}."


def _either(words: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(words))


def _data(run: Snapshot) -> str:
    data, domains = run.plan.data, run.plan.scenario.domains
    if data.name == "folder":
        return listed(domains, 6) or PurePath(data.path).stem
    return _DATA.get(data.name, data.name)


def _tasks(run: Snapshot) -> str:
    kind, held = run.plan.scenario.kind, sum(task["held_out"] for task in run.tasks)
    if len(run.tasks) == 1:
        return "one task"
    incremental = f"{kind}-incremental " if kind in ("class", "data", "domain") else ""
    return f"{len(run.tasks)} {incremental}tasks" + (f", {held} held out" if held else "")


def _model(run: Snapshot) -> str:
    encoder, size = run.plan.encoder, f"at {run.plan.data.image_size} px"
    if run.start:
        name = run.start["name"]
        return f"{name if run.start['revision'] else PurePath(name).name} {size}"
    family, variant = re.split(r"_|(?<=resnet)", encoder.name, maxsplit=1)
    depths, width, *_ = SIZES[encoder.name]
    if encoder.depths not in ((), depths) or encoder.width not in (0, width):
        return f"a resized {_FAMILIES[family]} {size}"
    return f"{_FAMILIES[family]}-{variant if variant.isdecimal() else variant[0].upper()} {size}"
