"""Continual self-supervised learning in JAX. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cssl_jax.api import (
        Classifier,
        Objective,
        Strategy,
        TwoView,
        load_config,
        load_encoder,
        run,
    )

__all__ = ["Classifier", "Objective", "Strategy", "TwoView", "load_config", "load_encoder", "run"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # On first use, since importing JAX and NumPy changes the environment and the warning filters.
    if name in __all__:
        return getattr(importlib.import_module("cssl_jax.api"), name)
    raise AttributeError(f"module 'cssl_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
