"""What an objective is, and what CaSSLe and AugNeg ask of one.

Notation throughout: a and b are an image's two views, z the projector's output, k that of the
momentum network, f that of the teacher, p = g(z) with g the distillation predictor, and u(x) is
x at unit length. `sym` is the mean over (a, b) and (b, a).
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import numpy as np
from flax import struct
from jax import Array

from cssl_jax import losses, parallel
from cssl_jax.data.batch import Batch
from cssl_jax.models.model import Model


class Forward(struct.PyTreeNode):
    """The result of a forward pass. The loss is the sum of `terms`."""

    model: Model  # With the running statistics that the pass leaves.
    terms: dict[str, Array]
    outputs: dict[str, Any]  # Named intermediates: `features`, `embeddings`, ...

    def plus(self, **terms: Array) -> Self:
        return self.replace(terms={**self.terms, **terms})

    def with_outputs(self, **outputs: Any) -> Self:
        return self.replace(outputs={**self.outputs, **outputs})


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """Hyperparameters with pure methods. Whatever changes in training is in the state."""

    uses_labels: ClassVar[bool] = False
    views: ClassVar[int] = 2
    constant_rate_parts: ClassVar[tuple[str, ...]] = ()

    def refusal(self, encoder: nn.Module) -> str | None:
        """Why this objective cannot train `encoder`, if so."""
        return None

    @abc.abstractmethod
    def heads(self, encoder: nn.Module) -> dict[str, nn.Module]:
        """The parts that are trained on top of the encoder."""

    def init(self, key: Array, model: Model) -> Any:
        return None

    def begin_task(
        self, state: Any, model: Model, classes: np.ndarray, key: Array
    ) -> tuple[Model, Any]:
        """The model and the state for a task that has the labels `classes`."""
        return model, state

    @abc.abstractmethod
    def loss(self, model: Model, state: Any, batch: Batch, key: Array) -> Forward:
        """The terms on this device's share of the batch. They are averaged over the devices.

        `key` is the same on every device. The output `features`, if any, are of `batch.views`.
        """

    def forward(self, model: Model, terms: dict[str, Array], **outputs: Any) -> Forward:
        """What `loss` returns, for a subclass outside this package."""
        return Forward(model, terms, outputs)

    def update(self, state: Any, forward: Forward, model: Model, progress: Array) -> Any:
        """The next state, given the model after the optimiser's step and the task's share done."""
        return state


@dataclasses.dataclass(frozen=True)
class TwoView(Objective):
    """An objective that brings two views' embeddings together, which CaSSLe can wrap."""

    embedding_dim: int

    @abc.abstractmethod
    def distill(self, p: Array, f: Array) -> Array:
        """CaSSLe's term: how far the predictions p are from the teacher's embeddings f."""


@dataclasses.dataclass(frozen=True)
class Contrastive(TwoView):
    """An objective with negatives, to which AugNeg can add more.

    Its outputs hold the `positives` and `negatives` of its own contrast.
    """

    temperature: float

    @property
    def queue_length(self) -> int:
        """The number of queued negatives per view; 0 where they come from the batch."""
        return 0

    @property
    def teacher_temperature(self) -> float:
        """τ in the terms whose positive is the teacher's embedding."""
        return self.temperature

    @abc.abstractmethod
    def contrast(
        self, anchors: Array, positives: Array, negatives: Sequence[Array], temperature: float
    ) -> Array:
        """The contrastive loss against all the sets in `negatives` together."""

    def distill(self, p: Array, f: Array) -> Array:
        return losses.matching_nce(*parallel.gather((p, f)), self.teacher_temperature)


@dataclasses.dataclass(frozen=True)
class NonContrastive(TwoView):
    """An objective without negatives, for which AugNeg has a term that stands in for them."""

    def repel(self, z: Array, p: Array, f: Array) -> Array:
        """-sym d(p_a, f_b), with the distance d of CaSSLe's term (AugNeg §3.4, Eq. 5)."""
        return -self.distill(p, losses.swap(f))
