"""The random choices that make one view of one image."""

import dataclasses
import math
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from cssl_jax.data.augment import image_ops
from cssl_jax.fields import Fraction, NonNegative, Probability, Range

_RATIOS = (3 / 4, 4 / 3)
_ATTEMPTS = 10
PerView = Annotated[tuple[Probability, ...], Range(bool, "a probability for each view")]
HueShift = Annotated[float, Range(lambda v: 0 <= v <= 0.5, "between 0 and 0.5")]


@dataclasses.dataclass(frozen=True)
class Augment:
    """Crop, colour jitter, grey, blur, solarise, flip: BYOL's recipe. It can also turn an image.

    Blur and solarising have a probability for each view. Further views take them again in turn.
    """

    crop_scale_from: Fraction = 0.08  # The smallest crop's relative area.
    # Brightness, contrast, saturation and hue.
    jitter: tuple[NonNegative, NonNegative, NonNegative, HueShift] = (0.4, 0.4, 0.2, 0.1)
    jitter_probability: Probability = 0.8  # Colour jitter.
    grey_probability: Probability = 0.2  # Conversion to grey.
    blur_probability: PerView = (1.0, 0.1)  # Blurring, for each view.
    solarize_probability: PerView = (0.0, 0.2)  # Solarising, for each view.
    flip_probability: Probability = 0.5  # Mirroring.
    vertical_flip_probability: Probability = 0.0  # Vertical flips.
    rotation_probability: Probability = 0.0  # Quarter turns.
    # Sets the other `augment` keys.
    preset: Literal["", "natural", "overhead", "microscope", "text"] = ""

    def __call__(self, key: Array, image: Array, aspect: Array, view: Array, size: int) -> Array:
        # One draw for everything: each further call of the generator is slow to compile.
        draws = jax.random.uniform(key, (2 * _ATTEMPTS + 16,))
        box_draws, jitter_draws = draws[14:], draws[6:14]
        flip, jitter, grey, blur, solarize, sigma = draws[:6]

        # Flipping commutes with all that follows, and costs nothing as part of the crop.
        box = self.crop_box(box_draws, image.shape[-1], aspect)
        image = image_ops.resized_crop(image, box, size, flip < self.flip_probability)
        if self.vertical_flip_probability or self.rotation_probability:
            vertical, rotation, turns = jax.random.uniform(jax.random.fold_in(key, 1), (3,))
            image = jnp.where(vertical < self.vertical_flip_probability, image[:, ::-1], image)
            turns = jnp.where(rotation < self.rotation_probability, 1 + (3 * turns).astype(int), 0)
            image = image_ops.quarter_turns(image, turns)
        if self.jitter_probability:
            jittered = image_ops.jitter(image, *self.jitter_choice(jitter_draws))
            image = jnp.where(jitter < self.jitter_probability, jittered, image)
        if self.grey_probability:
            image = jnp.where(grey < self.grey_probability, image_ops.grey(image), image)
        if any(self.blur_probability):
            blurred = image_ops.blur(image, 0.1 + 1.9 * sigma)
            image = jnp.where(blur < _of_view(self.blur_probability, view), blurred, image)
        if any(self.solarize_probability):
            chosen = solarize < _of_view(self.solarize_probability, view)
            image = jnp.where(chosen, image_ops.solarize(image), image)
        return image

    def crop_box(self, draws: Array, side: int, aspect: Array) -> Array:
        """torchvision's `RandomResizedCrop`, as (top, left, height, width) on the square canvas.

        It takes the first of ten boxes that fits, or else the largest central one.
        """
        areas, ratios = draws[2:].reshape(2, _ATTEMPTS)
        areas = self.crop_scale_from + (1 - self.crop_scale_from) * areas
        low, high = map(math.log, _RATIOS)
        stretch = jnp.exp(low + (high - low) * ratios) / aspect
        shapes = jnp.round(side * jnp.sqrt(jnp.stack([areas / stretch, areas * stretch], axis=1)))
        fits = jnp.all((shapes > 0) & (shapes <= side), axis=1)
        shape = shapes[jnp.argmax(fits)]
        corner = jnp.minimum(jnp.floor(draws[:2] * (side - shape + 1)), side - shape)

        stretch = jnp.clip(aspect, *_RATIOS) / aspect
        central = jnp.clip(jnp.round(side * jnp.stack([1 / stretch, stretch])), 1, side)
        fallback = jnp.concatenate([(side - central) // 2, central])
        return jnp.where(fits.any(), jnp.concatenate([corner, shape]), fallback)

    def jitter_choice(self, draws: Array) -> tuple[Array, Array]:
        """torchvision's `ColorJitter`: the four factors, and the order to apply them in."""
        *blends, hue = self.jitter
        low = jnp.array([*(max(1 - s, 0) for s in blends), -hue])
        high = jnp.array([*(1 + s for s in blends), hue])
        return low + (high - low) * draws[:4], jnp.argsort(draws[4:])


_NATURAL = {
    "crop_scale_from": 0.4,
    "jitter": (0.4, 0.4, 0.2, 0.0),
    "jitter_probability": 0.8,
    "grey_probability": 0.0,
    "blur_probability": (0.0, 0.0),
    "solarize_probability": (0.0, 0.0),
    "flip_probability": 0.5,
    "vertical_flip_probability": 0.0,
    "rotation_probability": 0.0,
}
_ANY_WAY_UP = _NATURAL | {"vertical_flip_probability": 0.5, "rotation_probability": 0.75}
# For adapting a pretrained encoder. A view may change only what does not matter in such images.
PRESETS: dict[str, dict[str, Any]] = {
    "natural": _NATURAL,
    "overhead": _ANY_WAY_UP,
    "microscope": _ANY_WAY_UP,
    "text": _NATURAL | {"crop_scale_from": 0.6, "flip_probability": 0.0},
}


def _of_view(probabilities: tuple[float, ...], view: Array) -> Array:
    return jnp.array(probabilities)[view % len(probabilities)]


def crop_and_flip(crop_scale_from: float, flip_probability: float = 0.5) -> Augment:
    """The recipe of supervised and masked training, which leaves the colours alone."""
    return Augment(
        crop_scale_from,
        jitter_probability=0.0,
        grey_probability=0.0,
        blur_probability=(0.0, 0.0),
        solarize_probability=(0.0, 0.0),
        flip_probability=flip_probability,
    )
