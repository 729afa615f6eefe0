"""Sheets of images: a run's augmented views, and its encoder's nearest neighbours."""

import dataclasses
import string
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.data import UNLABELLED, Batch, Data, Dataset, Loader, Task, Views
from cssl_jax.data.shuffling import sample
from cssl_jax.errors import UserError
from cssl_jax.evaluation import features
from cssl_jax.evaluation.feature_cache import FeatureCache
from cssl_jax.report.groups import Snapshot
from cssl_jax.runs import resume_checks

TITLES = {
    "views": "Augmented views",
    "neighbours before": "Nearest neighbours at the start",
    "neighbours": "Nearest neighbours",
}
_ROWS, _COLUMNS = 6, 8  # The columns are those after the image itself.
_SEARCHED, _SEARCHED_IF_LARGE, _LARGE = 1024, 256, 64


class Picture(NamedTuple):
    pixels: np.ndarray  # uint8 [size, size, 3]
    caption: str = ""
    is_right: bool | None = None  # Whether a neighbour has the same label, where both have one.


class Sheet(NamedTuple):
    columns: Sequence[str]
    rows: list[list[Picture]]
    about: str


def sheets(run: Snapshot, data: Data | None) -> tuple[dict[str, Sheet], list[str]]:
    """Those of `TITLES`, and sentences on what is missing from them."""
    # A report downloads nothing, and caches no canvases.
    settings = dataclasses.replace(run.plan.data, download=False, cache_gb=0)
    plan = dataclasses.replace(run.plan, data=settings)
    made: dict[str, Sheet] = {}
    notes: list[str] = []
    try:
        dataset, tasks = data or resume_checks.own_data(run.directory, plan)
        if gone := [str(i) for i, task in enumerate(tasks) if not len(task.train)]:
            notes.append(f"No images are shown of the tasks that are gone: {', '.join(gone)}.")
        if tasks := [task for task in tasks if len(task.train)]:
            with Loader(dataset, settings) as loader:
                made["views"] = _views(run, loader, tasks)
                stored = run.stored_encoders()
                if plan.evaluation.compare and stored[1:] and stored[0][0] is None:
                    made["neighbours before"] = _neighbours(run, loader, tasks, *stored[0])
                if stored:
                    made["neighbours"] = _neighbours(run, loader, tasks, *stored[-1])
    except (UserError, OSError) as error:
        missing = "Nearest neighbours" if made else "Augmented views and nearest neighbours"
        notes.append(f"{missing} are left out: {str(error).splitlines()[0]}")
    return made, notes


def _views(run: Snapshot, loader: Loader, tasks: Sequence[Task]) -> Sheet:
    images, count = _from_each([task.train for task in tasks]), run.plan.train_step.views.count
    draws = [
        pixels(run.plan.train_step.views, loader, images, seed)
        for seed in range(-(-_COLUMNS // count))
    ]
    views = np.concatenate([draw[1:] for draw in draws])[:_COLUMNS]
    rows = [
        [Picture(draws[0][0, i], _class(loader.dataset, image)), *map(Picture, views[:, i])]
        for i, image in enumerate(images)
    ]
    letters = string.ascii_lowercase if count > 1 else [""]
    columns = [f"view {i // count + 1}{letters[i % count]}" for i in range(_COLUMNS)]
    about = "Training images, and random views of them as training makes them, before any masking."
    return Sheet(["image", *columns], rows, about)


def _neighbours(
    run: Snapshot, loader: Loader, tasks: Sequence[Task], task: int | None, time: str
) -> Sheet:
    plan, dataset = run.plan, loader.dataset
    queries = _from_each([task.test if len(task.test) else task.train for task in tasks])
    limit = _SEARCHED_IF_LARGE if plan.data.image_size > _LARGE else _SEARCHED
    pool = sample(np.concatenate([task.train for task in tasks]), limit)
    images = np.concatenate([queries, np.setdiff1d(pool, queries)])

    encoder = run.directory.encoder(task)
    # These are scoring's arguments, so that its compiled code serves again.
    views, size = plan.centre_views, plan.evaluation.batch_size
    if plan.evaluation.pixels == "embed":
        with FeatureCache(dataset, plan.data, size) as cache:
            found = cache.features(encoder, images)
    else:
        found = features.extract(encoder, views, loader, images, size)
    found = features.unit(found)
    similarity = found[: len(queries)] @ found.T
    np.fill_diagonal(similarity, np.inf)  # Each row starts with its own image.
    chosen = images[np.argsort(-similarity, axis=1, kind="stable")[:, : 1 + _COLUMNS]]

    shown = iter(pixels(run.plan.train_step.views, loader, chosen.ravel(), seed=0)[0])
    rows = []
    for line, labels in zip(chosen, dataset.labels[chosen].tolist(), strict=True):
        marks = [None if UNLABELLED in (labels[0], n) else n == labels[0] for n in labels[1:]]
        pairs = zip(line, [None, *marks], strict=True)
        rows.append([Picture(next(shown), _class(dataset, i), mark) for i, mark in pairs])
    about = (
        f"The nearest in a sample of {len(images):,} images, by the cosine of the encoder's "
        f"features ({time})."
    )
    if any(picture.is_right is not None for row in rows for picture in row):
        about += " A blue bar marks the image's own class."
    return Sheet(["image", *map(str, range(1, chosen.shape[1]))], rows, about)


def _from_each(parts: Sequence[np.ndarray]) -> np.ndarray:
    """A few different images, spread evenly over the tasks."""
    owners = [i * len(parts) // _ROWS for i in range(_ROWS)]
    chosen = [sample(parts[owner], _ROWS).take(i, mode="wrap") for i, owner in enumerate(owners)]
    return np.array(list(dict.fromkeys(chosen)))


def _class(dataset: Dataset, image: int) -> str:
    label = dataset.labels[image]
    return "" if label == UNLABELLED else dataset.classes[label]


def pixels(views: Views, loader: Loader, images: np.ndarray, seed: int) -> np.ndarray:
    """uint8 [view, image, size, size, 3]: the central view, and then the random ones."""
    parts = features.map_images(_shown, np.uint32(seed), views, loader, images, _ROWS)
    return np.concatenate(list(parts), axis=1)[:, : len(images)]


def _shown(views: Views, seed: Array, batch: Batch) -> Array:
    made = views.centre(batch).views, views.augment(batch, jax.random.key(seed)).views
    values = jnp.concatenate(made) * jnp.array(views.data.std) + jnp.array(views.data.mean)
    return jnp.round(255 * values.clip(0, 1)).astype(jnp.uint8)
