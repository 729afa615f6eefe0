"""`check-data`'s page: each task's classes as the encoder will see them."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from cssl_jax.config.plan import Plan
from cssl_jax.data import UNLABELLED, Data, Loader
from cssl_jax.data.shuffling import sample
from cssl_jax.report import page, samples
from cssl_jax.report.samples import Picture, Sheet

_IMAGES = 5  # Of a class.
MAX_ROWS = 200


def html(plan: Plan, data: Data, text: str, blank: Sequence[int]) -> bytes:
    """`text` is what the command prints, and `blank` are images that it warns of."""
    dataset, tasks = data
    rows = {}
    for i, task in enumerate(tasks):
        labels = dataset.labels[task.train]
        for label in np.unique(labels)[: max(1, MAX_ROWS // len(tasks))].tolist():
            name = "no label" if label == UNLABELLED else dataset.classes[label]
            rows[f"Task {i}: {task.name}", name] = sample(task.train[labels == label], _IMAGES)
    rows = dict(itertools.islice(rows.items(), MAX_ROWS))
    if blank:
        rows["Images that come out nearly blank", ""] = np.array(blank[:_IMAGES])

    views, sheets = plan.train_step.views, dict[str, Sheet]()
    with Loader(dataset, dataclasses.replace(plan.data, cache_gb=0)) as loader:
        plain = iter(samples.pixels(views, loader, np.concatenate([*rows.values()]), 0)[0])
        firsts = np.array([own[0] for own in rows.values()])
        draws = [
            samples.pixels(views, loader, firsts, seed)[1:] for seed in range(4 // views.count or 1)
        ]
    for ((title, name), own), random in zip(
        rows.items(), np.concatenate(draws).swapaxes(0, 1), strict=True
    ):
        columns = [*(f"view {i + 1}" for i in range(len(random))), "image", *[""] * (_IMAGES - 1)]
        row = [*map(Picture, random), *(Picture(next(plain), name) for _ in own)]
        sheets.setdefault(title, Sheet(columns, [], "")).rows.append(row)
    template = page.environment().get_template("contact_sheet.html")
    return template.render(sheets=sheets, lines=text.split("\n"), most=MAX_ROWS).encode()
