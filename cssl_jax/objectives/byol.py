"""BYOL (Grill et al., 2020)."""

import dataclasses
from typing import Any

import flax.linen as nn
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.fields import Count, Probability
from cssl_jax.models import MLP, Model
from cssl_jax.objectives.base import MOMENTUM_PARTS, Forward, TwoView, ema_update
from cssl_jax.ops.losses import cosine, swap


@dataclasses.dataclass(frozen=True)
class BYOL(TwoView):
    """2 - 2 cos(predictor(z_a), k_b), *summed* over both directions (BYOL's Eq. 2)."""

    embedding_dim: Count = 256
    projector_hidden_dim: Count = 4096
    predictor_hidden_dim: Count = 4096  # The predictor's hidden width.
    ema_decay: tuple[Probability, Probability] = (0.99, 1.0)

    def heads(self, encoder: nn.Module) -> dict[str, nn.Module]:
        dim = self.embedding_dim
        return {
            "projector": MLP((encoder.feature_dim, self.projector_hidden_dim, dim)),
            "predictor": MLP((dim, self.predictor_hidden_dim, dim)),
        }

    def init(self, key: Array, model: Model) -> Any:
        return {"momentum": model.only(*MOMENTUM_PARTS)}

    def loss(self, model: Model, state: Any, batch: Batch, key: Array) -> Forward:
        features, z, model = model.embed(batch.views, train=True)
        predictions, model = model.apply("predictor", z, train=True)
        _, k, momentum_model = state["momentum"].embed(batch.views, train=True)
        loss = 2 * (2 - 2 * cosine(predictions, swap(k)))
        outputs = {"features": features, "embeddings": z, "momentum": momentum_model}
        return Forward(model, {"alignment": loss}, outputs)

    def distill(self, p: Array, f: Array) -> Array:
        return 2 - 2 * cosine(p, f)

    def update(self, state: Any, forward: Forward, model: Model, progress: Array) -> Any:
        moved = ema_update(forward.outputs["momentum"], model, self.ema_decay, progress)
        return {"momentum": moved}
