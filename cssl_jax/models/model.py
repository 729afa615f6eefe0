"""A set of named modules together with their weights."""

from typing import Any, Self

import flax.linen as nn
import jax
from flax import struct
from flax.core import FrozenDict
from jax import Array


class Model(struct.PyTreeNode):
    """Named parts (encoder, projector, ...) as one pytree. The modules are its static side.

    The trained network, the momentum network and the teacher are each a `Model`.
    """

    modules: FrozenDict = struct.field(pytree_node=False, default=FrozenDict())
    params: dict[str, Any] = struct.field(default_factory=dict)
    batch_stats: dict[str, Any] = struct.field(default_factory=dict)

    @property
    def feature_dim(self) -> int:
        return self.modules["encoder"].feature_dim

    def add(self, name: str, module: nn.Module, key: Array) -> Self:
        """With a newly initialised part, in place of any of that name. Not for use under jit."""
        assert not isinstance(key, jax.core.Tracer), "Parts are added between tasks."
        example = jax.ShapeDtypeStruct(
            (1, 1, *module.input_shape), jax.dtypes.canonicalize_dtype(float)
        )
        variables = module.lazy_init(key, example, False)
        return self.replace(
            modules=self.modules.copy({name: module}),
            params={**self.params, name: variables["params"]},
            batch_stats={**self.batch_stats, name: variables.get("batch_stats", {})},
        )

    def only(self, *names: str) -> Self:
        return self.replace(
            modules=FrozenDict({name: self.modules[name] for name in names}),
            params={name: self.params[name] for name in names},
            batch_stats={name: self.batch_stats[name] for name in names},
        )

    def apply(self, name: str, x: Array, *, train: bool) -> tuple[Array, Self]:
        """A part's output, and the model with the running statistics that the pass leaves."""
        variables = {"params": self.params[name], "batch_stats": self.batch_stats[name]}
        y, changed = self.modules[name].apply(variables, x, train, mutable="batch_stats")
        return y, self.replace(batch_stats={**self.batch_stats, name: changed["batch_stats"]})

    def embed(self, views: Array, *, train: bool) -> tuple[Array, Array, Self]:
        """The encoder's features, the projector's embeddings, and the model after both."""
        features, model = self.apply("encoder", views, train=train)
        embeddings, model = model.apply("projector", features, train=train)
        return features, embeddings, model
