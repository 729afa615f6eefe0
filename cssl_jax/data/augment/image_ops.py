"""Operations on one image, with torchvision's definitions and no randomness.

Images are [3, height, width], between 0 and 1: with the channels first, colour arithmetic
vectorises.
"""

import jax
import jax.numpy as jnp
from jax import Array

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


def resized_crop(image: Array, box: Array, size: int, flip: Array | bool = False) -> Array:
    """The box (top, left, height, width) at size × size, by antialiased bicubic sampling."""
    rows = _bicubic_weights(image.shape[1], box[0], box[2], size)
    columns = _bicubic_weights(image.shape[2], box[1], box[3], size)
    return jnp.clip(_filter(image, rows, jnp.where(flip, columns[::-1], columns)), 0, 1)


def quarter_turns(image: Array, turns: Array) -> Array:
    """A square image turned anticlockwise 0 to 3 times."""
    image = jnp.where(turns % 2, jnp.rot90(image, axes=(1, 2)), image)
    return jnp.where(turns >= 2, image[:, ::-1, ::-1], image)


def grey(image: Array) -> Array:
    return (0.2989 * image[0] + 0.587 * image[1] + 0.114 * image[2])[None]


def jitter(image: Array, factors: Array, order: Array) -> Array:
    """Changes brightness, contrast, saturation and hue by `factors`, in the given `order`.

    The first three are one operation with different targets. So each of them gets a slot before
    and a slot after the hue, one of which does nothing, and the costly hue is computed only once.
    """
    hue_place = jnp.argmax(order == HUE)
    blends = order[jnp.arange(3) + (jnp.arange(3) >= hue_place)]
    for i, kind in enumerate(blends):
        image = _blend(image, kind, jnp.where(i < hue_place, factors[kind], 1))
    image = shift_hue(image, factors[HUE])
    for i, kind in enumerate(blends):
        image = _blend(image, kind, jnp.where(i < hue_place, 1, factors[kind]))
    return image


def shift_hue(image: Array, turns: Array) -> Array:
    r, g, b = image
    value = jnp.maximum(jnp.maximum(r, g), b)
    chroma = value - jnp.minimum(jnp.minimum(r, g), b)
    c = jnp.where(chroma > 0, chroma, 1)
    hue = jnp.select([value == r, value == g], [(g - b) / c, 2 + (b - r) / c], 4 + (r - g) / c)
    k = jnp.array([5.0, 3.0, 1.0])[:, None, None] + hue + 6 * turns
    k -= 6 * jnp.floor(k / 6)
    return value - chroma * jnp.clip(jnp.minimum(k, 4 - k), 0, 1)


def blur(image: Array, sigma: Array) -> Array:
    """A Gaussian of 23 taps (fewer on a tiny image) with mirrored edges, on a square image."""
    size = image.shape[-1]
    radius = min(11, size - 1)
    i, j = jnp.arange(size)[:, None], jnp.arange(size)

    def tap(distance: Array) -> Array:
        return jnp.where(abs(distance) <= radius, jnp.exp(-0.5 * (distance / sigma) ** 2), 0)

    weights = tap(i - j) + (j > 0) * tap(i + j) + (j < size - 1) * tap(2 * (size - 1) - i - j)
    weights /= weights.sum(axis=1, keepdims=True)
    return _filter(image, weights, weights)


def solarize(image: Array) -> Array:
    return jnp.where(image >= 0.5, 1 - image, image)


def _blend(image: Array, kind: Array, factor: Array) -> Array:
    """Moves away from black (brightness), the mean grey (contrast) or grey (saturation)."""
    luma = grey(image)
    target = (kind == CONTRAST) * luma.mean() + (kind == SATURATION) * luma
    return jnp.clip(factor * image + (1 - factor) * target, 0, 1)


def _bicubic_weights(source: int, start: Array, length: Array, size: int) -> Array:
    """[size, source]: Keys' kernel (a = -0.5), widened when shrinking, cut off at the box."""
    centres = start + (jnp.arange(size)[:, None] + 0.5) * length / size
    pixels = jnp.arange(source) + 0.5
    x = abs(pixels - centres) / jnp.maximum(length / size, 1)
    weights = jnp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    inside = (pixels + 0.5 > start) & (pixels - 0.5 < start + length)
    weights = jnp.where((x < 2) & inside, weights, 0)
    return weights / weights.sum(axis=1, keepdims=True)


def _filter(image: Array, rows: Array, columns: Array) -> Array:
    exact = jax.lax.Precision.HIGHEST  # An accelerator's default would round to 8 bits.
    return jnp.einsum("yh,chw,xw->cyx", rows, image, columns, precision=exact)
