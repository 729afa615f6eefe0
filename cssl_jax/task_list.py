"""A run's record of its tasks, and how the data that are found now must agree with it."""

from collections.abc import Sequence
from typing import Any

from cssl_jax.data.dataset import Dataset
from cssl_jax.data.scenarios import Task

Record = dict[str, Any]


def describe(dataset: Dataset, tasks: Sequence[Task]) -> list[Record]:
    return [
        {
            "name": task.name,
            "classes": dataset.classes_of(task.labelled),
            "train_images": len(task.train),
            "test_images": len(task.test),
            "held_out": task.held_out,
            "fingerprint": dataset.fingerprint(task.images),
        }
        for task in tasks
    ]


def with_the_gone(stored: Sequence[Record], found: Sequence[Record], gone: int) -> list[Record]:
    """`found`, with the stored record of each of the first `gone` tasks that has no images now."""
    return [
        stored[i] if i < gone and not task["train_images"] else task for i, task in enumerate(found)
    ]


def agreeing(stored: Sequence[Record], found: Sequence[Record]) -> int:
    """How many of the first tasks are the same."""
    pairs = enumerate(zip(stored, found, strict=False))
    return next((i for i, (old, new) in pairs if old != new), min(len(stored), len(found)))


def change(stored: Sequence[Record], found: Sequence[Record]) -> str | None:
    """The first difference, in words."""
    if (index := agreeing(stored, found)) == min(len(stored), len(found)):
        return (
            None if stored == found else f"it has {len(stored)} tasks, and they give {len(found)}"
        )
    old, new = (
        "{train_images} training and {test_images} test images".format(**each[index])
        for each in (stored, found)
    )
    words = "has other images or classes now" if old == new else f"had {old}, and now has {new}"
    return f"task {index} {words} ({stored[index]['name']})"


def renamed(stored: Sequence[Record], found: Sequence[Record]) -> str | None:
    """Whether a task after the `stored` ones is one of them under another name, in words."""
    gone = {
        old["fingerprint"]: old["name"]
        for old, new in zip(stored, found, strict=False)
        if not new["train_images"]
    }
    twins = (task for task in found[len(stored) :] if task["fingerprint"] in gone)
    return next((f"{t['name']} is the task {gone[t['fingerprint']]}, renamed" for t in twins), None)


def brief(tasks: Sequence[Record]) -> list[Record]:
    shown = ("name", "train_images", "test_images", "held_out")
    return [{key: task[key] for key in shown} for task in tasks]
