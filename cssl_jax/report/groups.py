"""The runs of a report, and which of them are seeds of one experiment."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any

from cssl_jax.config import keys
from cssl_jax.report import answer
from cssl_jax.runs import provenance, standing
from cssl_jax.runs.directory import Run
from cssl_jax.system.formats import Evaluation

# Where runs differ in these a label says so, even if their methods already tell them apart.
_HEADLINE = ("data.name", "scenario.num_tasks", "scenario.held_out", "encoder.name", "train.epochs")
_PLAIN = r"\w+(:transfer=[^=]*)?"  # An evaluation's name, where it changes no other setting.


class Snapshot:
    """A run's files, read once, since it may still be training."""

    def __init__(self, directory: Run, name: str) -> None:
        self.directory, self.name, self.plan = directory, name, directory.plan
        self.title = ", ".join(self.plan.method_names)
        own = {f"own {section}": words for section, words in self.plan.own_methods.items()}
        self.config = keys.flatten(self.plan.to_dict()) | own
        self.tasks, self.stages = directory.tasks, directory.stages
        self.times = directory.encoder_names
        self.is_finished, self.results = directory.is_finished(), directory.results()
        self.start, self.current = provenance.start(directory.files), standing.current(directory)
        self.verdicts = [*directory.history.verdicts.values()]

    def answers(self) -> list[answer.Answer]:
        """By the run's own settings, and those on other data."""
        own = [name for name in self.results.evaluations if re.fullmatch(_PLAIN, name)]
        return answer.answers(self.directory, self.results, own)

    def entry(self, settings: dict[str, Any]) -> Evaluation | None:
        name = self.results.find(settings)
        return self.results.evaluations[name] if name else None

    def final_entry(self, settings: dict[str, Any]) -> Evaluation | None:
        """None unless the run is finished and its last encoder has been scored."""
        entry = self.entry(settings)
        is_final = entry and self.is_finished and len(entry["rows"]) == len(self.stages)
        return entry if is_final else None

    def features(self, time: int) -> dict[str, float | None]:
        """The statistics of the encoder at `times[time]`."""
        return dict(enumerate(self.results.features)).get(time, {})

    def stored_encoders(self) -> list[tuple[int | None, str]]:
        """The task after which each was stored, and the words for that time."""
        pairs = zip(self.directory.encoder_tasks, self.times, strict=True)
        return [pair for pair in pairs if self.directory.has_encoder(pair[0])]


@dataclasses.dataclass(frozen=True)
class Group:
    label: str
    runs: Sequence[Snapshot]
    title: str  # The label for a paper.

    @property
    def finished(self) -> list[Snapshot]:
        return [run for run in self.runs if run.is_finished]

    @property
    def example(self) -> Snapshot:
        """The run that stands for the group in what cannot be averaged."""
        return (self.finished or self.runs)[0]

    @property
    def task_names(self) -> list[str]:
        names = zip(*([task["name"] for task in run.tasks] for run in self.runs), strict=True)
        return [each[0] if len(set(each)) == 1 else "(differs by seed)" for each in names]


def read(directories: Sequence[Run]) -> list[Snapshot]:
    """Each run is named after its directory, or its whole path where that is not enough."""
    names = [each.path.name or str(each.path) for each in directories]
    return [
        Snapshot(each, name if names.count(name) == 1 else str(each.path))
        for each, name in zip(directories, names, strict=True)
    ]


def group(runs: Sequence[Snapshot]) -> list[Group]:
    sets: list[list[Snapshot]] = []
    for run in runs:
        own = next((s for s in sets if all(_are_seeds(run, other) for other in s)), None)
        if own:
            own.append(run)
        else:
            sets.append([run])
    examples = [each[0] for each in sets]
    titles = _titles(examples)
    labels = _labels(examples, [run.title for run in examples]), _labels(examples, titles)
    return list(map(Group, labels[0], sets, labels[1]))


def differing_keys(a: Snapshot, b: Snapshot) -> set[str]:
    return keys.differences(a.plan, b.plan).keys() - {"seed"}


def evaluations(runs: Sequence[Snapshot]) -> dict[str, dict[str, Any]]:
    """The settings of each evaluation, by name. In two runs, one name can mean other settings."""
    by_name: dict[str, list[dict[str, Any]]] = collections.defaultdict(list)
    for run in runs:
        for name, entry in run.results.evaluations.items():
            if not any(entry["settings"] in known for known in by_name.values()):
                by_name[name].append(entry["settings"])
    named = {}
    for name, variants in by_name.items():
        for own in variants:
            telling = [f"{k}={v}" for k, v in own.items() if any(o.get(k) != v for o in variants)]
            named[f"{name} ({', '.join(telling)})" if telling else name] = own
    return named


def _are_seeds(a: Snapshot, b: Snapshot) -> bool:
    """A second run of one seed is no further sample, so it starts a group of its own."""
    alike = a.title == b.title and not differing_keys(a, b)
    return alike and a.plan.seed != b.plan.seed and _have_same_data(a, b)


def _have_same_data(a: Snapshot, b: Snapshot) -> bool:
    if a.tasks == b.tasks:
        return True
    # Where the seed cuts the tasks, each seed has other fingerprints.
    is_cut_by_seed = all(_is_cut_by_seed(run) for run in (a, b))
    return is_cut_by_seed and a.plan.seed != b.plan.seed and _outline(a) == _outline(b)


def _is_cut_by_seed(run: Snapshot) -> bool:
    scenario = run.plan.scenario
    at_random = all(task["name"].startswith("part ") for task in run.tasks)  # Also under `auto`.
    return at_random or scenario.class_order == "seeded" or scenario.fraction < 1


def _outline(run: Snapshot) -> tuple:
    """What is known of a run's data that no seed changes."""
    scenario = run.plan.scenario
    test = sum(task["test_images"] for task in run.tasks)
    train = sum(task["train_images"] for task in run.tasks) if scenario.fraction == 1 else None
    return run.plan.data.path, len(run.tasks), None if scenario.skipped else (test, train)


def _titles(runs: Sequence[Snapshot]) -> list[str]:
    """An objective that all share is left to the caption."""
    pairs = [run.plan.method_titles for run in runs]
    if len({objective for objective, _ in pairs}) == 1:
        return [strategy for _, strategy in pairs]
    trains = [run.plan.objective.takes_gradient for run in runs]
    return [" + ".join(pair) if own else pair[0] for pair, own in zip(pairs, trains, strict=True)]


def _labels(runs: Sequence[Snapshot], methods: Sequence[str]) -> list[str]:
    """Each run's `methods`, with whatever else tells it from the others."""
    telling: set[str] = set()
    for (a, of_a), (b, of_b) in itertools.combinations(zip(runs, methods, strict=True), 2):
        differing = differing_keys(a, b)
        if "encoder.name" in differing:  # A name brings its sizes.
            differing = {k for k in differing if k == "encoder.name" or "encoder." not in k}
        # Methods bring their recipes, whose keys would swamp the label.
        telling |= differing if of_a == of_b else differing.intersection(_HEADLINE)
        if a.plan.data.path != b.plan.data.path and not _have_same_data(a, b):
            telling.add("data.path")
    labels = []
    for run, name in zip(runs, methods, strict=True):
        own = [f"{key}={value}" for key, value in run.config.items() if key in telling]
        labels.append(f"{name} ({', '.join(own)})" if own else name)
    return [
        label if labels.count(label) == 1 else f"{label} [{run.name}]"
        for label, run in zip(labels, runs, strict=True)
    ]
