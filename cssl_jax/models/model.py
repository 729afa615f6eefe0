"""A set of named modules together with their weights."""

from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.core import FrozenDict
from jax import Array

from cssl_jax.ops import parallel

ADAPTERS = "adapters"
# With `in_bfloat16` these compute in it. Their weights, statistics and outputs stay in float32.
_COSTLY = ("encoder", "decoder")


class Model(struct.PyTreeNode):
    """Named parts (encoder, projector, ...) as one pytree. The modules are its static side.

    The trained network, the momentum network and the teacher are each a `Model`. It never changes:
    `replace(params=...)` gives a copy with other weights.

    Attributes:
        modules: Each part's Flax module.
        params: Each part's weights, as nested dicts of arrays.
        batch_stats: Each part's running statistics, likewise.
    """

    modules: FrozenDict = struct.field(pytree_node=False, default=FrozenDict())
    params: dict[str, Any] = struct.field(default_factory=dict)
    batch_stats: dict[str, Any] = struct.field(default_factory=dict)
    in_bfloat16: bool = struct.field(pytree_node=False, default=False)
    micro_batches: int = struct.field(pytree_node=False, default=1)

    @property
    def feature_dim(self) -> int:
        return self.modules["encoder"].feature_dim

    @property
    def joined_widths(self) -> list[int]:
        """Of the parts of the encoder's joined features. Its own features are the last."""
        return [*self.modules["encoder"].joined_blocks.values()]

    @property
    def has_adapters(self) -> bool:
        """They are the one part without a module. A user's own part may have their name."""
        return ADAPTERS in self.modules and self.modules[ADAPTERS] is None

    @property
    def entropies(self) -> dict[str, Array]:
        """With adapters: each block's entropy per head without them, in the last training pass."""
        return self.batch_stats[ADAPTERS]

    def add(self, name: str, module: nn.Module, key: Array) -> Self:
        """The model with a new part, in place of any of that name. Only between tasks.

        Args:
            name: The part's name.
            module: It has an `input_shape`, without the view and image axes, and is called with
                an input and `train`.
            key: Decides its initial weights.
        """
        assert not isinstance(key, jax.core.Tracer), "Parts are added between tasks."
        dtype = jax.dtypes.canonicalize_dtype(float)
        variables = module.lazy_init(
            key, jax.ShapeDtypeStruct((1, 1, *module.input_shape), dtype), False
        )
        return self._with(name, module, variables["params"], variables.get("batch_stats", {}))

    def copy_part(self, name: str, to: str) -> Self:
        """With a second part, `to`, that starts as the part `name` is now."""
        return self._with(to, self.modules[name], self.params[name], self.batch_stats[name])

    def with_adapters(self, query_stride: int = 1) -> Self:
        """With adapters in its attention, all ones, as a part that the encoder uses from now on."""
        params, entropies = {}, {}
        encoder = self.modules["encoder"].clone(query_stride=query_stride)
        for name, (width, heads, layout, *_) in encoder.blocks.items():
            ones = {"keys": jnp.ones((heads, layout.keys)), "values": jnp.ones(width)}
            params[name], entropies[name] = {"attn": ones}, jnp.zeros(heads)
        model = self.replace(modules=self.modules.copy({"encoder": encoder}))
        return model._with(ADAPTERS, None, params, entropies)

    def only(self, *names: str) -> Self:
        """The model with these parts alone, such as a teacher's."""
        return self.replace(
            modules=FrozenDict({name: self.modules[name] for name in names}),
            params={name: self.params[name] for name in names},
            batch_stats={name: self.batch_stats[name] for name in names},
        )

    def interpolated(self, to: Self, fraction: float) -> Self:
        """With the encoder's weights and statistics at `to`'s + fraction · (its own - `to`'s)."""

        def mixed(own: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
            pair = jax.device_get((other["encoder"], own["encoder"]))
            return {**own, "encoder": jax.tree.map(lambda a, b: a + fraction * (b - a), *pair)}

        params, statistics = mixed(self.params, to.params), mixed(self.batch_stats, to.batch_stats)
        return self.replace(params=params, batch_stats=statistics)

    def apply(self, name: str, x: Array, *, train: bool, **options: Any) -> tuple[Array, Self]:
        """Runs one part.

        Args:
            name: The part.
            x: [view, image, ...]. The encoder takes [view, image, height, width, 3].
            train: Whether batch norm uses the batch's statistics, and not the running ones.
            **options: Passed on to the module.

        Returns:
            The output, which for the encoder is [view, image, feature_dim], and the model with
            the running statistics that the pass leaves.
        """

        def on_some(chosen: Array) -> tuple[Any, Any]:
            return self._pass(name, jnp.take(x, chosen, axis=1), train, _of_images(options, chosen))

        is_large = name == "encoder" or getattr(self.modules[name], "takes_micro_batches", False)
        if is_large and self.micro_batches > 1:
            (y, entropies), own = parallel.in_micro_batches(on_some, x.shape[1], self.micro_batches)
        else:
            (y, entropies), own = self._pass(name, x, train, options)
        statistics = {**self.batch_stats, name: own}
        if entropies:
            statistics[ADAPTERS] = parallel.mean(jax.tree.map(lambda a: a.mean((0, 1)), entropies))
        return y, self.replace(batch_stats=statistics)

    def attention(self, views: Array) -> list[dict[str, Array]]:
        """For each block, the `entropy` and `distance` of its attention: [view, image, head]."""
        encoder = self.modules["encoder"]
        _, changed = encoder.apply(self._variables("encoder"), views, False, mutable="attention")
        return [changed["attention"][name]["attn"] for name in encoder.blocks]

    def embed(self, views: Array, *, train: bool) -> tuple[Array, Array, Self]:
        """Runs the encoder and the projector on views [view, image, height, width, 3].

        Returns:
            The features and the embeddings, each [view, image, dim], and the model after both.
        """
        features, model = self.apply("encoder", views, train=train)
        embeddings, model = model.apply("projector", features, train=train)
        return features, embeddings, model

    def _pass(self, name: str, x: Array, train: bool, options: dict[str, Any]) -> tuple[Any, Any]:
        """The output with any adapted block's entropies, and the part's running statistics."""
        variables = self._variables(name)
        is_reduced = self.in_bfloat16 and name in _COSTLY
        if is_reduced:
            x, options = _to_bfloat16((x, options))
            variables = _with_values_folded(variables) if "adapters" in variables else variables
            variables["params"] = _to_bfloat16(variables["params"])
        measures = train and "adapters" in variables
        mutable = ["batch_stats", "attention"] if measures else ["batch_stats"]
        y, changed = self.modules[name].apply(variables, x, train, mutable=mutable, **options)
        records = changed.get("attention", {})
        entropies = {block: own["attn"]["unadapted_entropy"] for block, own in records.items()}
        return (y.astype(float) if is_reduced else y, entropies), changed["batch_stats"]

    def _variables(self, name: str) -> dict[str, Any]:
        variables = {"params": self.params[name], "batch_stats": self.batch_stats[name]}
        if name == "encoder" and self.has_adapters:
            variables["adapters"] = self.params[ADAPTERS]
        return variables

    def _with(self, name: str, module: nn.Module | None, params: Any, batch_stats: Any) -> Self:
        return self.replace(
            modules=self.modules.copy({name: module}),
            params={**self.params, name: params},
            batch_stats={**self.batch_stats, name: batch_stats},
        )


def _of_images(options: dict[str, Any], chosen: Array) -> dict[str, Any]:
    """An encoder's or MAE's decoder's options, for some of the images."""
    own = dict(options)
    for name, axis in {"visible": 1, "order": 1, "kept": -1}.items():
        if options.get(name) is not None:
            own[name] = jnp.take(options[name], chosen, axis)
    if replaced := options.get("replaced"):
        own["replaced"] = replaced._replace(where=jnp.take(replaced.where, chosen, axis=1))
    return own


def _to_bfloat16(tree: Any) -> Any:
    """All but the norms. Their scales lie near 1, where bfloat16 moves in steps of 1/128."""

    def cast(x: Any) -> Any:
        is_float = hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(jnp.bfloat16) if is_float else x

    return jax.tree.map(cast, tree, is_leaf=lambda node: isinstance(node, dict) and "scale" in node)


def _with_values_folded(variables: dict[str, Any]) -> dict[str, Any]:
    """With each diag(v₂) in the kernel after it. On bfloat16 activations it would round away."""
    params, adapters = jax.tree.map(lambda x: x, (variables["params"], variables["adapters"]))
    for block, own in adapters.items():
        projection, values = params[block]["attn"]["proj"], own["attn"]["values"]
        projection["kernel"] = values[:, None] * projection["kernel"]
        own["attn"]["values"] = jnp.ones_like(values)
    return {**variables, "params": params, "adapters": adapters}
