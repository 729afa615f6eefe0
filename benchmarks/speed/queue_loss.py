"""One of AugNeg's losses and its gradient: 512 anchors against 131,072 negatives of 128 floats."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from cssl_jax.ops import losses

from . import torch_steps
from .bench import Bench, Work

_TEMPERATURE = 0.2


def measure(bench: Bench) -> dict[str, Any]:
    images, entries, dim = (8, 256, 16) if bench.smoke else (256, 65536, 128)
    rng, arrays = np.random.default_rng(0), []
    for rows in images, images, entries, entries:
        x = rng.standard_normal((2, rows, dim), np.float32)
        arrays.append(x / np.linalg.norm(x, axis=-1, keepdims=True))

    inputs = jax.device_put((*arrays[:2], arrays[2:]))
    loss = functools.partial(losses.queue_nce, temperature=_TEMPERATURE)
    ours = jax.jit(jax.value_and_grad(loss)).lower(*inputs).compile()
    anchors, positives, *queues = (torch.tensor(x, device=bench.device) for x in arrays)
    anchors.requires_grad_()

    def theirs(loss: Callable) -> Work:
        return lambda count: [
            torch.autograd.grad(loss(anchors, positives, queues, _TEMPERATURE), anchors)
            for _ in range(count)
        ]

    sides: dict[str, Work] = {
        "ours": lambda count: [ours(*inputs) for _ in range(count)],
        "pytorch": theirs(torch_steps.queue_nce),
        "pytorch_compiled": theirs(torch.compile(torch_steps.queue_nce, dynamic=False)),
    }
    part = bench.race(sides, bench.size(smoke=2, cpu=2, gpu=100), compile_seconds=40)

    peaks = {name: _peak(sides[name], bench.device) for name in part["medians"] if name != "ours"}
    plan: Any = ours.memory_analysis()
    used = plan.temp_size_in_bytes + plan.output_size_in_bytes
    memory = {"bytes": {"ours": used, **peaks}, "ratio": round(min(peaks.values()) / used, 3)}
    return {"shape": [2 * images, 2 * entries, dim], "queue_memory": memory} | part


def _peak(work: Work, device: str) -> int:
    """The most bytes that PyTorch holds at once in a step, apart from the inputs."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work(1)
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work(1)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
