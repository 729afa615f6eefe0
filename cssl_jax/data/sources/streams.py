"""A folder for each task: fixed domains, or a stream, whose earlier folders may be gone."""

import bisect
import collections
import dataclasses
import fnmatch
import functools
import itertools
import re
from collections.abc import Collection, Sequence

import numpy as np

from cssl_jax.data.batch import Canvas, Frame
from cssl_jax.data.dataset import Dataset, DataSettings, Deliveries, digest
from cssl_jax.data.sources import folders, layouts, manifests
from cssl_jax.data.sources.listing import composed
from cssl_jax.data.sources.naming import names
from cssl_jax.data.sources.walking import Folder
from cssl_jax.errors import UserError, printable, some

# What browsers and copying tools call a file until it is whole. The last is rsync's.
_ARRIVING = re.compile(
    r".*\.(part|partial|filepart|crdownload|download|tmp|aria2)|(.*/)?\.[^/]+\.\w{3,4}\.\w{6}",
    re.IGNORECASE | re.DOTALL,
)
_MASKS = "It holds masks or the like. If it is a task, pass --config.data.companions=keep."


def read(top: Folder, settings: DataSettings, seen: Collection[str] = ()) -> Dataset:
    """Each folder as a domain. It is read on its own, so its split depends on no other.

    How the folders in `seen` are read is not told again.
    """

    def is_wanted(name: str) -> bool:
        return not any(name == p or fnmatch.fnmatchcase(name, p) for p in settings.ignore)

    train, loose = folders.train_folder(top, settings), [*filter(is_wanted, top.images())]
    sides = {*names.splits([folder.name for folder in top.filled()]).values()}
    if train and train.name.lower() not in names.TRAIN_NAMES and len(sides) == 1:
        train = None  # `train1` is a task, unless there is a test folder too.
    if (train and is_wanted(train.name)) or loose:
        held = train.prefix if train else f"images of no task ({some(loose, 3)})"
        raise UserError(
            f"{printable(top.path)} holds {held}, but a stream has only a folder for each task.\n"
            "Move them into a task's folder, or use --config=adapt or configs/folder.py."
        )
    files = (file for file in top.files() if is_wanted(file) and file not in top.images())
    passed_over = {composed(file): _no_folder(top, file) for file in files}
    passed_over |= dict.fromkeys(map(composed, top.companion_folders()), _MASKS)
    parts, waiting, told, ignored = {}, {}, collections.defaultdict(list), top.others(deep=False)
    for name, folder in folders.by_name(top.folders()).items():
        if not is_wanted(name):
            passed_over[name] = "data.ignore names it."
            continue
        ignored += (others := folder.others())
        if arriving := [*filter(_ARRIVING.fullmatch, others)]:
            waiting[name] = f"It is still arriving. If it is not, remove {some(arriving, 3)}."
        if _has_only_tests(folder, settings):  # A copy goes by the alphabet, so test/ comes first.
            waiting.setdefault(name, "It has only test images. Its train/ may be arriving.")
        elif layouts.has_data(folder) and (name in seen or not arriving):
            parts[name] = layouts.read(folder.as_root(), settings, is_task=True)
        if name not in parts or not len(parts[name].labels):
            waiting.setdefault(name, "No image that can be read is there.")
        elif name not in seen:
            for note in parts[name].notes:
                told[note].append(name)
    notes = [f"{some(tasks, 3)}: {note}" for note, tasks in told.items()]
    return dataclasses.replace(
        _joined(list(parts.values()), f"the task folders of {printable(top.path)}", list(parts)),
        notes=tuple(notes),
        ignored=tuple(ignored),
        deliveries=Deliveries(waiting, passed_over),
    )


def read_domains(top: Folder, settings: DataSettings, chosen: Sequence[str]) -> Dataset:
    """The `chosen` folders in that order, as the domains of a fixed scenario."""
    found = folders.by_name([*filter(layouts.has_data, top.folders())])
    if missing := [name for name in chosen if composed(name) not in found]:
        raise UserError(
            f"scenario.domains names {some(missing)}, but the folders with images in {top.path} "
            f"are {some(found) or 'none'}. Set --config.scenario.domains=A,B,C to some of those."
        )
    parts = {
        name: layouts.read(found[composed(name)].as_root(), settings, is_task=True)
        for name in chosen
    }
    joined = _joined(list(parts.values()), f"the domain folders of {top.path}", list(parts))
    notes = (f"{name}: {note}" for name, part in parts.items() for note in part.notes)
    return dataclasses.replace(joined, notes=tuple(notes))


def _has_only_tests(folder: Folder, settings: DataSettings) -> bool:
    filled = folder.filled()
    are_tests = all(each.name.lower() in names.TEST_NAMES and each.filled() for each in filled)
    return settings.labels == "auto" and bool(filled) and are_tests and not folder.images()


def _no_folder(top: Folder, name: str) -> str:
    if not (top.path / name).exists():
        return "It is a link that leads nowhere."
    if manifests.is_manifest(name):
        return "A table is read in a task's folder, or as the path if it has the column task."
    return "It is a file, and a task is a folder. If it is an archive, unpack it."


def _joined(parts: Sequence[Dataset], origin: str, domains: Sequence[str]) -> Dataset:
    classes = tuple(dict.fromkeys(name for part in parts for name in part.classes))
    labels = [part.relabelled(classes).labels for part in parts]
    counts = [len(part.labels) for part in parts]
    starts = [0, *itertools.accumulate(counts)]

    def find(index: int) -> tuple[Dataset, int]:
        task = bisect.bisect_right(starts, index) - 1
        return parts[task], index - starts[task]

    def read_with(pixel_range: tuple[float, ...], index: int, size: Frame) -> Canvas:
        part, own = find(index)
        assert part.read_with
        return part.read_with(pixel_range, own, size)

    groups = [start + _groups(part) for start, part in zip(starts, parts, strict=False)]
    return Dataset(
        classes=classes,
        labels=np.concatenate([np.zeros(0, np.int32), *labels]),
        is_test=np.concatenate([np.zeros(0, bool), *(part.is_test for part in parts)]),
        read=functools.partial(read_with, ()),
        identify=lambda i: (found := find(i))[0].identify(found[1]),
        name=lambda i: (found := find(i))[0].name(found[1]),
        origin=origin,
        cache_key=digest(part.cache_key for part in parts),
        domain_names=tuple(domains),
        domains=np.repeat(np.arange(len(parts), dtype=np.int32), counts),
        faults=tuple(fault for part in parts for fault in part.faults),
        layout=" and ".join(dict.fromkeys(part.layout for part in parts)),
        groups=np.concatenate(groups) if any(part.groups is not None for part in parts) else None,
        is_sequential=any(part.is_sequential for part in parts),
        extents=np.concatenate([np.zeros((0, 3)), *(part.extents for part in parts)]),
        read_with=read_with,
    )


def _groups(part: Dataset) -> np.ndarray:
    """Numbers below that of its images."""
    if part.groups is None:
        return np.arange(len(part.labels))
    return np.unique(part.groups, return_inverse=True)[1]
