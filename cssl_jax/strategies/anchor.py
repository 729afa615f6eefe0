"""Anchor, which is ours: distillation on synthetic images, so that no real one is kept."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from cssl_jax.data.batch import Batch
from cssl_jax.data.dataset import UNLABELLED
from cssl_jax.fields import Count, NonNegative
from cssl_jax.models import Model
from cssl_jax.objectives.base import Forward
from cssl_jax.ops import losses, parallel
from cssl_jax.strategies.base import StepLoss, Strategy, TaskStart
from cssl_jax.strategies.replay import Replay

_LEAVES = 48


@dataclasses.dataclass(frozen=True)
class Anchor(Strategy):
    """Adds weight · (1 - cos) between the encoder's and the teacher's features of dead leaves.

    A teacher that is asked about the task's images holds back the very features that are to be
    learned. These images are like no task's, so it holds what the encoder does in general. The
    teacher is the encoder as the task found it.
    """

    weight: NonNegative = 3.0
    images: Count = 16  # Synthetic images per step.

    def begin_task(self, task: TaskStart) -> tuple[Model, Any]:
        teacher = {"teacher": task.model.only("encoder")} if task.has_past else {}
        return task.model, (task.state or {}) | teacher

    def loss(self, step: StepLoss) -> Forward:
        if "teacher" not in step.state:
            return step.forward
        draw_key, augment_key = jax.random.split(step.key)
        count, side = -(-self.images // parallel.global_size(1)), step.batch.views.shape[-2]
        keys = parallel.example_keys(draw_key, count)
        canvases = jax.vmap(dead_leaves, (0, None))(keys, side)
        batch = Batch(canvases, jnp.ones(count), jnp.full(count, UNLABELLED))
        views = step.augment(batch, augment_key).views[:1]
        # With the stored statistics, which these images must not change.
        now, _ = step.forward.model.apply("encoder", views, train=False)
        then, _ = step.sharing_frozen(step.state["teacher"]).apply("encoder", views, train=False)
        return step.forward.plus(anchor=self.weight * (1 - losses.cosine(now, then)))


@dataclasses.dataclass(frozen=True)
class AnchorReplay(Anchor, Replay):
    """Both: the memory holds the earlier tasks, and the teacher all else."""


def dead_leaves(key: Array, side: int) -> Array:
    """uint8 [side, side, 3]: ellipses and boxes, shaded or striped, each smaller than the last.

    These are the dead leaves of Lee, Mumford and Huang (2001). They share the edges, scales and
    colours of photographs, and show nothing.
    """
    shape_key, colour_key, noise_key = jax.random.split(key, 3)
    draws = jax.random.uniform(shape_key, (_LEAVES + 1, 11))
    tints = jax.random.normal(colour_key, (_LEAVES + 2, 3, 1, 1))
    # A leaf has a brightness, a tint, and the image's own tint.
    colours = 0.15 + 0.7 * draws[:, 10, None, None, None] + 0.11 * (tints[1:] + tints[0])
    y, x = jnp.meshgrid(*[jnp.linspace(-1, 1, side)] * 2, indexing="ij")

    def cover(i: Array, image: Array) -> Array:
        size, left, top, turn, stretch, kind, shade, has_stripes, pitch, depth, _ = draws[i]
        radius, angle = 0.9 * i**-0.62 * (0.5 + size), 2 * jnp.pi * turn
        dx, dy, ratio = x - 1.8 * (left - 0.5), y - 1.8 * (top - 0.5), jnp.exp(1.8 * stretch - 0.9)
        u = (dx * jnp.cos(angle) + dy * jnp.sin(angle)) / radius * ratio
        v = (dy * jnp.cos(angle) - dx * jnp.sin(angle)) / radius / ratio
        distance = jnp.where(kind < 0.6, jnp.sqrt(u * u + v * v), jnp.maximum(abs(u), abs(v)))
        opacity = jnp.clip((1 - distance) * radius * side / 2 + 0.5, 0, 1)
        texture = 0.3 * (shade - 0.5) * u + (has_stripes < 0.3) * 0.2 * depth * jnp.sin(
            20 * pitch * v
        )
        return image + opacity * (colours[i] + texture - image)

    image = jax.lax.fori_loop(1, _LEAVES + 1, cover, jnp.broadcast_to(colours[0], (3, side, side)))
    image += 0.02 * jax.random.normal(noise_key, image.shape)
    return jnp.moveaxis(jnp.round(255 * image.clip(0, 1)), 0, -1).astype(jnp.uint8)
