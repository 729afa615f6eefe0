"""Public encoders at the sizes that people adapt them at: features, and a step on all blocks.

The result is the lowest ratio, so that a cliff at one size cannot hide. PyTorch is not compiled
here unless --compile-seconds is given, since that would take hours.
"""

import gc
from typing import Any

import jax
from ml_collections import ConfigDict

from . import frozen, steps, torch_steps
from .bench import Bench

_ROUNDS = 5
_CPU_BATCHES = {32: 48, 64: 32, 112: 12, 224: 4}  # By size, so that a step takes seconds.


def measure(bench: Bench) -> dict[str, Any]:
    cells: dict[str, dict[str, Any]] = {}
    for name, keys in steps.ENCODERS.items():
        for about in [32] if bench.smoke else _CPU_BATCHES:
            patch = keys.get("patch_size", 1)
            config = _config(bench, keys, size := round(about / patch) * patch, about)
            both = {
                "features": _features(bench, config),
                "step": steps.measure(bench, config, torch_steps.SimCLR, 1, 0, _ROUNDS),
            }
            cells |= {f"{name} {size} px {work}": cell for work, cell in both.items()}
            ratios = ", ".join(f"{work} {cell['speedup']:.2f}×" for work, cell in both.items())
            print(f"  {name} at {size} px: {ratios}", flush=True)
            jax.clear_caches()
            gc.collect()
    lowest = min(cells, key=lambda cell: cells[cell]["speedup"])
    speedup, medians = cells[lowest]["speedup"], cells[lowest]["medians"]
    return {"speedup": speedup, "lowest": lowest, "medians": medians, "cells": cells}


def _config(bench: Bench, keys: dict[str, Any], size: int, about: int) -> ConfigDict:
    config = steps.with_random_weights("simclr,finetune", keys, size)
    config.train.batch_size = bench.size(smoke=2, cpu=_CPU_BATCHES[about], gpu=128)
    config.optimizer.train_last_blocks = 0
    if bench.smoke:
        config.encoder.depths = (1,)
    return config


def _features(bench: Bench, config: ConfigDict) -> dict[str, Any]:
    """Of as many images as the step has views."""
    size, count = config.data.image_size, 2 * config.train.batch_size
    sides = frozen.forward_passes(bench, bench.plan(config).backbone, size, count)
    return {"batch_size": count} | bench.race(sides, bench.size(smoke=1, cpu=1, gpu=32), 0, _ROUNDS)
