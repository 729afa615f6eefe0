"""Weights under PyTorch's names and in its layouts. The modules already carry its layer names."""

from collections.abc import Iterator, Mapping

import numpy as np
from flax import traverse_util

from cssl_jax.errors import UserError, some
from cssl_jax.models.model import Model

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
# Kernels are [h, w, in, out] and [in, out] here, [out, in, h, w] and [out, in] there.
_KERNEL_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}


def to_torch(model: Model, part: str) -> dict[str, np.ndarray]:
    """One part's `state_dict`."""
    return {
        name: np.ascontiguousarray(np.asarray(value).transpose(_axes(path, value)))
        for _, path, name, value in _tensors(model, part)
    }


def shapes(model: Model, part: str) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(value.shape[axis] for axis in _axes(path, value))
        for _, path, name, value in _tensors(model, part)
    }


def from_torch(model: Model, part: str, tensors: Mapping[str, np.ndarray]) -> Model:
    """`model` with one part's weights taken from a `state_dict`, which must fit exactly."""
    wanted = shapes(model, part)
    faults = {
        "missing": sorted(wanted.keys() - tensors.keys()),
        "unexpected": sorted(tensors.keys() - wanted.keys()),
        "of another shape": [
            f"{name} {list(tensors[name].shape)} for {list(shape)}"
            for name, shape in wanted.items()
            if name in tensors and tensors[name].shape != shape
        ],
    }
    if any(faults.values()):
        found = "; ".join(f"{kind}: {some(names, 3)}" for kind, names in faults.items() if names)
        raise UserError(f"The weights do not fit the {part}. Tensors {found}.")
    loaded: dict[str, dict] = {"params": {}, "batch_stats": {}}
    for collection, path, name, value in _tensors(model, part):
        tensor = tensors[name].transpose(np.argsort(_axes(path, value)))
        loaded[collection][path] = tensor.astype(value.dtype)
    trees = {collection: traverse_util.unflatten_dict(flat) for collection, flat in loaded.items()}
    return model.replace(
        params={**model.params, part: trees["params"]},
        batch_stats={**model.batch_stats, part: trees["batch_stats"]},
    )


def _tensors(model: Model, part: str) -> Iterator[tuple[str, tuple[str, ...], str, np.ndarray]]:
    for collection in "params", "batch_stats":
        for path, value in traverse_util.flatten_dict(getattr(model, collection)[part]).items():
            yield collection, path, ".".join([*path[:-1], _LEAVES.get(path[-1], path[-1])]), value


def _axes(path: tuple[str, ...], value: np.ndarray) -> tuple[int, ...]:
    return _KERNEL_AXES[value.ndim] if path[-1] == "kernel" else tuple(range(value.ndim))
