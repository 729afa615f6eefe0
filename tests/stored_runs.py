"""Runs with random encoders and no data, made without training, and a check of a run's scores."""

import dataclasses

import jax
import numpy as np
import pytest
import tiny
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

from cssl_jax.config.plan import changed, resolve
from cssl_jax.data import readers
from cssl_jax.data.batch import Views
from cssl_jax.data.loader import Loader
from cssl_jax.features.encoder import Encoder, LinearMap
from cssl_jax.models import Model
from cssl_jax.models.state_dicts import to_torch
from cssl_jax.runs import resume
from cssl_jax.runs.run import Run


def write_run(path, photos, changes=None, methods="moco,augneg", stored=(None, 0, 1)):
    """The run's directory, and its model after each of the `stored` tasks."""
    plan = resolve(tiny.config(methods, {"data.path": photos, **(changes or {})}))
    plan = changed(plan, {"train.precision": plan.train.applied_precision})
    run = resume.prepare(path, plan, resume.load_data(plan, None))
    start = Model().add("encoder", plan.backbone, jax.random.key(0))
    rng, models = np.random.default_rng(0), {}

    def disturb(value):  # No bias stays 0, and no variance 1.
        deviation = 0.1 if value.ndim == 1 else 0.5 * float(np.std(np.asarray(value))) + 0.01
        return np.asarray(value) + rng.normal(0, deviation, value.shape).astype(np.float32)

    for task in stored:
        has_adapters = methods.endswith("glad") and task is not None
        models[task] = jax.tree.map(disturb, start.with_adapters() if has_adapters else start)
        own = to_torch(models[task], "adapters") if has_adapters else {}
        run.write_tensors("heads", task, {f"adapters.{n}": x for n, x in own.items()})
        write_encoder(run, task, models[task])
    return path, models


def write_encoder(run, task, model, map_seed=None, joined=False):
    """With `map_seed` it gets a random linear map, far from the identity."""
    encoder = Encoder(model, run.plan.data)
    if map_seed is not None:
        size = sum(model.joined_widths) if joined else model.feature_dim
        rng = np.random.default_rng(map_seed)
        kernel = np.eye(size) + rng.normal(0, size**-0.5, (size, size)) / 2
        linear_map = LinearMap(np.float32(kernel), np.float32(rng.normal(size=size)))
        encoder = dataclasses.replace(encoder, linear_map=linear_map)
    run.write_tensors("encoders", task, encoder.tensors())


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def knn_accuracy(run, task, images):
    """scikit-learn's, with the stored encoder's features of the data set in the folder `images`."""
    run = Run.open(run)
    dataset = readers.load(dataclasses.replace(run.plan.data, path=str(images)))
    with Loader(dataset, run.plan.data) as loader:
        batch = loader.batch(np.arange(len(dataset.labels)))
    x = np.asarray(tiny.encode(run.encoder(task).model, Views(run.plan.data).centre(batch).views))
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.07))
    knn.fit(x[~dataset.is_test], dataset.labels[~dataset.is_test])
    return pytest.approx(
        100 * knn.score(x[dataset.is_test], dataset.labels[dataset.is_test]), abs=1e-3
    )
