"""The tensors in a file of `torch.save`, read without PyTorch and without running its pickle."""

import collections
import io
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Self

import jax.numpy as jnp
import numpy as np

from cssl_jax.errors import UserError, first_line, printable

_TYPES: dict[str, Any] = {"Double": "<f8", "Float": "<f4", "Half": "<f2", "BFloat16": jnp.bfloat16}
_TYPES |= {"Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1", "Byte": "u1", "Bool": "?"}
_OLD_FORMAT = 0x1950A86A20F9469CFC6C  # The first pickle in a file from before PyTorch 1.6.


def read(content: bytes, path: Path) -> dict[str, np.ndarray]:
    """Each tensor by its path through the file's dicts, as in `state_dict.module.conv1.weight`."""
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
        if module == "torch" and name.removesuffix("Storage") in _TYPES:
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
            self.storages[key] = self._storage(key, _TYPES[kind], count)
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
    _, _, saved = unpickler().load(), unpickler().load(), (main := unpickler()).load()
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
