"""A trial of the one known difference from the AugNeg authors' ResNet. See docs/results.md."""

import dataclasses
from typing import Any

import jax

import cssl_jax


@dataclasses.dataclass(frozen=True)
class AuthorsStem(cssl_jax.Strategy):
    """Fine-tuning, from a 3 × 3 stem with the std of PyTorch's default: 1 / √(3 · 27).

    Batch norm follows it, so the features stay, and a momentum network needs no change.
    """

    def begin_task(self, task: Any) -> tuple[Any, None]:
        params = jax.tree.map(lambda x: x, task.model.params)
        if task.index == 0:
            stem = params["encoder"]["conv1"]
            stem["kernel"] = stem["kernel"] / stem["kernel"].std() / 9
        return task.model.replace(params=params), None
