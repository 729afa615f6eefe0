"""Which of a stream's images are the tasks that a run has begun, and which are new ones.

A task is known by its images' content, so its folder may be renamed, moved or copied.
"""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cssl_jax.data.dataset import UNLABELLED, Dataset, DataSettings, Deliveries
from cssl_jax.data.sources.naming import task_order
from cssl_jax.errors import NothingYetError, UserError, number_of, printable, some

_LATE = re.compile(r" \(\d+\)$")  # Ends the name of a task of late images.
Rank = Callable[[str], int]  # A name's place in the tasks' order.


class Member(NamedTuple):
    """One of a task's images."""

    content: str
    label: int
    is_test: bool


@dataclasses.dataclass(frozen=True)
class Past:
    """What a run has fixed: the tasks that it has begun, and the indices of its classes."""

    tasks: Sequence[str] = ()
    classes: Sequence[str] = ()
    # By task. The first release stored none, so its tasks are the folders of their names.
    members: Mapping[int, Sequence[Member]] = dataclasses.field(default_factory=dict)
    earlier: Deliveries = dataclasses.field(default_factory=Deliveries)  # At the last start.
    undoing: Callable[[int], str] | None = None  # The command that goes back to before a task.
    # By name and in order: tasks that were taken, and were rolled back or have not begun.
    pending: Mapping[str, Sequence[Member]] = dataclasses.field(default_factory=dict)

    @property
    def seen(self) -> Collection[str]:
        return {*self.tasks, *self.earlier.passed_over}


class _Offer(NamedTuple):
    """Images that may become a task: a folder's, or those of a pending task that has moved."""

    name: str
    images: np.ndarray
    members: Sequence[Member] = ()  # Of the latter.


def members(dataset: Dataset, task: int) -> list[Member]:
    own = np.flatnonzero(dataset.domains == task).tolist()
    return [
        Member(dataset.identify(i), int(dataset.labels[i]), bool(dataset.is_test[i])) for i in own
    ]


def continued(dataset: Dataset, past: Past, settings: DataSettings) -> Dataset:
    """With the past's tasks first, empty where they are gone, and new classes after the past's."""
    assert dataset.domains is not None
    contents = [*map(dataset.identify, range(len(dataset.labels)))]
    folders = {n: np.flatnonzero(dataset.domains == i) for i, n in enumerate(dataset.domain_names)}
    folders = {name: own for name, own in folders.items() if len(own)}
    places, tasks, notes = {content: i for i, content in enumerate(contents)}, [], list[str]()
    for task, name in enumerate(past.tasks):
        if task not in past.members:
            tasks.append(folders.pop(name, np.zeros(0, int)))
            continue
        found = [places[each.content] for each in past.members[task] if each.content in places]
        tasks.append(np.array(found if len(found) == len(past.members[task]) else [], int))
        if name in folders and not len(tasks[-1]):
            notes.append(f"{name} has lost images since it was task {task}, so is scored no more.")
    owners = {each.content: task for task, own in past.members.items() for each in own}
    owners |= {contents[i]: task for task, own in enumerate(tasks) for i in own}
    # Folders such as `done/`, which hold only what was taken, have no place in the order.
    fresh = [name for name, own in folders.items() if any(contents[i] not in owners for i in own)]
    named = [_LATE.sub("", name) for name in [*past.tasks, *past.pending]]
    order = task_order.in_order([*named, *fresh], settings, notes if {*fresh} - {*named} else [])
    ranks = {name: i for i, name in enumerate(order)}

    def rank(name: str) -> int:
        return ranks.get(name, ranks.get(_LATE.sub("", name), len(ranks)))

    folders = {name: folders[name] for name in sorted(folders, key=rank)}
    offers = _offers(past, folders, contents, owners, rank)
    new, deliveries = _new_tasks(dataset, past, settings, offers, contents, owners, rank)
    notes += _told(deliveries, past.earlier)
    explained = {*new, *deliveries.waiting, *deliveries.passed_over}
    gone = [name for name, own in past.pending.items() if not _at_hand(own, places)]
    if gone := [name for name in gone if name not in explained]:
        notes.append(f"Left out, as the images are gone: {some(gone)}.")
    if not (names := [*past.tasks, *new]):
        fault = f"\n{dataset.faults[0]}" if dataset.faults else ""
        if any(name in folders or "arriving" in why for name, why in deliveries.waiting.items()):
            raise NothingYetError("\n".join([*map(printable, notes), "No task is ready yet."]))
        problem = f"There are no usable images in {dataset.origin}. Add a folder for each task."
        raise UserError("\n".join([problem, *map(printable, notes[:3])]) + fault)

    fixed = {task: own for task, own in past.members.items() if len(tasks[task])}
    fixed |= {i: each.members for i, each in enumerate(new.values(), len(tasks)) if each.members}
    tasks += [each.images for each in new.values()]
    domains = np.repeat(np.arange(len(names), dtype=np.int32), [len(own) for own in tasks])
    dataset = dataset.subset(np.concatenate(tasks))
    by_folder = ~np.isin(domains, [*fixed])
    in_order = dataset.labels[by_folder][
        np.lexsort((dataset.labels[by_folder], domains[by_folder]))
    ]
    met = (dataset.classes[n] for n in dict.fromkeys(in_order.tolist()) if n != UNLABELLED)
    dataset = dataset.relabelled(list(dict.fromkeys([*past.classes, *met])))
    for task, own in fixed.items():  # As they were first taken.
        _, dataset.labels[domains == task], dataset.is_test[domains == task] = zip(
            *own, strict=True
        )
    return dataclasses.replace(
        dataset,
        domain_names=tuple(names),
        domains=domains,
        notes=(*dataset.notes, *notes),
        deliveries=deliveries,
    )


def _offers(
    past: Past,
    folders: Mapping[str, np.ndarray],
    contents: Sequence[str],
    begun: Collection[str],
    rank: Rank,
) -> list[_Offer]:
    """In the order in which they are taken."""
    offers = [_Offer(name, own) for name, own in folders.items()]
    if not past.pending:
        return offers
    held = {name: {contents[i] for i in own} for name, own in folders.items()}
    places = {contents[i]: i for own in folders.values() for i in own}
    known = {*begun, *(each.content for own in past.pending.values() for each in own)}
    again, moved = [], set[str]()
    for name, stored in past.pending.items():
        its = {each.content for each in stored}
        if not its.isdisjoint(held.get(name, ())):
            again.append(offers.pop([each.name for each in offers].index(name)))
            continue
        # A renamed folder that has gained images is read afresh, and so trained whole.
        has_grown = any(its < each and each & known == its for each in held.values())
        if not has_grown and (own := _at_hand(stored, places)):
            again.append(_Offer(name, np.array([places[each.content] for each in own]), own))
            moved |= its
    # Such as `done/`. They come last, when the tasks in them have been taken.
    holders = [each for each in offers if not moved.isdisjoint(held[each.name])]
    others = [each for each in offers if moved.isdisjoint(held[each.name])]
    for offer in others:
        sooner = [i for i, each in enumerate(again) if rank(each.name) < rank(offer.name)]
        again.insert(max(sooner, default=-1) + 1, offer)
    return again + holders


def _at_hand(task: Sequence[Member], contents: Collection[str]) -> list[Member]:
    """Those that are there, if they are most of the task. Another folder may share a few."""
    found = [each for each in task if each.content in contents]
    is_enough = 2 * len(found) > len(task) and not all(each.is_test for each in found)
    return found if is_enough else []


def _new_tasks(
    dataset: Dataset,
    past: Past,
    settings: DataSettings,
    offers: Sequence[_Offer],
    contents: Sequence[str],
    owners: dict[str, int],
    rank: Rank,
) -> tuple[dict[str, _Offer], Deliveries]:
    """`owners` has the task of each image that one has taken."""
    waiting, passed_over = dict(dataset.deliveries.waiting), dict(dataset.deliveries.passed_over)
    declined, new = set(past.earlier.declined), dict[str, _Offer]()
    doubts: dict[str, int] = {}  # Each with the first task that would have to be trained again.

    def take(offer: _Offer, fresh: np.ndarray) -> None:
        names = itertools.chain([offer.name], (f"{offer.name} ({n})" for n in itertools.count(2)))
        new[next(each for each in names if each not in past.tasks and each not in new)] = offer
        owners.update({contents[i]: len(past.tasks) + len(new) - 1 for i in fresh})

    for offer in offers:
        name, own = offer.name, offer.images
        known = [owners[contents[i]] for i in own if contents[i] in owners]
        fresh = own[[contents[i] not in owners and contents[i] not in declined for i in own]]
        if offer.members:
            if len(fresh):  # Or they were late images, and their folder has been taken whole.
                take(offer, fresh)
            continue
        is_late = name in past.tasks or 2 * len(fresh) <= len(own)
        is_early = any(rank(name) < rank(last) for last in past.tasks[-1:])
        if dataset.is_test[fresh].all() and (is_late or not len(fresh)):
            waiting.pop(name, None)
            if len(fresh):
                files = _files(dataset, name, fresh)
                passed_over[name] = f"All that is new is in the test set, so is no task: {files}."
            elif name not in past.tasks:
                whose = f"Its images are those of task {some(sorted(set(known)))}."
                passed_over[name] = whose if known else "You chose to ignore it."
            continue
        if not is_late and len(own) < settings.min_images:
            has, least = number_of(len(own), "image"), settings.min_images
            waiting.setdefault(name, f"It has {has}, and data.min_images is {least}.")
        if name in waiting:
            continue
        was_taken = {contents[i] for i in fresh} <= {m.content for m in past.pending.get(name, ())}
        if not was_taken and (is_late or (is_early and name not in past.earlier.waiting)):
            if settings.new_images == "ask":
                doubts.update([_doubt(dataset, past, name, fresh, known, is_late, rank)])
                continue
            if settings.new_images == "ignore":
                declined.update(contents[i] for i in fresh)
                passed_over[name] = f"You chose to ignore {len(fresh):,} of its images."
                continue
        take(_Offer(name, fresh if is_late else own), fresh)
    if doubts:
        raise UserError(_question(doubts, past))
    for name in set(past.tasks) - {each.name for each in offers}:  # Emptied, and not waited for.
        waiting.pop(name, None)
    return new, Deliveries(waiting, passed_over, tuple(sorted(declined)))


def _doubt(
    dataset: Dataset,
    past: Past,
    name: str,
    fresh: np.ndarray,
    known: Sequence[int],
    is_late: bool,
    rank: Rank,
) -> tuple[str, int]:
    if not is_late:
        task = next(i for i, other in enumerate(past.tasks) if rank(name) < rank(other))
        return (
            f"The new task {name} sorts before {past.tasks[-1]}, which the run has reached.",
            task,
        )
    task = past.tasks.index(name) if name in past.tasks else min(known, default=len(past.tasks))
    has, files = number_of(len(fresh), "new image"), _files(dataset, name, fresh)
    return f"{name} has {has} beside those already taken: {files}.", task


def _files(dataset: Dataset, folder: str, images: np.ndarray) -> str:
    return some([dataset.name(i).rpartition(f"{folder}/")[2] for i in images], 3)


def _question(doubts: Mapping[str, int], past: Past) -> str:
    lines = [printable(doubt) for doubt in itertools.islice(doubts, 3)]
    if len(doubts) > 3:
        lines.append(f"So it is with {number_of(len(doubts) - 3, 'more folder')}.")
    lines.append("To train on them as the next task, add --config.data.new_images=train")
    lines.append("To ignore them from now on, add --config.data.new_images=ignore")
    if past.undoing and (task := min(doubts.values())) < len(past.tasks):
        lines.append(f"To train again from task {task}, with them, first run: {past.undoing(task)}")
    return "\n".join(lines)


def _told(deliveries: Deliveries, earlier: Deliveries) -> Iterable[str]:
    """What waits is told every time, and what is passed over in full only once."""
    for verb, reasons in ("Waiting", deliveries.waiting), ("Passed over", deliveries.passed_over):
        names = collections.defaultdict(list)
        for name, why in reasons.items():
            is_old = reasons is deliveries.passed_over and earlier.passed_over.get(name) == why
            names["As before; `cssl-jax status` says why." if is_old else why].append(name)
        yield from (f"{verb}: {some(own)}. {why}" for why, own in names.items())
