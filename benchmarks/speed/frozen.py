"""The frozen forward pass of `adapt` and `embed`, beside PyTorch and ONNX Runtime.

All are in float32, at 112 px, with the same random weights. The result is the lower of two ratios.
"""

from typing import Any

import jax
import numpy as np
import torch

from cssl_jax.export.onnx import to_onnx
from cssl_jax.features.encoder import BATCH_SIZE, joined_features
from cssl_jax.models import Backbone, Model
from cssl_jax.models.registry import EncoderSettings

from .bench import Bench, Work
from .steps import ENCODERS
from .torch_models import convert

_ROUNDS = 9


def measure(bench: Bench) -> dict[str, Any]:
    cells = {name: _race(bench, ENCODERS[name]) for name in ("resnet18", "dinov2_small")}
    for name, cell in cells.items():
        rates = (f"{side} {cell['batch_size'] / s:.0f}" for side, s in cell["medians"].items())
        print(f"  {name}: {cell['speedup']:.2f}× (images a second: {', '.join(rates)})", flush=True)
    lowest = min(cells, key=lambda name: cells[name]["speedup"])
    speedup, medians = cells[lowest]["speedup"], cells[lowest]["medians"]
    return {"speedup": speedup, "lowest": lowest, "medians": medians, "cells": cells}


def _race(bench: Bench, keys: dict[str, Any]) -> dict[str, Any]:
    size, count = (28, 2) if bench.smoke else (112, BATCH_SIZE)
    backbone = EncoderSettings(**keys, depths=(1,) if bench.smoke else ()).build(size)
    sides = forward_passes(bench, backbone, size, count, with_onnx=bench.device == "cpu")
    steps, rounds = bench.size(smoke=1, cpu=1, gpu=32), bench.size(smoke=1, cpu=_ROUNDS, gpu=3)
    return {"batch_size": count} | bench.race(sides, steps, 0, rounds)


def forward_passes(
    bench: Bench, backbone: Backbone, size: int, count: int, with_onnx: bool = False
) -> dict[str, Work]:
    """Each side's, from normalised pixels and in float32."""
    ours = Model().add("encoder", backbone, jax.random.key(0))
    theirs = convert(ours, bench.device)["encoder"].eval()
    features = jax.jit(joined_features)
    pixels = np.random.default_rng(0).standard_normal((1, count, size, size, 3), np.float32)
    views, tensor = jax.device_put(pixels), torch.tensor(pixels[0], device=bench.device)

    @torch.inference_mode()
    def pytorch(turns: int) -> None:
        for _ in range(turns):
            theirs(tensor.permute(0, 3, 1, 2))

    sides = {"ours": lambda n: [features(ours, views) for _ in range(n)], "pytorch": pytorch}
    if with_onnx:
        sides["onnxruntime"] = _onnxruntime(ours, np.moveaxis(pixels[0], -1, 1).copy())
    return sides


def _onnxruntime(model: Model, images: np.ndarray) -> Work:
    import onnxruntime  # A GPU's machine need not have it.

    options = onnxruntime.SessionOptions()
    # Or its threads would keep the cores busy during the next side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    graph = to_onnx(model, images.shape[-1], {})
    session = onnxruntime.InferenceSession(graph, options)
    return lambda turns: [session.run(None, {"images": images}) for _ in range(turns)]
