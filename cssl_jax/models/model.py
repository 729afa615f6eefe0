"""A set of named modules together with their weights."""

from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.core import FrozenDict
from jax import Array

from cssl_jax import parallel

# With `in_bfloat16` these compute in it. Their weights, statistics and outputs stay in float32.
_COSTLY = ("encoder", "decoder")


class Model(struct.PyTreeNode):
    """Named parts (encoder, projector, ...) as one pytree. The modules are its static side.

    The trained network, the momentum network and the teacher are each a `Model`.
    """

    modules: FrozenDict = struct.field(pytree_node=False, default=FrozenDict())
    params: dict[str, Any] = struct.field(default_factory=dict)
    batch_stats: dict[str, Any] = struct.field(default_factory=dict)
    in_bfloat16: bool = struct.field(pytree_node=False, default=False)

    @property
    def feature_dim(self) -> int:
        return self.modules["encoder"].feature_dim

    @property
    def entropies(self) -> dict[str, Array]:
        """With adapters: each block's entropy per head without them, in the last training pass."""
        return self.batch_stats["adapters"]

    def add(self, name: str, module: nn.Module, key: Array) -> Self:
        """With a newly initialised part, in place of any of that name. Not for use under jit."""
        assert not isinstance(key, jax.core.Tracer), "Parts are added between tasks."
        dtype = jax.dtypes.canonicalize_dtype(float)
        variables = module.lazy_init(
            key, jax.ShapeDtypeStruct((1, 1, *module.input_shape), dtype), False
        )
        return self._with(name, module, variables["params"], variables.get("batch_stats", {}))

    def with_adapters(self) -> Self:
        """With GLAD's adapters, all ones, as a part that the encoder uses from now on."""
        params, entropies = {}, {}
        for name, (width, heads, layout, _) in self.modules["encoder"].blocks.items():
            ones = {"keys": jnp.ones((heads, layout.keys)), "values": jnp.ones(width)}
            params[name], entropies[name] = {"attn": ones}, jnp.zeros(heads)
        return self._with("adapters", None, params, entropies)

    def only(self, *names: str) -> Self:
        return self.replace(
            modules=FrozenDict({name: self.modules[name] for name in names}),
            params={name: self.params[name] for name in names},
            batch_stats={name: self.batch_stats[name] for name in names},
        )

    def apply(self, name: str, x: Array, *, train: bool, **options: Any) -> tuple[Array, Self]:
        """A part's output, and the model with the running statistics that the pass leaves."""
        variables = self._variables(name)
        if is_reduced := self.in_bfloat16 and name in _COSTLY:
            x, options = _reduced((x, options))
            variables |= _reduced({k: v for k, v in variables.items() if k != "batch_stats"})
        measures = train and "adapters" in variables
        mutable = ["batch_stats"] + ["attention"] * measures
        y, changed = self.modules[name].apply(variables, x, train, mutable=mutable, **options)
        statistics = {**self.batch_stats, name: changed["batch_stats"]}
        if measures:
            means = {
                block: records["attn"]["unadapted_entropy"].mean((0, 1))
                for block, records in changed["attention"].items()
            }
            statistics["adapters"] = parallel.mean(means)
        return y.astype(float) if is_reduced else y, self.replace(batch_stats=statistics)

    def attention(self, views: Array) -> list[dict[str, Array]]:
        """For each block, the `entropy` and `distance` of its attention: [view, image, head]."""
        encoder = self.modules["encoder"]
        _, changed = encoder.apply(self._variables("encoder"), views, False, mutable="attention")
        return [changed["attention"][name]["attn"] for name in encoder.blocks]

    def embed(self, views: Array, *, train: bool) -> tuple[Array, Array, Self]:
        """The encoder's features, the projector's embeddings, and the model after both."""
        features, model = self.apply("encoder", views, train=train)
        embeddings, model = model.apply("projector", features, train=train)
        return features, embeddings, model

    def _variables(self, name: str) -> dict[str, Any]:
        variables = {"params": self.params[name], "batch_stats": self.batch_stats[name]}
        if name == "encoder" and "adapters" in self.params:
            variables["adapters"] = self.params["adapters"]
        return variables

    def _with(self, name: str, module: nn.Module | None, params: Any, batch_stats: Any) -> Self:
        return self.replace(
            modules=self.modules.copy({name: module}),
            params={**self.params, name: params},
            batch_stats={**self.batch_stats, name: batch_stats},
        )


def _reduced(tree: Any) -> Any:
    def cast(x: Any) -> Any:
        is_float = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(jnp.bfloat16) if is_float else x

    return jax.tree.map(cast, tree)
