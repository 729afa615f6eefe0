"""Runs with random encoders and no data, made without training."""

import jax
import numpy as np
import tiny
from PIL import Image

from cssl_jax.config.plan import resolve
from cssl_jax.data.sources.streams import Past
from cssl_jax.models.model import Model
from cssl_jax.models.weights.torch_names import to_torch
from cssl_jax.runs import resume_checks


def write_run(path, photos, changes=None, methods="moco,augneg", stored=(None, 0, 1)):
    """The run's directory, and its model after each of the `stored` tasks."""
    plan = resolve(tiny.config(methods, {"data.path": photos, **(changes or {})}))
    run = resume_checks.prepare(path, plan, plan.load_data(Past()))
    start = Model().add("encoder", plan.train_step.encoder, jax.random.key(0))
    rng, models = np.random.default_rng(0), {}

    def disturb(value):  # No bias stays 0, and no variance 1.
        deviation = 0.1 if value.ndim == 1 else 0.5 * float(np.std(np.asarray(value))) + 0.01
        return np.asarray(value) + rng.normal(0, deviation, value.shape).astype(np.float32)

    for task in stored:
        has_adapters = methods.endswith("glad") and task is not None
        models[task] = jax.tree.map(disturb, start.with_adapters() if has_adapters else start)
        own = to_torch(models[task], "adapters") if has_adapters else {}
        run.write_encoder(task, models[task], {f"adapters.{n}": x for n, x in own.items()})
    return path, models


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)
