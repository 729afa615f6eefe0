"""What a training step needs on each device, by the compiler's own analysis, and what would fit."""

import logging
import math
import os
from typing import Any

import jax

from cssl_jax.errors import xla_status
from cssl_jax.ops import parallel
from cssl_jax.system import hosts
from cssl_jax.training.state import TrainState, map_networks
from cssl_jax.training.step import TrainStep

log = logging.getLogger(__name__)

_USABLE = 0.85  # The rest is for the batches that wait, and for gaps between allocations.


def analyse(step: TrainStep, state: TrainState, images: int, devices: list[Any]) -> Any:
    """The compiler's figures, for so many images on each device. Only the shapes are read."""
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype) if hasattr(x, "shape") else x, state
    )
    shards = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((len(devices), images, *x.shape[1:]), x.dtype),
        step.views.batch_like(),
    )
    mapped = parallel.pmapped(step.augment_and_apply, devices, donate=True, options=step.options)
    return mapped.lower(shapes, shards).compile().memory_analysis()


def total(figures: Any) -> int:
    """In bytes. The new state takes the place of the old one, and is counted once."""
    held = figures.argument_size_in_bytes + figures.temp_size_in_bytes
    return held + figures.output_size_in_bytes - figures.alias_size_in_bytes


def available() -> int:
    """The bytes that one device may use. Simulated devices share the machine's."""
    device = parallel.devices()[0]
    shared = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // len(parallel.devices())
    return (device.memory_stats() or {}).get("bytes_limit", shared)


def advice(step: TrainStep, state: TrainState, batch_size: int) -> str | None:
    """A number of micro-batches with which the step fits, as a sentence.

    None where no number would do, or where the step should have fitted as it is.
    """
    if hosts.are_several() or step.objective.single_pass:  # One host could not compile alone.
        return None
    log.info("The device has run out of memory. Looking for settings that fit.")
    images, limit = batch_size // len(parallel.devices()), available()
    count, room = state.model.micro_batches, _USABLE * limit
    size = _needed(step, state, images, count)
    while size > room and count < images // 2:
        # Each try is a compilation, and n times the micro-batches save at most a factor of n.
        factor = 4 if size == math.inf else 1 << int(size / room).bit_length()
        count = min(count * factor, images // 2)
        before, size = size, _needed(step, state, images, count)
        if size > 0.95 * before:  # The memory goes to something else than the encoder.
            break
    if size > room or count == state.model.micro_batches:
        return None
    effect = "and its result is the same."
    if takes_statistics(step):
        effect = f"but batch norm then sees {batch_size // count} images at a time. "
        effect += "train.rematerialize=True changes no result, and saves less."
    share = f"{size / 2**30:.2g} of the device's {limit / 2**30:.3g} GiB"
    return f"With --config.train.micro_batches={count} the step takes {share}, {effect}"


def _needed(step: TrainStep, state: TrainState, images: int, count: int) -> float:
    """The bytes for so many images on a device, in `count` micro-batches."""
    state = map_networks(lambda model: model.replace(micro_batches=count), state)
    try:
        return total(analyse(step, state, images, parallel.devices()))
    except (RuntimeError, ValueError) as error:  # A TPU's compiler refuses what cannot fit.
        if xla_status(error) != "RESOURCE_EXHAUSTED":
            raise
        return math.inf


def takes_statistics(step: TrainStep) -> bool:
    """Whether the encoder couples a batch's images, so that micro-batches change its results."""
    return step.encoder.has_batch_norm and not step.encoder.frozen_statistics
