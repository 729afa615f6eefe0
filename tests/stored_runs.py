"""Runs with random encoders and no data, made without training."""

import types

import jax
import numpy as np
import tiny
from PIL import Image

from cssl_jax import admission
from cssl_jax.config.plan import resolve
from cssl_jax.data import sources
from cssl_jax.models.model import Model
from cssl_jax.run_directory import RunDirectory


def write_run(path, photos, changes=None, methods="moco,augneg", stored=(None, 0, 1)):
    """The run's directory, and its model after each of the `stored` tasks."""
    plan = resolve(tiny.config(methods, {"data.path": photos, **(changes or {})}))
    dataset = sources.load(plan.data, plan.scenario.domains)
    run = RunDirectory(path)
    admission.prepare(
        run, plan, dataset, plan.scenario.tasks(dataset, plan.seed, plan.evaluation.validation)
    )
    start = Model().add("encoder", plan.learner.encoder, jax.random.key(0))
    rng, models = np.random.default_rng(0), {}

    def disturb(value):  # No bias stays 0, and no variance 1.
        deviation = 0.1 if value.ndim == 1 else 0.5 * float(np.std(np.asarray(value))) + 0.01
        return np.asarray(value) + rng.normal(0, deviation, value.shape).astype(np.float32)

    for task in stored:
        has_adapters = methods.endswith("glad") and task is not None
        models[task] = jax.tree.map(disturb, start.with_adapters() if has_adapters else start)
        run.write_encoder(task, types.SimpleNamespace(model=models[task]))
    return path, models


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)
