"""MoCo v2+ (Chen et al., 2020; Chen and He, 2021)."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.fields import Count, Positive, Probability
from cssl_jax.models import MLP, Model
from cssl_jax.objectives.base import MOMENTUM_PARTS, Contrastive, Forward, ema_update
from cssl_jax.ops import losses, parallel
from cssl_jax.ops.buffers import Queue
from cssl_jax.ops.losses import l2_normalize, swap


@dataclasses.dataclass(frozen=True)
class MoCo(Contrastive):
    """sym nce(u(z_a), u(k_b), queue[b]), the base of AugNeg's Algorithm 1.

    Each view has its own queue, which takes u(k) after the loss.
    """

    embedding_dim: Count = 128  # The projector's output width.
    projector_hidden_dim: Count = 2048  # The projector's hidden width.
    temperature: Positive = 0.2  # The temperature τ.
    queue_size: Count = 65536  # Entries per view.
    ema_decay: tuple[Probability, Probability] = (0.99, 0.999)  # At a task's start and end.

    @property
    def queue_length(self) -> int:
        return self.queue_size

    def heads(self, encoder: nn.Module) -> dict[str, nn.Module]:
        sizes = (encoder.feature_dim, self.projector_hidden_dim, self.embedding_dim)
        return {"projector": MLP(sizes, batch_norm=False)}

    def init(self, key: Array, model: Model) -> Any:
        queue = Queue.random(key, self.queue_size, self.embedding_dim)
        return {"momentum": model.only(*MOMENTUM_PARTS), "queue": queue}

    def loss(self, model: Model, state: Any, batch: Batch, key: Array) -> Forward:
        features, z, model = model.embed(batch.views, train=True)
        _, k, momentum_model = state["momentum"].embed(batch.views, train=True)
        z, k, queue = l2_normalize(z), l2_normalize(k), state["queue"].entries
        outputs = {
            "features": features,
            "embeddings": z,
            "positives": swap(k),
            "negatives": queue,
            "keys": k,
            "momentum": momentum_model,
        }
        loss = self.contrast(z, swap(k), [queue], self.temperature)
        return Forward(model, {"contrast": loss}, outputs)

    def contrast(
        self, anchors: Array, positives: Array, negatives: Sequence[Array], temperature: float
    ) -> Array:
        # View a meets the queues of view b. The anchors are swapped, since they are smaller.
        return losses.queue_nce(swap(anchors), swap(positives), negatives, temperature)

    def update(self, state: Any, forward: Forward, model: Model, progress: Array) -> Any:
        outputs = forward.outputs
        return {
            "momentum": ema_update(outputs["momentum"], model, self.ema_decay, progress),
            "queue": state["queue"].push(parallel.gather(outputs["keys"])),
        }
