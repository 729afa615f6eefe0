"""Weights under PyTorch's names and in its layouts. The modules already carry its layer names."""

from collections.abc import Iterator, Mapping

import numpy as np
from flax import traverse_util

from cssl_jax.errors import UserError, some
from cssl_jax.models.model import Model

_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
# Kernels are [h, w, in, out] and [in, out] here, [out, in, h, w] and [out, in] there.
_AXES = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}


def to_torch(model: Model, part: str) -> dict[str, np.ndarray]:
    """One part's `state_dict`."""
    return {
        name: np.ascontiguousarray(np.asarray(value).transpose(_AXES[value.ndim]))
        for _, _, name, value in _tensors(model, part)
    }


def from_torch(model: Model, part: str, tensors: Mapping[str, np.ndarray]) -> Model:
    """`model` with one part's weights taken from a `state_dict`, which must fit exactly."""
    shapes = {
        name: tuple(value.shape[axis] for axis in _AXES[value.ndim])
        for _, _, name, value in _tensors(model, part)
    }
    faults = {
        "missing": sorted(shapes.keys() - tensors.keys()),
        "unexpected": sorted(tensors.keys() - shapes.keys()),
        "of another shape": [n for n in shapes if n in tensors and tensors[n].shape != shapes[n]],
    }
    if any(faults.values()):
        found = "; ".join(f"{kind}: {some(names)}" for kind, names in faults.items() if names)
        raise UserError(f"The weights do not fit the {part}. Tensors {found}.")
    loaded: dict[str, dict] = {"params": {}, "batch_stats": {}}
    for collection, path, name, value in _tensors(model, part):
        tensor = tensors[name].transpose(np.argsort(_AXES[value.ndim]))
        loaded[collection][path] = tensor.astype(value.dtype)
    trees = {collection: traverse_util.unflatten_dict(flat) for collection, flat in loaded.items()}
    return model.replace(
        params={**model.params, part: trees["params"]},
        batch_stats={**model.batch_stats, part: trees["batch_stats"]},
    )


def _tensors(model: Model, part: str) -> Iterator[tuple[str, tuple[str, ...], str, np.ndarray]]:
    for collection in "params", "batch_stats":
        for path, value in traverse_util.flatten_dict(getattr(model, collection)[part]).items():
            yield collection, path, ".".join([*path[:-1], _LEAVES[path[-1]]]), value
