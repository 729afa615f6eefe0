"""Low-rank adapters (Hu et al., 2022) as an optimiser, so that they are always merged.

Each kernel of the encoder is W₀ + A B, with B = 0 at a task's start, and its other weights rest.
From W's gradient G, those of the factors are G Bᵀ and Aᵀ G. The usual optimiser moves the factors,
and W by what that does to their product. So hooks, teachers and stored files see plain weights.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from cssl_jax.models.layers import uniform

Params = dict[str, Any]


def init(chain: optax.GradientTransformation, params: Params, rank: int, key: Array) -> Params:
    factors = {}
    for i, (path, kernel) in enumerate(sorted(flatten_dict(params["encoder"]).items())):
        if path[-1] == "kernel":
            inputs, outputs = math.prod(kernel.shape[:-1]), kernel.shape[-1]
            a = uniform(inputs)(jax.random.fold_in(key, i), (inputs, rank))
            factors[path] = {"a": a, "b": jnp.zeros((rank, outputs), a.dtype)}
    own = unflatten_dict(factors)
    return {"factors": own, "inner": chain.init({**params, "encoder": own})}


def update(
    chain: Callable[[Params], optax.GradientTransformation],
    gradient: Params,
    state: Params,
    params: Params,
    rates: Params,
) -> tuple[Params, Params]:
    """The updates of `params`, and the next state. `chain` takes a rate for each tensor."""
    factors = flatten_dict(state["factors"], is_leaf=lambda path, _: path[-1:] == ("kernel",))
    of_kernels, kernels_rates = flatten_dict(gradient["encoder"]), flatten_dict(rates["encoder"])
    own_gradient, own_rates = {}, {}
    for path, old in factors.items():
        g = of_kernels[path].reshape(len(old["a"]), -1)
        own_gradient[path] = {"a": g @ old["b"].T, "b": old["a"].T @ g}
        own_rates[path] = dict.fromkeys(old, kernels_rates[path])

    updates, inner = chain({**rates, "encoder": unflatten_dict(own_rates)}).update(
        {**gradient, "encoder": unflatten_dict(own_gradient)},
        state["inner"],
        {**params, "encoder": state["factors"]},
    )
    steps, of_weights = flatten_dict(updates["encoder"]), jax.tree.map(jnp.zeros_like, of_kernels)
    for path, old in factors.items():
        da, db = steps[(*path, "a")], steps[(*path, "b")]
        change = da @ (old["b"] + db) + old["a"] @ db
        of_weights[path] = change.reshape(of_kernels[path].shape)
    moved = optax.apply_updates(state["factors"], updates["encoder"])
    return {**updates, "encoder": unflatten_dict(of_weights)}, {"factors": moved, "inner": inner}
