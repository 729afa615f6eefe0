"""A transform's state, through the files of many tasks."""

import numpy as np

from cssl_jax.features.whitening import Whitening
from cssl_jax.runs import sums
from cssl_jax.system import formats


def test_small_tasks_take_little_room_and_lose_nothing():
    rng, transform = np.random.default_rng(0), Whitening()
    state, chain, sizes, seen = transform.init([100, 100]), [], [], []
    for count in [300, *[4] * 20, 1, 300]:
        seen.append(5 + rng.normal(size=(2, count, 200)) * np.logspace(-3, 1, 200))
        stored = sums.pack(transform.update(state, seen[-1]), chain)
        assert stored.pop(formats.CHECKSUM) == formats.checksum(stored)
        chain = [stored] if sums.is_whole(stored) else [*chain, stored]
        state = sums.unpack(chain)
        sizes.append(sum(array.size for array in stored.values()))
        x, v = np.concatenate(seen, axis=1)
        for name, rows in ("x.squares", x), ("d.squares", x - v):
            np.testing.assert_allclose(state[name], np.cov(rows.T, bias=True) * len(x), 1e-9, 1e-8)
    assert [i for i, size in enumerate(sizes) if size > 3000] == [0, 16, 22]
    assert max(sizes) < 3 * 200**2 / 1.9
