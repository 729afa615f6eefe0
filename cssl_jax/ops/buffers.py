"""Fixed-size stores that live on the device, inside the training state."""

import zlib
from collections.abc import Iterable
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array


class Queue(struct.PyTreeNode):
    """The latest embeddings of each view, [view, entry, dim]. The oldest are overwritten."""

    entries: Array
    pointer: Array

    @classmethod
    def random(cls, key: Array, size: int, dim: int) -> Self:
        entries = jax.random.normal(key, (2, size, dim))
        entries /= jnp.linalg.norm(entries, axis=-1, keepdims=True)
        return cls(entries, jnp.zeros((), jnp.int32))

    def push(self, embeddings: Array) -> Self:
        views, size, dim = self.entries.shape
        chex.assert_shape(embeddings, (views, None, dim))
        count = embeddings.shape[1]
        # Of a batch larger than the queue only the end is written, so that no slot is set twice.
        slots = (self.pointer + jnp.arange(count)[-size:]) % size
        entries = self.entries.at[:, slots].set(embeddings[:, -size:].astype(self.entries.dtype))
        return self.replace(entries=entries, pointer=(self.pointer + count) % size)


class Reservoir(struct.PyTreeNode):
    """A uniform sample of all items offered so far (Vitter's Algorithm R)."""

    items: Any
    seen: Array

    @classmethod
    def empty(cls, size: int, like: Any) -> Self:
        """A reservoir for items with the shapes and types of the batch `like`."""
        items = jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), like)
        return cls(items, jnp.zeros((), jnp.int32))

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.items)[0])

    def offer(self, key: Array, batch: Any) -> Self:
        count = len(jax.tree.leaves(batch)[0])
        order = jnp.arange(count, dtype=jnp.int32)
        number = self.seen + order
        drawn = jax.random.randint(key, (count,), 0, number + 1, jnp.int32)
        slots = jnp.where(number < self.size, number, drawn)
        # Where several draw one slot the last wins, as if they had come one by one.
        winner = jnp.full(self.size, -1, jnp.int32).at[slots].max(order, mode="drop")
        rows = jnp.where(winner.at[slots].get(mode="clip") == order, slots, self.size)

        def store(old: Array, new: Array) -> Array:
            return jnp.asarray(old).at[rows].set(new.astype(old.dtype), mode="drop")

        seen = jnp.minimum(self.seen + count, 2**31 - 1 - count)  # Stops short of overflow.
        return self.replace(items=jax.tree.map(store, self.items, batch), seen=seen)

    def sample(self, keys: Array) -> Any:
        """One item for each key, with replacement. An empty reservoir gives zeros."""
        filled = jnp.clip(self.seen, 1, self.size)
        slots = jax.vmap(lambda key: jax.random.randint(key, (), 0, filled, jnp.int32))(keys)
        return jax.tree.map(lambda x: x[slots], self.items)


class Memory(struct.PyTreeNode):
    """Items of the tasks so far: the first of each, then the second of each, until it is full.

    So the tasks have equal parts, and a small one leaves what it does not need to the others.
    """

    items: Any
    ranks: Any  # Each slot's place within its task, or -1. The filled slots come first.

    @classmethod
    def empty(cls, size: int, like: Any) -> Self:
        return cls(Reservoir.empty(size, like).items, np.full(size, -1, np.int32))

    @property
    def count(self) -> Array:
        return (self.ranks >= 0).sum()

    def with_task(self, batches: Iterable[Any]) -> Self:
        """With the first distinct items of a task's shuffled batches. It runs on the host."""
        size, new = len(self.ranks), dict[bytes, tuple]()
        for batch in batches:
            leaves = jax.tree.leaves(batch)
            new |= {b"".join(x.tobytes() for x in item): item for item in zip(*leaves, strict=True)}
            if len(new) >= size:
                break
        old, structure = jax.tree.flatten(jax.device_get(self.items))
        ranks = np.concatenate([self.ranks, np.arange(len(new), dtype=np.int32)])
        # Ties are broken at random, or with more tasks than slots no late one would get in.
        ties = np.random.default_rng(zlib.crc32(next(iter(new), b""))).random(len(ranks))
        kept = np.lexsort((ties, ranks, ranks < 0))[:size]
        items = [np.stack([*x, *(item[i] for item in new.values())]) for i, x in enumerate(old)]
        items = jax.tree.unflatten(structure, [x[kept] for x in items])
        return self.replace(items=items, ranks=ranks[kept])

    def sample(self, key: Array, count: int) -> Any:
        """Without replacement, as far as the items go."""
        order = jnp.argsort(jax.random.uniform(key, self.ranks.shape) + (self.ranks < 0))
        slots = order[jnp.arange(count) % jnp.maximum(self.count, 1)]
        return jax.tree.map(lambda x: x[slots], self.items)
