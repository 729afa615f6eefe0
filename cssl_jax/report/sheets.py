"""Sheets of images: a run's views and neighbours, classes, matches, and images to label."""

import base64
import dataclasses
import functools
import io
import math
import string
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from cssl_jax.config.plan import Plan
from cssl_jax.data import readers
from cssl_jax.data.batch import Batch, Views
from cssl_jax.data.dataset import UNLABELLED, Dataset
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.data.loader import Loader
from cssl_jax.data.scenarios import Data, Task
from cssl_jax.data.settings import DataSettings
from cssl_jax.data.shuffling import sample
from cssl_jax.errors import UserError
from cssl_jax.features.encoder import map_images
from cssl_jax.features.neighbours import l2_normalize
from cssl_jax.features.store import FeatureStore
from cssl_jax.report import escaping
from cssl_jax.report.groups import Snapshot
from cssl_jax.runs import resume
from cssl_jax.system import paths

_ROWS, _COLUMNS = 6, 8  # Of a run's sheets. The columns are those after the image itself.
_SEARCHED, _SEARCHED_IF_LARGE = 1024, 256
_CLASS_ROWS, _CLASS_VIEWS, _CLASS_IMAGES = 200, 4, 5
_SMALL, _MATCH_SIDE, _LARGEST_SIDE = 64, 112, 176  # In pixels.


class Picture(NamedTuple):
    pixels: np.ndarray  # uint8 [size, size, 3]
    caption: str = ""
    is_right: bool | None = None  # Whether a neighbour has the same label, where both have one.
    path: str = ""
    similarity: float | None = None

    @property
    def address(self) -> str:
        """A thumbnail, for a page. A small one keeps every pixel."""
        image, content = Image.fromarray(self.pixels), io.BytesIO()
        kind = "png" if image.width <= _SMALL else "jpeg"
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        image.save(content, kind, quality=85)
        return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


class Sheet(NamedTuple):
    columns: Sequence[str]
    rows: list[list[Picture]]
    about: str = ""


def of_run(run: Snapshot, data: Data | None) -> tuple[dict[str, Sheet], list[str]]:
    """By name, the sheets of views and of neighbours, and notes on what is missing from them."""
    plan = run.plan.with_data(download=False, cache_gb=0)  # A report leaves nothing behind.
    sheets, notes = dict[str, Sheet](), list[str]()
    stored = [t for t, task in enumerate(run.store.encoder_tasks) if run.store.has_encoder(task)]
    try:
        dataset, tasks = data or resume.own_data(run.store, plan)
        if gone := [str(i) for i, task in enumerate(tasks) if not len(task.train)]:
            notes.append(f"No images are shown of the tasks that are gone: {', '.join(gone)}.")
        if tasks := [task for task in tasks if len(task.train)]:
            with Loader(dataset, plan.data) as loader:
                sheets["views"] = _views(run.plan, loader, tasks)
                if plan.evaluation.compare and len(stored) > 1 and stored[0] == 0:
                    sheets["neighbours before"] = _neighbours(run, loader, tasks, 0)
                if stored:
                    sheets["neighbours"] = _neighbours(run, loader, tasks, stored[-1])
    except (UserError, OSError) as error:
        missing = "Nearest neighbours" if sheets else "Augmented views and nearest neighbours"
        notes.append(f"{missing} are left out: {str(error).splitlines()[0]}")
    return sheets, notes


def contact_sheet(plan: Plan, data: Data, text: str, blank: Sequence[int]) -> bytes:
    """The page of `check-data`, which prints `text` and warns of the images in `blank`."""
    dataset, tasks = data
    chosen = []
    for i, task in enumerate(tasks):
        labels = dataset.labels[task.train]
        for label in np.unique(labels)[: max(1, _CLASS_ROWS // len(tasks))]:
            images = sample(task.train[labels == label], _CLASS_IMAGES)
            chosen.append((f"Task {i}: {task.name}", images))
    chosen = chosen[:_CLASS_ROWS]
    if blank:
        chosen.append(("Images that come out nearly blank", np.array(blank[:_CLASS_IMAGES])))

    with Loader(dataset, plan.with_data(cache_gb=0).data) as loader:
        every = np.concatenate([images for _, images in chosen])
        shown = iter(_pictures(plan, loader, every, _CLASS_VIEWS))
    columns = [*(f"view {i + 1}" for i in range(_CLASS_VIEWS)), "image"]
    sheets = {title: Sheet(columns, []) for title, _ in chosen}
    for title, images in chosen:
        own = [next(shown) for _ in images]
        sheets[title].rows.append(own[0][1:] + [pictures[0] for pictures in own])
    root = paths.absolute(plan.data.path)
    lines = text.replace(f"{root}/", f"{root.name}/").split("\n")
    return escaping.render("contact_sheet.html", sheets=sheets, lines=lines, most=_CLASS_ROWS)


def matches(
    data: DataSettings,
    queries: Sequence[str],
    found: Sequence[Sequence[str]],
    similarities: np.ndarray,
    notes: list[str],
) -> bytes:
    """The page of `search`. A stored image that is gone is grey, and `notes` gains their number."""
    wanted = [*dict.fromkeys(chain(queries, *found))]
    pictures = _thumbnails(data, readers.by_name(wanted, data), _MATCH_SIDE, notes)
    named, rows = dict(zip(wanted, pictures, strict=True)), []
    for query, names, own in zip(queries, found, similarities.tolist(), strict=True):
        nearest = [named[n]._replace(similarity=s) for n, s in zip(names, own, strict=True)]
        rows.append([named[query], *nearest])
    sheet = Sheet(["query", *map(str, range(1, len(rows[0])))], rows)
    return escaping.render("matches.html", sheet=sheet, notes=notes)


def to_label(
    data: DataSettings, images: Dataset, captions: Sequence[str], step: str, notes: list[str]
) -> bytes:
    """The page of `suggest`, which shows the images as the encoder sees them."""
    pictures = zip(_thumbnails(data, images, _LARGEST_SIDE, notes), captions, strict=True)
    return escaping.render("to_label.html", pictures=pictures, step=step)


def _thumbnails(data: DataSettings, images: Dataset, side: int, notes: list[str]) -> list[Picture]:
    square, pictures, gone = Preprocessing.of(dataclasses.replace(data, image_size=side)), [], 0
    for i, name in enumerate(map(str, images.images)):
        try:
            pixels = images.read(i, square.centre).pixels
        except UserError:
            pixels, gone = np.full((1, 1, 3), 225, np.uint8), gone + 1
        path = Path(name)
        shown = "/".join(path.parts[-2:]) if path.root else name
        pictures.append(Picture(pixels, path.name, path=shown))
    if gone:
        notes.append(f"Stored images that cannot be read from here are grey: {gone:,}.")
    return pictures


def _views(plan: Plan, loader: Loader, tasks: Sequence[Task]) -> Sheet:
    rows = _pictures(plan, loader, _from_each([task.train for task in tasks]), _COLUMNS)
    count = _views_of(plan).count
    letters = string.ascii_lowercase if count > 1 else [""]
    columns = [f"view {i // count + 1}{letters[i % count]}" for i in range(_COLUMNS)]
    about = "Training images, and random views of them as training makes them, before any masking."
    return Sheet(["image", *columns], rows, about)


def _neighbours(run: Snapshot, loader: Loader, tasks: Sequence[Task], time: int) -> Sheet:
    queries = _from_each([task.test if len(task.test) else task.train for task in tasks])
    limit = _SEARCHED_IF_LARGE if run.plan.data.image_size > _SMALL else _SEARCHED
    pool = sample(np.concatenate([task.train for task in tasks]), limit)
    images = np.concatenate([queries, np.setdiff1d(pool, queries)])
    encoder, evaluation = run.store.encoder(run.store.encoder_tasks[time]), run.plan.evaluation
    # As scoring does it, so that its compiled code and its stored features serve again.
    with FeatureStore(loader.dataset, run.plan.data, evaluation.batch_size, loader) as store:
        found = l2_normalize(store.features(encoder, images, evaluation.view))
    similarity = found[: len(queries)] @ found.T
    np.fill_diagonal(similarity, np.inf)  # Each row starts with its own image.

    rows = []
    for line in images[np.argsort(-similarity, axis=1, kind="stable")[:, : 1 + _COLUMNS]]:
        own, *others = loader.dataset.labels[line].tolist()
        marks = [None, *(None if UNLABELLED in (own, label) else label == own for label in others)]
        pictures = zip(_pictures(run.plan, loader, line, views=0), marks, strict=True)
        rows.append([picture._replace(is_right=mark) for [picture], mark in pictures])
    about = f"The nearest in a sample of {len(images):,} images, by the cosine of the encoder's "
    about += f"features ({run.times[time]})."
    return Sheet(["image", *map(str, range(1, len(rows[0])))], rows, about)


def _from_each(parts: Sequence[np.ndarray]) -> np.ndarray:
    """A few different images, spread evenly over the tasks."""
    owners = [i * len(parts) // _ROWS for i in range(_ROWS)]
    chosen = [sample(parts[owner], _ROWS).take(i, mode="wrap") for i, owner in enumerate(owners)]
    return np.array(list(dict.fromkeys(chosen)))


def _pictures(plan: Plan, loader: Loader, images: np.ndarray, views: int) -> list[list[Picture]]:
    """For each image its central view, with its class, and then so many random `views`."""
    draws, made = [], _views_of(plan)
    for seed in np.arange(max(1, math.ceil(views / made.count)), dtype=np.uint32):
        draws.append(np.concatenate([*map_images(_shown(made), seed, loader, images, _ROWS)]))
    random = np.hstack([draw[:, 1:] for draw in draws])[:, :views]  # [image, view, ...]
    classes, labels = loader.dataset.classes, loader.dataset.labels[images]
    names = ["" if label == UNLABELLED else classes[label] for label in labels]
    return [[Picture(draws[0][i, 0], n), *map(Picture, random[i])] for i, n in enumerate(names)]


def _views_of(plan: Plan) -> Views:
    count = plan.applied_objective.views if plan.applied_objective else 1
    return Views(plan.data, plan.augment, count)


@functools.cache  # And with it the compiled code.
def _shown(views: Views) -> Callable[[Array, Batch], Array]:
    def show(seed: Array, batch: Batch) -> Array:
        made = views.centre(batch).views, views.augment(batch, jax.random.key(seed)).views
        values = jnp.concatenate(made) * jnp.array(views.data.std) + jnp.array(views.data.mean)
        return jnp.round(255 * values.clip(0, 1)).astype(jnp.uint8).swapaxes(0, 1)

    return show
