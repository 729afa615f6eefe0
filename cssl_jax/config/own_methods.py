"""A user's own objective or strategy, in words that a run can store and compare."""

import inspect
import re

from cssl_jax.objectives.base import Objective
from cssl_jax.strategies.base import Strategy


def describe(method: Objective | Strategy | str) -> str:
    """Its class and its public attributes, as in `Mine(weight=1.0)`. Its code is not part of it."""
    if isinstance(method, str):
        return method
    base = Objective if isinstance(method, Objective) else Strategy
    values = {}
    for name in (name for name in dir(method) if not name.startswith("_")):
        on_class = inspect.getattr_static(type(method), name, None)
        is_code = hasattr(on_class, "__get__") and not inspect.ismemberdescriptor(on_class)
        if name in getattr(method, "__dict__", ()) or not is_code:
            value = getattr(method, name)
            if not hasattr(base, name) or value != getattr(base, name):
                values[name] = getattr(value, "__qualname__", None) or repr(value)
    fields = ", ".join(f"{name}={words}" for name, words in values.items())
    return re.sub(r" at 0x[0-9a-f]+", "", f"{type(method).__name__}({fields})")
