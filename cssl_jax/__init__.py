"""Continual self-supervised learning in JAX. Only the names in `__all__` are public."""

from cssl_jax.api import run
from cssl_jax.config.files import load_config
from cssl_jax.embedding import load_encoder
from cssl_jax.objectives.base import Objective
from cssl_jax.strategies.base import Strategy

__all__ = ["Objective", "Strategy", "load_config", "load_encoder", "run"]
__version__ = "0.1.0"
