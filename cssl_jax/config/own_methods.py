"""A user's own objective or strategy, in words that a run can store and compare."""

import inspect
import re
from typing import Any

from cssl_jax.objectives.base import Objective
from cssl_jax.strategies.base import Strategy


def describe(method: Objective | Strategy | str) -> str:
    """Its class and its public attributes, as in `Mine(weight=1.0)`. Its code is not part of it."""
    if isinstance(method, str):
        return method
    names = set(dir(method)) - set(dir(Objective)) - set(dir(Strategy))
    values: dict[str, Any] = {
        name: getattr(method, name)
        for name in sorted(names)
        if not name.startswith("_") and not hasattr(inspect.getattr_static(method, name), "__get__")
    }
    fields = ", ".join(f"{name}={value!r}" for name, value in values.items())
    return re.sub(r" at 0x[0-9a-f]+", "", f"{type(method).__name__}({fields})")
