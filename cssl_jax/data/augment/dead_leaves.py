"""Synthetic images that share the edges, scales and colours of photographs, and show nothing.

They are the dead leaves of Lee, Mumford and Huang (2001): shapes that cover each other.
"""

import jax
import jax.numpy as jnp
from jax import Array

_LEAVES = 48


def draw(key: Array, side: int) -> Array:
    """uint8 [side, side, 3]: ellipses and boxes, shaded or striped, each smaller than the last."""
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
