"""Which of a stream's images are the tasks that a run has begun, and which are new ones.

A task is known by its images' content, so its folder may be renamed, moved or copied, and
whatever no task has is new.
`arrange` is the whole policy, and touches no file.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from cssl_jax.data import names, readers
from cssl_jax.data.dataset import UNLABELLED, Dataset, Deliveries
from cssl_jax.data.layouts.walking import Folder
from cssl_jax.data.manifest import moved_note, on_one_side
from cssl_jax.data.scenarios import Scenario
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import NothingYetError, UserError, number_of, printable, some
from cssl_jax.system import paths

_LATE = re.compile(r" \(\d+\)$")  # Ends the name of a task of late images.


class Member(NamedTuple):
    """One of a task's images, as the run stores it."""

    content: str  # From `Dataset.identify`.
    label: int
    is_test: bool
    group: int = 0  # From `Dataset.groups`.
    picture: int = 0  # From `Source.picture`.

    @property
    def keys(self) -> Iterable[str | int]:
        """An image that shares one of these is of the same unit."""
        return filter(None, (self.content, self.group, self.picture))


class Available(NamedTuple):
    """An image that is in the inbox now."""

    content: str
    is_test: bool
    file: object  # For messages.
    row: int = 0  # In the data set.


class Delivery(NamedTuple):
    """The images of a task, or of what may become one."""

    name: str
    images: Sequence[Available]
    members: Sequence[Member] = ()  # Where the split was fixed earlier.


@dataclasses.dataclass(frozen=True)
class History:
    """What a run has fixed: the tasks that it has begun, and the indices of its classes."""

    tasks: Sequence[str] = ()
    classes: Sequence[str] = ()
    # By task. One that has no stored members is the folder of its name.
    members: Mapping[int, Sequence[Member]] = dataclasses.field(default_factory=dict)
    earlier: Deliveries = dataclasses.field(default_factory=Deliveries)  # At the last start.
    # By name and in order: tasks that were taken, and were rolled back or have not begun.
    pending: Mapping[str, Sequence[Member]] = dataclasses.field(default_factory=dict)
    trains_weights: bool = False  # Then a few late images are too few for a task, and wait.
    keeps_rest: bool = False  # Whether a task that has lost images goes on with the others.


def read(settings: DataSettings, scenario: Scenario, history: History) -> Dataset:
    """A run's data. The tasks of an open-ended run are their domains."""
    if not scenario.is_open_ended:
        return readers.read(settings, scenario.domains)
    if scenario.is_growing:  # It is a stream of one folder, whose later images all come late.
        dataset = readers.read(settings)
        own = paths.absolute(settings.path).name if settings.path else ""
        name = next(iter([*history.tasks, *history.pending]), own or settings.name)
        dataset = dataclasses.replace(dataset, domain_names=(name,), domains=0 * dataset.labels)
        if dataset.is_test.all():
            return dataset
    else:
        seen = {*history.tasks, *history.earlier.passed_over}
        dataset = readers.read_as_found(settings, (), "data.path", seen)
    if dataset.domains is None:
        raise UserError(
            f"scenario.kind is stream, but {dataset.origin} has no tasks.\n"
            "A stream is a folder for each task, or a manifest with the column task."
        )
    if not history.tasks if scenario.is_growing else dataset.layout == "manifest":
        # These are not half copied, however small.
        settings = dataclasses.replace(settings, min_images=0)
    earlier, as_found = [*itertools.chain(*history.members.values())], dataset.is_test
    dataset = on_one_side(dataset, known_sides(dataset, earlier))
    inbox = collections.defaultdict(list)
    contents, pictures, retagged = _contents(earlier), {each.picture for each in earlier}, 0
    for row, image in enumerate(dataset.images):
        available = Available(image.identity(), bool(dataset.is_test[row]), image, row)
        is_copy = available.content not in contents and image.picture() in pictures
        if is_copy and not available.is_test:
            retagged += 1
        else:
            inbox[dataset.domain_names[dataset.task_numbers[row]]].append(available)
    tasks, deliveries, notes = arrange(inbox, dataset.deliveries, history, settings)
    if retagged:
        notes.append(
            f"These images are not new, since only their metadata have changed: {retagged:,}."
        )
    if not tasks:
        if any(name in inbox or "arriving" in why for name, why in deliveries.waiting.items()):
            raise NothingYetError("\n".join([*map(printable, notes), "No task is ready yet."]))
        problem = f"There are no usable images in {dataset.origin}. Add a folder for each task."
        raise UserError("\n".join([problem, *map(printable, notes[:3]), *dataset.faults[:1]]))
    new = [image.row for task in tasks if not task.members for image in task.images]
    notes += moved_note(as_found[new], dataset.is_test[new])
    if idle := np.count_nonzero(dataset.is_test[new] & (dataset.labels[new] == UNLABELLED)):
        notes.append(f"Left out, as they have no label and their group is for testing: {idle:,}.")
    dataset = dataclasses.replace(dataset, deliveries=deliveries).with_notes(notes)
    dataset = readers.with_pixel_range(_in_tasks(dataset, tasks, history.classes))
    for task in () if settings.clip else range(len(history.tasks), len(tasks)):
        if words := readers.clipping(dataset.subset(np.flatnonzero(dataset.domains == task))):
            raise UserError(
                f"{printable(tasks[task].name)} does not fit the run's range. {words}\nTo keep all "
                "values, start a new run with --config.data.pixel_range=BLACK,WHITE. To cut them "
                "off, add --config.data.clip=True"
            )
    return dataset


def members(dataset: Dataset, images: np.ndarray) -> list[Member]:
    groups = 0 * images if dataset.groups is None else dataset.groups[images]
    columns = (each.tolist() for each in (dataset.labels[images], dataset.is_test[images], groups))
    own = [dataset.images[i] for i in images.tolist()]
    return [*map(Member, (each.identity() for each in own), *columns, (e.picture() for e in own))]


def known_sides(dataset: Dataset, earlier: Iterable[Member]) -> dict[int, bool]:
    """For each unit that has one of these images, or their group, whether it is for testing."""
    sides = {key: each.is_test for each in earlier for key in each.keys}
    found = zip(
        dataset.units.tolist(), members(dataset, np.arange(len(dataset.units))), strict=True
    )
    return {unit: sides[key] for unit, each in found for key in each.keys if key in sides}


def inbox_names(settings: DataSettings) -> list[str] | None:
    """Its folders and files. None for a manifest, or an inbox on another machine."""
    try:
        top = Folder(paths.locate(settings.path), settings)
        return [names.composed(n) for n in [folder.name for folder in top.folders()] + top.files()]
    except UserError:
        return None


def arrange(
    inbox: Mapping[str, Sequence[Available]],
    found: Deliveries,
    history: History,
    settings: DataSettings,
) -> tuple[list[Delivery], Deliveries, list[str]]:
    """The history's tasks, empty where they are gone, and then the new ones.

    `inbox` has the images of each folder, and `found` what reading it has set aside. Also returns
    all that is set aside in the end, and notes for the user.
    """
    folders, tasks, notes = dict(inbox), [], list[str]()
    available = {image.content: image for images in inbox.values() for image in images}
    owners = {each.content: task for task, own in history.members.items() for each in own}
    for task, name in enumerate(history.tasks):
        stored = history.members.get(task)
        if stored is None:
            tasks.append(Delivery(name, folders.pop(name, [])))
        elif all(each.content in available for each in stored):
            tasks.append(Delivery(name, [available[each.content] for each in stored], stored))
        else:
            rest = _rest(stored, available) if history.keeps_rest else []
            tasks.append(Delivery(name, [available[each.content] for each in rest], rest))
            had_tests, has_tests = (any(each.is_test for each in own) for own in (stored, rest))
            if had_tests > has_tests if history.keeps_rest else name in folders:
                notes.append(
                    f"{name} has lost images since it was task {task}, so it is no longer scored."
                )
        owners |= dict.fromkeys(_contents(tasks[-1].images), task)

    # Folders such as `done/`, which hold only what was taken, have no place in the order.
    fresh = {name for name, images in folders.items() if _contents(images) - owners.keys()}
    named = {_LATE.sub("", name) for name in [*history.tasks, *history.pending]}
    order = names.in_order(named | fresh, settings.dates, notes if fresh - named else [])
    ranks = {name: i for i, name in enumerate(order)}

    def rank(name: str) -> int:
        return ranks.get(name, ranks.get(_LATE.sub("", name), len(ranks)))

    folders = {name: folders[name] for name in sorted(folders, key=rank)}
    candidates = _candidates(folders, history.pending, owners, rank)
    new, deliveries = _decide(candidates, found, history, settings, owners, rank)
    notes += _told(deliveries, history.earlier)
    explained = {*(task.name for task in new), *deliveries.waiting, *deliveries.passed_over}
    gone = [name for name, own in history.pending.items() if not _mostly_in(own, available)]
    if gone := [name for name in gone if name not in explained]:
        notes.append(f"Left out, as the images are gone: {some(gone)}.")
    return tasks + new, deliveries, notes


def _rest(task: Sequence[Member], available: Collection[str]) -> list[Member]:
    """Its training images that are left. Its scores compare only with all its test images."""
    left = [each for each in task if each.content in available]
    train = [each for each in left if not each.is_test]
    has_tests = len(left) - len(train) == sum(each.is_test for each in task)
    return left if train and has_tests else train


def _candidates(
    folders: Mapping[str, Sequence[Available]],
    pending: Mapping[str, Sequence[Member]],
    begun: Collection[str],
    rank: Callable[[str], int],
) -> list[Delivery]:
    """The folders, and the pending tasks that have moved, in the order in which they are taken."""
    rest = {name: Delivery(name, images) for name, images in folders.items()}
    if not pending:
        return list(rest.values())
    held = {name: _contents(images) for name, images in folders.items()}
    available = {image.content: image for images in folders.values() for image in images}
    known = set(begun).union(*map(_contents, pending.values()))
    ordered, moved = [], set[str]()
    for name, stored in pending.items():
        contents = _contents(stored)
        # A renamed folder that has gained images is read afresh, and so trained whole.
        has_grown = any(contents < own and own & known == contents for own in held.values())
        if not contents.isdisjoint(held.get(name, ())):
            ordered.append(rest.pop(name))
        elif not has_grown and (left := _mostly_in(stored, available)):
            ordered.append(Delivery(name, [available[each.content] for each in left], left))
            moved |= contents
    holders = []  # Such as `done/`. They come last, when the tasks in them have been taken.
    for name, folder in rest.items():
        if moved.isdisjoint(held[name]):
            sooner = [i for i, each in enumerate(ordered) if rank(each.name) < rank(name)]
            ordered.insert(max(sooner, default=-1) + 1, folder)
        else:
            holders.append(folder)
    return ordered + holders


def _decide(
    candidates: Sequence[Delivery],
    found: Deliveries,
    history: History,
    settings: DataSettings,
    owners: dict[str, int],
    rank: Callable[[str], int],
) -> tuple[list[Delivery], Deliveries]:
    """Each candidate is taken, waits or is passed over.

    `owners` has the task of each image that is taken, and gains those of the new tasks.
    """
    waiting, passed_over = dict(found.waiting), dict(found.passed_over)
    begun, declined, new = list(history.tasks), set(history.earlier.declined), list[Delivery]()

    def take(delivery: Delivery, fresh: Sequence[Available]) -> None:
        taken, name = begun + [task.name for task in new], delivery.name
        choices = itertools.chain([name], (f"{name} ({n})" for n in itertools.count(2)))
        new.append(delivery._replace(name=next(each for each in choices if each not in taken)))
        owners.update(dict.fromkeys(_contents(fresh), len(taken)))

    for candidate in candidates:
        name, images, stored = candidate
        known = sorted({owners[each.content] for each in images if each.content in owners})
        fresh = [i for i in images if i.content not in owners and i.content not in declined]
        if stored:
            if fresh:  # Or they were late images, and their folder has been taken whole.
                take(candidate, fresh)
            continue
        is_late = name in begun or 2 * len(fresh) <= len(images)
        if all(each.is_test for each in fresh):
            waiting.pop(name, None)
            if fresh:
                files = _files(name, fresh)
                passed_over[name] = (
                    f"The only new images are test images, so there is no new task: {files}."
                )
            elif name not in begun:
                whose = f"Its images are those of task {some(known)}."
                passed_over[name] = whose if known else "You chose to ignore it."
            continue
        # A test set may serve several tasks, but no image is learned from twice.
        contents = _contents(fresh)
        own = [i for i in images if i.content in contents or (i.is_test and not is_late)]
        if len(own) < settings.min_images and (history.trains_weights or not is_late):
            has = number_of(len(own), "new image")
            waiting.setdefault(name, f"It has {has}, and data.min_images is {settings.min_images}.")
        if name in waiting:
            continue
        is_early = begun and rank(name) < rank(begun[-1]) and name not in history.earlier.waiting
        was_taken = contents <= _contents(history.pending.get(name, ()))
        if settings.new_images == "ignore" and (is_late or is_early) and not was_taken:
            declined |= contents
            passed_over[name] = f"You chose to ignore {len(fresh):,} of its images."
        else:
            take(Delivery(name, own), fresh)
    for name in set(begun) - {each.name for each in candidates}:  # Emptied, and not waited for.
        waiting.pop(name, None)
    return new, Deliveries(waiting, passed_over, tuple(sorted(declined)))


def _in_tasks(dataset: Dataset, tasks: Sequence[Delivery], known: Sequence[str]) -> Dataset:
    """With a domain for each task, and any new classes after those that are `known`."""
    spelt = {names.plain(name): name for name in known}
    classes = [spelt.get(names.plain(name), name) for name in dataset.classes]
    found = ["" if label == UNLABELLED else classes[label] for label in dataset.labels.tolist()]
    copies = collections.defaultdict(list)
    for file, domain, label in zip(dataset.images, dataset.task_numbers, found, strict=True):
        folder = dataset.domain_names[domain]
        copies[file.identity()].append((folder, label, PurePath(str(file)).parent.name))

    ordered, rows = list(known), list[tuple[int, int, str, bool]]()
    for task, (name, images, stored) in enumerate(tasks):
        labels = [_label(m, copies[m.content], name, known) for m in stored]
        labels = labels or [found[image.row] for image in images]
        ordered += sorted({*labels} - {"", *ordered}, key=classes.index)
        sides = [each.is_test for each in stored] or [image.is_test for image in images]
        for image, label, side in zip(images, labels, sides, strict=True):
            if label or not side:  # Otherwise it can be neither trained nor scored on.
                rows.append((image.row, task, label, side))
    label_of = {name: label for label, name in enumerate(ordered)} | {"": UNLABELLED}
    table = np.array([(row, task, label_of[label], side) for row, task, label, side in rows], int)
    kept, domains, numbers, is_test = table.reshape(-1, 4).T
    return dataclasses.replace(
        dataset.subset(kept),
        classes=tuple(ordered),
        labels=numbers.astype(np.int32),
        is_test=is_test.astype(bool),
        domain_names=tuple(task.name for task in tasks),
        domains=domains.astype(np.int32),
    )


def _label(
    member: Member, copies: Sequence[tuple[str, str, str]], task: str, known: Sequence[str]
) -> str:
    """Its class now, which the user may have corrected. A copy is its task, class and parent.

    Outside its task's folder only a known class counts, since `done/day1/` looks like one too.
    """
    stored = "" if member.label == UNLABELLED else known[member.label]
    own = [each[1:] for each in copies if each[0] in (task, _LATE.sub("", task))]
    # Many loose images beside the class folders make all of them read as unlabelled.
    found = [label or stored * (parent == stored) for label, parent in own]
    found = [label for label in found if label or not member.is_test]
    found = found or [name for _, *both in copies for name in both if name and name in known]
    return stored if stored in found or not found else found[0]


def _contents(images: Sequence[Available | Member]) -> set[str]:
    return {image.content for image in images}


def _mostly_in(task: Sequence[Member], available: Collection[str]) -> list[Member]:
    """Those that are available, if they are most of the task. Another folder may share a few."""
    found = [each for each in task if each.content in available]
    is_enough = 2 * len(found) > len(task) and not all(each.is_test for each in found)
    return found if is_enough else []


def _files(folder: str, images: Sequence[Available]) -> str:
    return some([str(image.file).rpartition(f"{folder}/")[2] for image in images], 3)


def _told(deliveries: Deliveries, earlier: Deliveries) -> Iterator[str]:
    """What waits is told every time, and what is passed over in full only once."""
    about = collections.defaultdict(list)
    for name, why in deliveries.waiting.items():
        about["Waiting", why].append(name)
    for name, why in deliveries.passed_over.items():
        if earlier.passed_over.get(name) == why:
            why = "`cssl-jax status` gives the reason."
        about["Passed over", why].append(name)
    return (f"{verb}: {some(own)}. {why}" for (verb, why), own in about.items())
