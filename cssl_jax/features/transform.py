"""What a transform is: a linear map on frozen features, fitted in one pass with no optimiser."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from cssl_jax.data.augment.recipe import Augment
from cssl_jax.data.dataset import Dataset
from cssl_jax.features.encoder import Encoder, LinearMap
from cssl_jax.features.store import CROP, FeatureStore, View
from cssl_jax.fields import Probability

State = dict[str, np.ndarray]
PART = 4096  # The most images in one `update`.


@dataclasses.dataclass(frozen=True)
class Transform(abc.ABC):
    """Its fields are config keys. Its state is stored with each task, and holds no image.

    Attributes:
        strength: From 0, which keeps the features' cosines, to 1. The guard may lower it.
        is_augmented: Whether `update` also gets the features of a random view of each image.
        joins_blocks: Whether it reads the backbone's `joined_blocks`, and not only the last.
    """

    strength: Probability = 1.0  # How much whitening is applied.

    is_augmented: ClassVar[bool] = False
    joins_blocks: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, widths: Sequence[int]) -> State:
        """The state before any image, for the features of blocks with these widths."""

    @abc.abstractmethod
    def update(self, state: State, features: np.ndarray) -> State:
        """The state with a part of a delivery, from its float64 features [view, image, feature]."""

    @abc.abstractmethod
    def finalize(self, state: State) -> LinearMap:
        """The map. It must be invertible, so that stored features can be converted to the next."""

    def on_last_block(self) -> "Transform":
        """The form for `train.whiten_from=last_block`."""
        return self

    def views_for(self, augment: Augment, seed: int) -> list[View]:
        return [CROP, View("random", augment, seed)] if self.is_augmented else [CROP]

    def fit(
        self,
        state: State | None,
        encoder: Encoder,
        store: FeatureStore,
        deliveries: Sequence[np.ndarray],
        views: list[View],
    ) -> tuple[Encoder, State]:
        """The encoder with its map fitted on `state` and these images, and the new state."""
        widths = encoder.model.joined_widths[0 if self.joins_blocks else -1 :]
        if self.joins_blocks:  # A copy would be its own nearest neighbour.
            deliveries = [_distinct(store.dataset, images) for images in deliveries]
        parts = [part for own in deliveries for part in np.array_split(own, -(-len(own) // PART))]
        state = state or self.init(widths)
        for features in store.joined(encoder, parts, views):
            state = self.update(state, features[..., -sum(widths) :].astype(np.float64))
        kernel, bias = self.finalize(state)
        linear_map = LinearMap(kernel.astype(np.float32), bias.astype(np.float32))
        return dataclasses.replace(encoder, linear_map=linear_map), state


def _distinct(dataset: Dataset, images: np.ndarray) -> np.ndarray:
    """One of each image's copies, in the order of their digests, which no name bears on."""
    images = images[np.argsort(dataset.digests[images], kind="stable")]
    return images[np.unique(dataset.pictures[images], return_index=True)[1]]


def add_moments(state: State, name: str, rows: np.ndarray) -> State:
    """`name.mean` and the centred `name.squares` of the state's `count` rows and these.

    This is Chan, Golub and LeVeque's merge. If the squares are a vector, only the diagonal is kept.
    """
    mean, squares, count = state[f"{name}.mean"], state[f"{name}.squares"], state["count"]
    shift, fraction = rows.mean(axis=0) - mean, len(rows) / (count + len(rows))
    rows = np.vstack([rows - rows.mean(axis=0), shift * np.sqrt(count * fraction)])
    added = rows.T @ rows if squares.ndim == 2 else np.sum(rows**2, axis=0)
    return {f"{name}.mean": mean + fraction * shift, f"{name}.squares": squares + added}
