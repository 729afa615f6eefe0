"""Splitting a batch: over devices, with `jax.pmap` and every collective, and into micro-batches.

The state is the same on all devices, and each device has its shard of the batch.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

T = TypeVar("T")
AXIS = "devices"


def devices() -> list[Any]:
    """Of all hosts, host by host."""
    return sorted(jax.devices(), key=lambda device: (device.process_index, device.id))


def own_devices() -> tuple[Any, ...]:
    return tuple(device for device in devices() if device.process_index == jax.process_index())


def host_shard(batch: np.ndarray) -> np.ndarray:
    """This host's part of a global batch."""
    return np.split(batch, jax.process_count())[jax.process_index()]


def pmapped(fn: Callable[[Any, Any], Any], on: list[Any], donate: bool, options: Any = None) -> Any:
    """`fn(state, shard)`, for a batch with an axis of devices in front."""
    donated = (0,) if donate else ()
    pmap = jax.pmap(fn, AXIS, in_axes=(None, 0), out_axes=None, devices=on, donate_argnums=donated)
    if jax.process_count() > 1:
        return pmap
    # pmap looks at each array in Python at every call, which takes milliseconds. jit does not.
    mesh = jax.sharding.Mesh(np.array(on), AXIS)
    whole, shared = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P(AXIS)))
    places: dict[str, Any] = {"in_shardings": (whole, shared), "out_shardings": whole}
    # Given pmap itself, jit would copy its `lower`, which knows nothing of these arguments.
    return jax.jit(lambda *x: pmap(*x), donate_argnums=donated, compiler_options=options, **places)


def across_devices(
    fn: Callable[[Any, Any], T], *, donate: bool = False, options: Any = None
) -> Callable[[Any, Any], T]:
    """Compiles `fn(state, batch)`, to be called with this host's shard of the global batch.

    The result must be the same on every device: pmap returns the first one's without checking.
    With `donate` the state's arrays are reused for the result, and cannot be read afterwards. A
    loop should then `replicate` its first state, which would otherwise be compiled for on its own.
    The compiler's `options` apply where there is one host.
    """
    everywhere, mapped = _everywhere(), pmapped(fn, devices(), donate, options)
    own = everywhere.num_devices

    def call(state: Any, batch: Any) -> T:
        shards = jax.tree.map(lambda x: x.reshape(own, -1, *x.shape[1:]), batch)
        return mapped(state if donate else jax.device_put(state, everywhere), shards)

    return call


@functools.lru_cache(maxsize=8)
def each_part(fn: Callable[[Any, Any], T], own: tuple) -> Callable[[Any, Any], T]:
    """Compiles `fn(state, batch)` for one host's devices, each of which takes some of the rows."""
    mesh, part = jax.sharding.Mesh(np.array(own), AXIS), jax.P(AXIS)
    specs: dict[str, Any] = {"in_specs": (jax.P(), part), "out_specs": part}
    return jax.jit(jax.shard_map(fn, mesh=mesh, check_vma=False, **specs))


def replicate(tree: T) -> T:
    return jax.device_put(tree, _everywhere())


def _everywhere() -> jax.NamedSharding:
    """On each of this host's devices, which is where pmap leaves its result."""
    return jax.NamedSharding(jax.sharding.Mesh(np.array(own_devices()), AXIS), jax.P())


def highest_of_hosts() -> Callable[[list[int]], Any]:
    """A function that gives each number's maximum over the hosts, without waiting for it."""
    if jax.process_count() == 1:
        return np.array
    highest = across_devices(lambda _, numbers: jax.lax.pmax(numbers[0], AXIS))
    return lambda numbers: highest((), np.array([numbers] * jax.local_device_count(), np.int32))


def mean(tree: T) -> T:
    return jax.lax.pmean(tree, AXIS)


def gather(tree: T, axis: int = 1) -> T:
    """The global batch, on every device. Its axis is 1 in arrays shaped [view, image, ...]."""
    return jax.lax.all_gather(tree, AXIS, axis=axis, tiled=True)


def local_shard(x: Array, axis: int = 1) -> Array:
    """This device's part of a global batch: the inverse of `gather`."""
    size = x.shape[axis] // jax.lax.axis_size(AXIS)
    return jax.lax.dynamic_slice_in_dim(x, jax.lax.axis_index(AXIS) * size, size, axis)


def global_size(local_size: int) -> int:
    return local_size * jax.lax.axis_size(AXIS)


def example_keys(key: Array, local_size: int) -> Array:
    """A key for each local example, from its place in the global batch and not its device."""
    places = jax.lax.axis_index(AXIS) * local_size + jnp.arange(local_size)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, places)


def in_micro_batches(network: Callable[[Array], tuple], images: int, count: int) -> tuple[Any, Any]:
    """Calls `network(indices)` on `count` micro-batches, of at least two images for batch norm.

    It returns outputs [view, image, ...], which are joined, and statistics, which are averaged.
    Only the outputs are kept. The backward pass runs each micro-batch again and sums the weights'
    gradients, so a loss that couples images still sees them all (Gao et al., 2021).
    """
    count = max(1, min(count, images // 2))
    # With a stride, so that each has its share of any images that a strategy has appended.
    parts = [np.arange(first, images, count) for first in range(count)]
    alike = [np.stack(list(group)) for _, group in itertools.groupby(parts, len)]
    outputs, statistics = zip(
        *(jax.lax.map(jax.checkpoint(network), group) for group in alike), strict=True
    )
    places = np.argsort(np.concatenate(parts))

    def joined(*groups: Array) -> Array:
        rows = [jax.lax.collapse(group.swapaxes(0, 1), 1, 3) for group in groups]
        return jnp.concatenate(rows, axis=1)[:, places]

    def mean(*groups: Array) -> Array:
        return (each := jnp.concatenate(groups))[0] + (each - each[0]).mean(0)  # Exact if alike.

    return jax.tree.map(joined, *outputs), jax.tree.map(mean, *statistics)
