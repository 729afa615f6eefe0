"""Barlow Twins (Zbontar et al., 2021)."""

import dataclasses
from typing import Any, Literal

import flax.linen as nn
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.fields import Count, NonNegative, Positive
from cssl_jax.models import MLP, Model
from cssl_jax.objectives.base import Forward, TwoView
from cssl_jax.ops import parallel
from cssl_jax.ops.losses import correlation_errors, cosine, swap


@dataclasses.dataclass(frozen=True)
class BarlowTwins(TwoView):
    """scale (Σ (C_ii - 1)² + λ Σ_{i≠j} C_ij²), C the cross-correlation of z_a and z_b (Eq. 1)."""

    embedding_dim: Count = 2048
    projector_hidden_dim: Count = 2048
    off_diagonal_weight: NonNegative = 0.005  # The off-diagonal terms' weight.
    scale: Positive = 0.1  # The whole loss's factor.
    # Follows AugNeg's code or its appendix.
    augneg_form: Literal["released", "appendix"] = "released"

    def heads(self, encoder: nn.Module) -> dict[str, nn.Module]:
        hidden = self.projector_hidden_dim
        return {"projector": MLP((encoder.feature_dim, hidden, hidden, self.embedding_dim))}

    def loss(self, model: Model, state: Any, batch: Batch, key: Array) -> Forward:
        features, z, model = model.embed(batch.views, train=True)
        invariance, redundancy = self._terms(z[:1], z[1:])
        terms = {"invariance": invariance, "redundancy": redundancy}
        return Forward(model, terms, {"features": features, "embeddings": z})

    def distill(self, p: Array, f: Array) -> Array:
        invariance, redundancy = self._terms(p, f)
        return invariance + redundancy

    def repel(self, z: Array, p: Array, f: Array) -> Array:
        """As released, sym cos(p_a, f_b).

        In AugNeg's appendix C.1, the redundancy terms of C(z_a, f_b) and C(p_a, z_b).
        """
        if self.augneg_form == "released":
            return cosine(p, swap(f))
        return self._terms(z, swap(f))[1] + self._terms(p, swap(z))[1]

    def _terms(self, x: Array, y: Array) -> tuple[Array, Array]:
        diagonal, off_diagonal = correlation_errors(*parallel.gather((x, y)))
        return self.scale * diagonal, self.scale * self.off_diagonal_weight * off_diagonal
