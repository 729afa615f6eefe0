"""Weights under PyTorch's names: to and from a `Model`, and in safetensors or torch files."""

import collections
import functools
import io
import json
import math
import pickle
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util
from flax.core import FrozenDict

from cssl_jax.errors import UserError, first_line, printable, some
from cssl_jax.models.base import Backbone
from cssl_jax.models.layers import Tensors
from cssl_jax.models.model import Model
from cssl_jax.system import formats, storage

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
# Kernels are [h, w, in, out] and [in, out] here, [out, in, h, w] and [out, in] there.
_KERNEL_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}
# What a file may hold besides a backbone: heads, a linear map, what only training used, counters.
_NOT_BACKBONE = re.compile(
    rf"(fc|head|pooler|classifier|{formats.WHITENING})\..*|decoder_.*"
    r"|(embeddings\.)?mask_token|.*\.num_batches_tracked"
)
# By safetensors' names, and by those of torch's storages.
_TYPES: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": jnp.bfloat16}
_TYPES |= {"I64": "<i8", "I32": "<i4", "U8": "u1", "BOOL": "?"}
_STORAGES: dict[str, Any] = {"Double": "<f8", "Float": "<f4", "Half": "<f2", "Bool": "?"}
_STORAGES |= {"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1"}
_STORAGES |= {"BFloat16": jnp.bfloat16}
_OLD_FORMAT = 0x1950A86A20F9469CFC6C  # The first pickle in a file from before PyTorch 1.6.


def to_torch(model: Model, part: str = "encoder") -> Tensors:
    """One part's state dict."""
    return {
        name: np.ascontiguousarray(np.asarray(value).transpose(axes))
        for name, (_, value, axes) in _weights(model, part).items()
    }


def from_torch(model: Model, part: str, tensors: Mapping[str, np.ndarray]) -> Model:
    """`model` with one part's weights taken from a state dict, which must fit exactly."""
    weights = _weights(model, part)
    shapes = {name: [value.shape[i] for i in axes] for name, (_, value, axes) in weights.items()}
    faults = {
        "missing": sorted(shapes.keys() - tensors.keys()),
        "unexpected": sorted(tensors.keys() - shapes.keys()),
        "of another shape": [
            f"{name} {list(tensors[name].shape)} for {shape}"
            for name, shape in shapes.items()
            if name in tensors and list(tensors[name].shape) != shape
        ],
    }
    if any(faults.values()):
        found = "; ".join(f"{kind}: {some(names, 3)}" for kind, names in faults.items() if names)
        raise UserError(f"The weights do not fit the {part}. Tensors {found}.")
    flat = {
        path: tensors[name].transpose(np.argsort(axes)).astype(value.dtype)
        for name, (path, value, axes) in weights.items()
    }
    loaded = traverse_util.unflatten_dict(flat)
    return model.replace(
        params={**model.params, part: loaded.get("params", {})},
        batch_stats={**model.batch_stats, part: loaded.get("batch_stats", {})},
    )


def _weights(model: Model, part: str) -> dict[str, tuple]:
    """By its name in PyTorch, each weight's path, its value, and its axes in PyTorch's order."""
    variables = {"params": model.params[part], "batch_stats": model.batch_stats[part]}
    weights = {}
    for path, value in traverse_util.flatten_dict(variables).items():
        name = ".".join([*path[1:-1], _LEAVES.get(path[-1], path[-1])])
        axes = _KERNEL_AXES[value.ndim] if path[-1] == "kernel" else range(value.ndim)
        weights[name] = path, value, axes
    return weights


def load_backbone(backbone: Backbone, tensors: Tensors) -> Model:
    """A model whose `encoder` has these weights, under our names and for any image size."""
    model = _shapes(backbone, jax.dtypes.canonicalize_dtype(float))
    needed = _weights(model, "encoder")
    own = {n: t for n, t in tensors.items() if n in needed or not _NOT_BACKBONE.fullmatch(n)}
    return from_torch(model, "encoder", backbone.resize(own))


@functools.lru_cache(maxsize=4)
def _shapes(backbone: Backbone, dtype: np.dtype) -> Model:
    """A model whose weights are only shapes. Drawing real ones would take seconds."""
    images = jax.ShapeDtypeStruct((1, 1, *backbone.input_shape), dtype)
    found = jax.eval_shape(lambda x: backbone.init(jax.random.key(0), x, False), images)
    params, statistics = ({"encoder": found.get(name, {})} for name in ("params", "batch_stats"))
    return Model(FrozenDict(encoder=backbone), params, statistics)


def to_bytes(tensors: Tensors) -> bytes:
    return safetensors.numpy.save(tensors, {"format_version": str(formats.VERSION)})


def from_bytes(content: bytes, path: Path) -> Tensors:
    try:
        views = safetensors.deserialize(content)
        tensors = {
            n: np.frombuffer(v["data"], _TYPES[v["dtype"]]).reshape(v["shape"]) for n, v in views
        }
    except (KeyError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot read {printable(path)} as safetensors: {error}. Restore or replace it."
        ) from error
    version = metadata(content).get("format_version", "")
    storage.check_version(int(version) if version.isdecimal() else 0, path)
    return tensors


def metadata(content: bytes) -> dict[str, str]:
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return header.get("__metadata__") or {}


def from_pickle(content: bytes, path: Path) -> Tensors:
    """What `torch.save` wrote, read without running its code. Names are paths through its dicts."""
    try:
        saved = _from_zip(content) if content.startswith(b"PK") else _from_stream(content)
        return dict(_tensors(saved, ()))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UserError(
            f"Cannot read {printable(path)} as a file of torch.save ({first_line(error)}). "
            "Download it again, or save its state dict with safetensors.torch.save_file."
        ) from error


class _Inert:
    """Stands for every class and function that the pickle names, such as a trainer's arguments."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *arguments: Any, **keywords: Any) -> Self:
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], storage: Callable[[str, Any, int], np.ndarray]) -> None:
        super().__init__(stream, encoding="latin1")
        self._storage, self.storages = storage, dict[str, np.ndarray]()

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.removesuffix("Storage") in _STORAGES:
            return name.removesuffix("Storage")
        known = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": _tensor,
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        return known.get(f"{module}.{name}", _Inert)

    def persistent_load(self, record: Any) -> Any:
        if record[0] != "storage":  # The old format also names a module's source in this way.
            return _Inert
        _, kind, key, _, count = record[:5]
        if key not in self.storages:
            self.storages[key] = self._storage(key, _STORAGES[kind], count)
        return self.storages[key]


def _tensor(storage: np.ndarray, offset: int, shape: tuple, strides: tuple, *_: Any) -> np.ndarray:
    if not math.prod(shape):
        return np.zeros(shape, storage.dtype)
    size, steps = storage.itemsize, [step * storage.itemsize for step in strides]
    return np.ndarray(shape, storage.dtype, storage.view("u1").data, offset * size, steps)


def _from_zip(content: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        folder = archive.namelist()[0].partition("/")[0]

        def storage(key: str, dtype: Any, count: int) -> np.ndarray:
            return np.frombuffer(archive.read(f"{folder}/data/{key}"), dtype, count)

        return _Unpickler(archive.open(f"{folder}/data.pkl"), storage).load()


def _from_stream(content: bytes) -> Any:
    """Three pickles of headers, the object, its storages' keys, and then each one's numbers."""
    stream = io.BytesIO(content)

    def unpickler() -> _Unpickler:
        return _Unpickler(stream, lambda key, dtype, count: np.zeros(count, dtype))

    if unpickler().load() != _OLD_FORMAT:
        raise ValueError("it does not start as one")
    for _header in "protocol", "system":
        unpickler().load()
    main = unpickler()
    saved = main.load()
    for key in unpickler().load():
        stream.seek(8, io.SEEK_CUR)  # The count again.
        if stream.readinto(main.storages[key].view("u1").data) < main.storages[key].nbytes:
            raise ValueError("it breaks off")
    return saved


def _tensors(saved: Any, path: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(saved, np.ndarray):
        yield ".".join(path), saved
    elif isinstance(saved, dict):
        for key, value in saved.items():
            yield from _tensors(value, (*path, str(key)))
