"""Prints the norms of the task's and of GLAD's gradient in each block of DINOv2-S, at a first step.

    python benchmarks/glad_gradients.py IMAGES

`IMAGES` has a folder for each class. The regulariser has the weight 1 here.
"""

import sys

import jax
import numpy as np
import optax

import cssl_jax
from cssl_jax.config.plan import resolve, to_plan
from cssl_jax.data import readers
from cssl_jax.data.batch import Batch
from cssl_jax.data.loader import Loader
from cssl_jax.ops import parallel
from cssl_jax.runs import pretrained
from cssl_jax.training.state import TrainState


def main(path: str) -> None:
    config = cssl_jax.load_config("adapt:supervised,glad")
    config.data.update(path=path, image_size=56)
    config.strategy.weight = 1.0
    start = pretrained.load(resolve(config))
    plan = to_plan(resolve(config), encoder=start.encoder, data=start.data)
    dataset, step = readers.load(plan.data), plan.train_step
    images = np.flatnonzero(~dataset.is_test)
    state = step.begin_task(step.init(0, start.model), 0, 1, 1, dataset.classes_of(images))
    with Loader(dataset, plan.data) as loader:
        batch = loader.batch(np.random.default_rng(0).choice(images, plan.train.batch_size))

    def gradients(state: TrainState, batch: Batch) -> tuple:
        batch = step.augment(state, batch)
        whole, forward = step.gradient(state, batch)
        plain = to_plan(plan, strategy=cssl_jax.Strategy()).train_step
        task, _ = plain.gradient(state, batch)
        return task, optax.tree.sub(whole, task), forward.model.entropies

    task, glad, entropies = jax.device_get(parallel.across_devices(gradients)(state, batch))
    print("| Block | Entropies' std | Weights: task | GLAD | Adapters: task | GLAD |")
    for i, name in enumerate(step.encoder.blocks, start=1):
        parts = [each[part][name] for part in ("encoder", "adapters") for each in (task, glad)]
        norms = " | ".join(f"{optax.tree.norm(each):.2g}" for each in parts)
        print(f"| {i} | {entropies[name].std():.2f} | {norms} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
