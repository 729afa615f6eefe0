"""Continual self-supervised learning in JAX. Only the names in `__all__` are public."""

from cssl_jax.config.files import load_config

__all__ = ["load_config"]
__version__ = "0.1.0"
