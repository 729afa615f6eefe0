"""An encoder as a user gets it, and the one way in which images become its features."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from PIL import Image

from cssl_jax.data import readers
from cssl_jax.data.batch import Batch, Views
from cssl_jax.data.images.pixels import Reading
from cssl_jax.data.images.preprocessing import Preprocessing
from cssl_jax.data.loader import Loader
from cssl_jax.data.settings import DataSettings
from cssl_jax.errors import DivergedError, UserError
from cssl_jax.models import ADAPTERS, Model, state_dicts
from cssl_jax.ops import parallel
from cssl_jax.system import formats

BATCH_SIZE = 64  # On each device, for images that are no run's own.
_IN_CACHE = 16
Tensors = dict[str, np.ndarray]


class LinearMap(NamedTuple):
    """features · kernel + bias. It reads as many of the last joined features as it has rows."""

    kernel: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features @ self.kernel + self.bias).astype(np.float32)

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray]) -> Self | None:
        """From a stored encoder's tensors, if they have one."""
        weight, bias = (tensors.get(f"{formats.WHITENING}.{name}") for name in ("weight", "bias"))
        return None if weight is None or bias is None else cls(weight.T, bias)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """Preprocessing, a backbone's weights and a fitted transform, under one fingerprint."""

    model: Model  # The part `encoder`, and any adapters.
    data: DataSettings  # How images are read and preprocessed.
    linear_map: LinearMap | None = None
    task: int | None = None  # The task after which it was stored.

    def __repr__(self) -> str:
        return f"<cssl_jax encoder with {self.feature_dim} features>"

    def __call__(self, images: Iterable[Any]) -> np.ndarray:
        """float32 [image, feature], from paths, PIL images or uint8 arrays of any sizes.

        An array is [height, width] or [height, width, channel], and may have more bits or bands
        if the run's images had. An image that cannot be read raises a `ValueError`, so there is
        always a row for each.
        """
        # The rows of one colour image would pass for a stack of narrow grey ones.
        is_one_array = isinstance(images, np.ndarray) and images.shape[2:] in ((1,), (3,), (4,))
        if is_one_array or isinstance(images, str | os.PathLike | Image.Image):
            raise UserError("An encoder takes a sequence of images. For one, write [image].")
        dataset = readers.in_memory(list(images), self.data)
        every = np.arange(len(dataset.labels))
        rows = [np.zeros((0, sum(self.model.joined_widths)), np.float32)]
        with Loader.of_crops(dataset, self.data, is_shared=False) as loader:
            forward = Forward(Views(self.data), "crop")
            rows += map_images(forward, (self.model, 0), loader, every, batch_size(len(every)))
        return self.transform(np.concatenate(rows))

    @property
    def feature_dim(self) -> int:
        return len(self.linear_map.bias) if self.linear_map else self.model.feature_dim

    @property
    def input_dim(self) -> int:
        """How many of the backbone's joined features it reads, from their end."""
        return len(self.linear_map.kernel) if self.linear_map else self.model.feature_dim

    @property
    def joins_blocks(self) -> bool:
        return self.input_dim > self.model.feature_dim

    def transform(self, joined: np.ndarray) -> np.ndarray:
        """From the backbone's joined features to the encoder's."""
        rows = joined[..., -self.input_dim :]
        return finite(self.linear_map(rows) if self.linear_map else rows.copy())

    @functools.cached_property
    def backbone(self) -> Self:
        """The encoder without its linear map."""
        return dataclasses.replace(self, linear_map=None) if self.linear_map else self

    def with_data(self, **changes: Any) -> Self:
        return dataclasses.replace(self, data=dataclasses.replace(self.data, **changes))

    def tensors(self, map_name: str = formats.WHITENING) -> Tensors:
        """PyTorch's state dict, in which the linear map is the layer `map_name`."""
        tensors = state_dicts.to_torch(self.model, "encoder")
        if self.linear_map:
            tensors[f"{map_name}.weight"] = np.ascontiguousarray(self.linear_map.kernel.T)
            tensors[f"{map_name}.bias"] = self.linear_map.bias
        return tensors

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of all that decides the features. Users' files hold it, so its rule can never change."""
        module, tensors = self.model.modules["encoder"], self.tensors()
        if self.model.has_adapters:
            tensors |= state_dicts.to_torch(self.model, ADAPTERS)
        shape = [getattr(module, key, None) for key in formats.UNSEEN_IN_WEIGHTS]
        steps, reading = Preprocessing.of(self.data), Reading.of(self.data)
        choices = getattr(module, "activation", "gelu"), steps.interpolation
        shape += [each for each in choices if each not in ("gelu", "bicubic")]
        sizes = np.append(steps.resize, steps.crop).tolist()
        numbers = [sizes, steps.mean, steps.std, reading.bands, reading.range]
        total = hashlib.sha256(json.dumps([shape, [[*map(float, n)] for n in numbers]]).encode())
        for name in sorted(tensors):
            total.update(name.encode() + tensors[name].astype("<f4").tobytes())
        return total.hexdigest()[:32]

    def record(self) -> dict[str, Any]:
        """What a file of features or an export says of its encoder."""
        preprocessing = Preprocessing.of(self.data).as_stored()
        record = {"task": self.task, "fingerprint": self.fingerprint}
        return record | {"preprocessing": preprocessing} | Reading.of(self.data).as_stored()

    def converter_to(self, other: Self) -> Callable[[np.ndarray], np.ndarray] | None:
        """From this encoder's features to the other's, if only their linear maps differ.

        With x · kernel + bias for each, theirs are (ours - bias) kernel⁻¹ kernel' + bias'. That
        needs the other to read no block that this one does not.
        """
        if self.fingerprint == other.fingerprint:
            return lambda rows: rows
        unread = self.input_dim - other.input_dim
        if unread < 0 or self.backbone.fingerprint != other.backbone.fingerprint:
            return None
        identity = np.eye(self.model.feature_dim), np.zeros(self.model.feature_dim)
        kernel, bias = self.linear_map or identity
        their_kernel, their_bias = other.linear_map or identity
        both = np.linalg.solve(kernel.astype(float), np.pad(their_kernel, ((unread, 0), (0, 0))))
        return LinearMap(both, their_bias - bias @ both).__call__


@dataclasses.dataclass(frozen=True)
class Forward:
    """The backbone's joined features [image, feature] of one view of each image, on a device.

    Attributes:
        view: `crop` takes the loader's images as they are, `centre` crops their middle, and
            `random` augments each by its content and the seed.
    """

    views: Views
    view: str

    def __call__(self, state: tuple[Model, Array], batch: Batch) -> Array:
        model, seed = state
        if self.view == "random":
            batch = self.views.by_content(batch, seed)
        else:
            batch = self.views.whole(batch) if self.view == "crop" else self.views.centre(batch)
        # An accelerator's default keeps 3 digits, which a transform would magnify.
        with jax.default_matmul_precision(None if self.view == "centre" else "highest"):
            return joined_features(model, batch.views).astype(np.float32)


def joined_features(model: Model, views: Array) -> Array:
    """[image, feature] of one view. A CPU keeps the tokens of a few images in its cache."""

    def of(images: Array) -> Array:
        return model.apply("encoder", images[None], train=False, joined=True)[0][0]

    [images] = views
    if jax.default_backend() != "cpu" or not model.modules["encoder"].has_attention:
        return of(images)
    parts = images.reshape(-1, math.gcd(len(images), _IN_CACHE), *images.shape[1:])
    return jax.lax.map(of, parts).reshape(len(images), -1)


def finite(rows: np.ndarray) -> np.ndarray:
    if not np.isfinite(rows).all():
        raise DivergedError(
            "The encoder's features are not finite: training diverged. Use an earlier task's "
            "encoder, or start a new run with a lower optimizer.learning_rate."
        )
    return rows


def map_images(
    function: Callable[[Any, Batch], Any], state: Any, loader: Loader, images: np.ndarray, size: int
) -> Iterator[Any]:
    """`function(state, batch)` of the images, `size` at a time. It gives arrays [image, ...]."""
    size += -size % len(parallel.devices() if loader.is_shared else parallel.own_devices())
    compiled = parallel.each_part(function, parallel.own_devices())
    state = parallel.replicate(state)
    started = (compiled(state, batch) for batch in loader.in_order(images, size))
    # The devices work on the next batch while this one's result is fetched and used.
    for i, (result, _) in enumerate(itertools.pairwise(itertools.chain(started, [None]))):
        result = jax.device_get(result)
        if loader.is_shared and jax.process_count() > 1:
            result = multihost_utils.process_allgather(result, tiled=True)
        yield jax.tree.map(operator.itemgetter(slice(len(images) - i * size)), result)


def batch_size(images: int) -> int:
    """For so many images. Each size is compiled, so there are few."""
    devices = len(parallel.own_devices())
    return devices * min(1 << ((images - 1) // devices).bit_length(), BATCH_SIZE)
