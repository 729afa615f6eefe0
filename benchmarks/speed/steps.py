"""Whole training steps of a second task, from images in memory, with their augmentation."""

import contextlib
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from cssl_jax import load_config
from cssl_jax.config.plan import Plan
from cssl_jax.data.dataset import from_arrays
from cssl_jax.data.loader import Loader
from cssl_jax.data.settings import DataSettings
from cssl_jax.ops import parallel
from cssl_jax.training.state import TrainState
from cssl_jax.training.step import TrainStep

from . import torch_steps
from .bench import Bench, Work
from .pictures import picture
from .torch_data import Feed

ENCODERS: dict[str, dict[str, Any]] = {
    "resnet18": {"name": "resnet18"},
    "resnet50": {"name": "resnet50"},
    "dinov2_small": {"name": "vit_small", "patch_size": 14, "layer_scale": True},
}


def paper(bench: Bench) -> dict[str, Any]:
    config = load_config("cifar100:moco,augneg")
    config.train.batch_size = bench.size(smoke=4, cpu=32, gpu=config.train.batch_size)
    if bench.smoke:
        config.encoder.update(depths=(1, 1), width=8)
        config.objective.queue_size = 64
    return measure(bench, config, torch_steps.AugNeg, cpu_steps=1, compile_seconds=120)


def small(bench: Bench) -> dict[str, Any]:
    config = load_config("folder:moco,augneg")
    config.data.canvas_scale = 1.0
    if bench.smoke:
        config.encoder.depths, config.train.batch_size = (1,), 4
    return measure(bench, config, torch_steps.AugNeg, cpu_steps=8, compile_seconds=80)


def adapt(bench: Bench) -> dict[str, Any]:
    """`adapt:simclr` as it comes, on DINOv2-S at 112 px: the last third trains, with the anchor."""
    config = with_random_weights("simclr", ENCODERS["dinov2_small"], 28 if bench.smoke else 112)
    if bench.smoke:
        config.encoder.depths, config.train.batch_size, config.strategy.images = (3,), 2, 2
    return measure(bench, config, torch_steps.AnchoredSimCLR, cpu_steps=1, compile_seconds=180)


def with_random_weights(methods: str, encoder: dict[str, Any], size: int) -> ConfigDict:
    """The config `adapt`, so that nothing is downloaded."""
    config = load_config(f"adapt:{methods}")
    config.encoder.update(init_from="", pooling="class_token", **encoder)
    config.data.update(image_size=size, mean=DataSettings.mean, std=DataSettings.std)
    config.train.protect_start = False
    return config


def mae(bench: Bench) -> dict[str, Any]:
    config = _masked(bench, "mae,finetune")
    config.encoder.name = "vit_tiny"
    if bench.smoke:
        config.encoder.depths = (1,)
        config.objective.update(decoder_depth=1, decoder_width=32, decoder_heads=2)
    return measure(bench, config, torch_steps.MAE, cpu_steps=1, compile_seconds=60)


def simmim(bench: Bench) -> dict[str, Any]:
    plain, glad, sampled = (_masked(bench, f"simmim,{s}") for s in ("finetune", "glad", "glad"))
    sampled.strategy.query_stride = 5
    for config in [plain, glad, sampled] if bench.smoke else []:
        config.encoder.update(depths=(2, 1), width=12)
        config.objective.mask_size = 8
    part = measure(bench, plain, torch_steps.SimMIM, 1, 100, 0, glad=glad, sampled_glad=sampled)
    seconds = part["medians"]
    return part | {
        f"{name}_overhead": round(seconds[name] / seconds["ours"], 3)
        for name in ("glad", "sampled_glad")
    }


def second_task(train_step: TrainStep) -> TrainState:
    """At the first step of a long one."""
    state = train_step.init(seed=0)
    for index in range(2):
        state = train_step.begin_task(state, index, steps=10**6, per_epoch=10**3)
    return state


def _masked(bench: Bench, methods: str) -> ConfigDict:
    config = load_config(f"imagenet_split:{methods}")
    config.train.batch_size = bench.size(smoke=2, cpu=8, gpu=config.train.batch_size)
    if bench.smoke:
        config.data.image_size, config.evaluation.image_size = 32, 0
    return config


def measure(
    bench: Bench,
    config: ConfigDict,
    baseline: type[torch_steps.Step],
    cpu_steps: int,
    compile_seconds: float,
    rounds: int = 0,
    **variants: ConfigDict,
) -> dict[str, Any]:
    plan = bench.plan(config)
    train_step, size, side = plan.train_step, plan.train.batch_size, plan.data.canvas_size
    images = np.stack([picture(i, side, side) for i in range(2 * size)])
    zeros = np.zeros(len(images), int)
    feed = Feed(images, train_step.views, size, bench.workers, bench.device)

    def theirs(step: torch_steps.Step) -> Work:
        return lambda count: [step(views) for views, _ in feed.batches(count)]

    state = second_task(train_step)
    eager, compiled = baseline(train_step, state, bench), baseline(train_step, state, bench)
    compiled.compile()
    with Loader(from_arrays(["all"], images, zeros, zeros > 0, "pictures"), plan.data) as loader:
        sides = {"ours": _ours(plan, state, loader)}
        sides |= {"pytorch": theirs(eager), "pytorch_compiled": theirs(compiled)}
        for name, other in zip(variants, map(bench.plan, variants.values()), strict=True):
            sides[name] = _ours(other, second_task(other.train_step), loader)
        # A turn begins with no batch ready, so on a GPU it is long against the workers' number.
        count = bench.size(smoke=2, cpu=cpu_steps, gpu=max(32, 8 * bench.workers))
        part = bench.race(sides, count, compile_seconds, rounds)
    parameters = sum(weight.numel() for weight in eager.model.parameters())
    return {"batch_size": size, "image_size": plan.data.image_size, "parameters": parameters} | part


def _ours(plan: Plan, state: TrainState, loader: Loader) -> Work:
    images, state = np.arange(len(loader.dataset.labels)), parallel.replicate(state)

    def work(count: int) -> TrainState:
        nonlocal state
        batches = loader.shuffled(images, plan.train.batch_size, (0, 1), range(count))
        with contextlib.closing(batches):
            for batch in batches:
                state, _ = plan.train_step.compiled(state, batch)
        return state

    return work
