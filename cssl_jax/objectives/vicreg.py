"""VICReg (Bardes et al., 2022)."""

import dataclasses
from typing import Any

import flax.linen as nn
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.fields import Count, NonNegative
from cssl_jax.models import MLP, Model
from cssl_jax.objectives.base import Forward, TwoView
from cssl_jax.ops import losses, parallel


@dataclasses.dataclass(frozen=True)
class VICReg(TwoView):
    """λ mse(z_a, z_b) + Σ_views (μ mean relu(1 - std) + ν Σ_{i≠j} cov_ij² / D) (its Eq. 6)."""

    embedding_dim: Count = 2048
    projector_hidden_dim: Count = 2048
    invariance_weight: NonNegative = 25.0  # That term's weight.
    variance_weight: NonNegative = 25.0  # That term's weight.
    covariance_weight: NonNegative = 1.0  # That term's weight.

    def heads(self, encoder: nn.Module) -> dict[str, nn.Module]:
        hidden = self.projector_hidden_dim
        return {"projector": MLP((encoder.feature_dim, hidden, hidden, self.embedding_dim))}

    def loss(self, model: Model, state: Any, batch: Batch, key: Array) -> Forward:
        features, z, model = model.embed(batch.views, train=True)
        variance, covariance = losses.variance_covariance(parallel.gather(z))
        terms = {
            "invariance": self.invariance_weight * losses.mse(z[0], z[1]),
            "variance": self.variance_weight * variance,
            "covariance": self.covariance_weight * covariance,
        }
        return Forward(model, terms, {"features": features, "embeddings": z})

    def distill(self, p: Array, f: Array) -> Array:
        return losses.mse(p, f)
