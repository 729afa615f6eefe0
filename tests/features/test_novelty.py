import numpy as np
import pytest
from sklearn.neighbors import NearestCentroid

from cssl_jax.features import novelty
from cssl_jax.features.neighbours import l2_normalize
from cssl_jax.features.novelty import Centre


def test_large_deliveries_are_told_apart_as_by_the_nearest_centroid():
    rng = np.random.default_rng(0)
    rows = l2_normalize((rng.normal(size=(3, 1, 8)) + rng.normal(size=(3, 2000, 8))).reshape(-1, 8))
    own = NearestCentroid().fit(rows, np.arange(6000) // 2000).predict(rows[4000:]) == 2
    found = novelty.nearer_to_own(rows[4000:], [Centre.of(rows[:2000]), Centre.of(rows[2000:4000])])
    assert 60 < found < 99 and found == pytest.approx(100 * own.mean(), abs=0.3)


@pytest.mark.parametrize(("new", "earlier"), [(10, 250), (250, 3), (10, 10)])
def test_images_like_the_earlier_ones_give_about_a_half_however_few(new, earlier):
    rows = 0.5 + np.random.default_rng(0).normal(size=(100, new + earlier, 300))
    found = [novelty.nearer_to_own(each[:new], [Centre.of(each[new:])]) for each in rows]
    assert 40 < np.mean(found) < 60
