"""Where a layer's tokens lie in the image, and which of them attend to each other."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class Layout:
    """A square grid of patches, row by row. Without a window, other tokens precede them."""

    grid: int
    spacing: int  # Pixels from one patch to the next.
    window: int = 0
    shift: int = 0
    leading: int = 1  # The class token, and any registers.

    @property
    def keys(self) -> int:
        """The number of tokens that each one attends to."""
        return self.window**2 or self.leading + self.grid**2

    def split(self, x: Array) -> Array:
        """[..., token, width] as [..., window, token, width]."""
        if not self.window:
            return x[..., None, :, :]
        lead, count = x.shape[:-2], self.grid // self.window
        x = jnp.roll(x.reshape(*lead, self.grid, self.grid, -1), -self.shift, (-3, -2))
        x = x.reshape(*lead, count, self.window, count, self.window, -1).swapaxes(-4, -3)
        return x.reshape(*lead, count**2, self.window**2, -1)

    def join(self, x: Array) -> Array:
        """The inverse of `split`."""
        if not self.window:
            return x[..., 0, :, :]
        lead, count = x.shape[:-3], self.grid // self.window
        x = x.reshape(*lead, count, count, self.window, self.window, -1).swapaxes(-4, -3)
        x = jnp.roll(x.reshape(*lead, self.grid, self.grid, -1), self.shift, (-3, -2))
        return x.reshape(*lead, self.grid**2, -1)

    def distances(self) -> np.ndarray:
        """[query, key], in pixels. The pairs that a shift has wrapped round are `forbidden`."""
        return self.spacing * np.hypot(*self._offsets())

    def relative_positions(self) -> np.ndarray:
        """[query, key]: rows of Swin's table of biases."""
        rows, columns = self._offsets() + self.window - 1
        return rows * (2 * self.window - 1) + columns

    def forbidden(self) -> np.ndarray:
        """[window, query, key]: pairs that share a window only because the shift wraps round."""
        wrapped = (np.arange(self.grid) >= self.grid - self.shift).reshape(-1, self.window)
        region = (2 * wrapped[:, None, :, None] + wrapped[:, None]).reshape(-1, self.window**2)
        return region[:, :, None] != region[:, None]

    def _offsets(self) -> np.ndarray:
        side = self.window or self.grid
        places = np.indices((side, side)).reshape(2, -1)
        return places[:, :, None] - places[:, None]
