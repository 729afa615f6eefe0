"""From a batch of canvases to the encoder's input, on the device."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cssl_jax.data.augment import image_ops
from cssl_jax.data.augment.recipe import Augment
from cssl_jax.data.batch import Batch
from cssl_jax.data.dataset import DataSettings
from cssl_jax.ops import parallel


@dataclasses.dataclass(frozen=True)
class Views:
    data: DataSettings
    recipe: Augment
    count: int = 2

    def augment(self, batch: Batch, key: Array) -> Batch:
        """The batch with its random views."""
        images = _planar(batch)

        def view(index: Array) -> Array:
            keys = parallel.example_keys(own := jax.random.fold_in(key, index), len(images))
            if batch.contents is not None:
                keys = jax.vmap(jax.random.fold_in, (None, 0))(own, batch.contents)
            each = jax.vmap(self.recipe, (0, 0, 0, None, None))
            return each(keys, images, batch.aspects, index, self.data.image_size)

        views = self._normalise(jax.vmap(view)(jnp.arange(self.count)))
        # Otherwise the compiler repeats the last of the colour changes for each network.
        return batch.replace(views=jax.lax.optimization_barrier(views))

    def centre(self, batch: Batch) -> Batch:
        """The batch with one view, for evaluation: `test_crop` of each image's shorter side."""
        side = batch.canvases.shape[1]

        def crop(image: Array, aspect: Array) -> Array:
            shape = side * self.data.test_crop * jnp.minimum(jnp.stack([aspect, 1 / aspect]), 1)
            shape = jnp.maximum(shape, 0.01)  # In float32 a thinner box could hold no pixel.
            box = jnp.concatenate([(side - shape) / 2, shape])
            return image_ops.resized_crop(image, box, self.data.image_size)

        crops = jax.vmap(crop)(_planar(batch), batch.aspects)
        return batch.replace(views=self._normalise(crops[None]))

    def batch_like(self, size: int = 1) -> Batch:
        side = self.data.canvas_size
        canvases = np.zeros((size, side, side, 3), np.uint8)
        return Batch(canvases, np.ones(size, np.float32), np.zeros(size, np.int32))

    def _normalise(self, images: Array) -> Array:
        return (jnp.moveaxis(images, -3, -1) - jnp.array(self.data.mean)) / jnp.array(self.data.std)


def _planar(batch: Batch) -> Array:
    return jnp.moveaxis(batch.canvases, -1, 1).astype(float) / 255
