"""The transforms as functions of features, without a network."""

import numpy as np
import pytest
from sklearn.decomposition import PCA as TheirPCA
from whitened import assert_same_but_for_signs, by_the_formula, on_blocks

from cssl_jax.config.names import TRANSFORMS
from cssl_jax.features import linear, whitening
from cssl_jax.features.neighbours import l2_normalize
from cssl_jax.features.pca import PCA
from cssl_jax.features.whitening import ViewWhitening, Whitening


def fitted(transform, x, v, parts=1):
    state, features = transform.init(x.shape[1:]), np.stack([x, v][: 1 + transform.is_augmented])
    for part in np.array_split(features, parts, axis=1):
        state = transform.update(state, part.astype(np.float64))
    return transform.finalize(state)


@pytest.fixture
def far_from_zero():
    rng = np.random.default_rng(0)
    x = (1000 + rng.normal(size=(640, 3)) @ rng.normal(size=(3, 3))).astype(np.float32)
    return x, (x + 500 + 0.5 * rng.normal(size=x.shape) * [1, 2, 3]).astype(np.float32)


def test_whitening_in_parts_is_the_formula(far_from_zero):
    x, v = far_from_zero
    found = fitted(ViewWhitening(), x, v, 20)(x)
    np.testing.assert_allclose(found, by_the_formula(x, v, x), atol=1e-3)


WIDTHS = [4, 6, 10]


def on_deliveries(deliveries, transform=None):
    transform = transform or Whitening()
    state = transform.init(WIDTHS)
    for features in deliveries:
        state = transform.update(state, features)
    return transform.finalize(state)


def deliveries(*sizes):
    rng = np.random.default_rng(0)
    mixing, scales = rng.normal(size=(2, 20, 20)), np.repeat([30, 0.1, 1], WIDTHS)
    rows = [2 + rng.normal(size=(size, 20)) @ mixing[0] for size in sizes]
    return [np.stack([x, x + rng.normal(size=x.shape) @ mixing[1] / 2]) * scales for x in rows]


@pytest.mark.parametrize("sizes", [(900, 30, 200), (8, 5)])
def test_whitening_of_blocks_is_the_formula_in_any_order(sizes):
    given = deliveries(*sizes)
    rows = deliveries(50)[0][1]
    found = on_deliveries(given)(rows)
    assert_same_but_for_signs(found, on_blocks(given, WIDTHS, rows), atol=1e-4)
    np.testing.assert_allclose(on_deliveries(given[::-1])(rows), found, atol=1e-5)


def test_the_first_features_vary_most_and_the_map_has_an_inverse():
    [features] = deliveries(3000)
    linear_map = on_deliveries([features])
    covariance = np.cov(linear_map(features[0]).T)
    assert (np.diff(np.diag(covariance)) < 0).all()
    assert abs(covariance - np.diag(np.diag(covariance))).max() < 0.02
    back = (linear_map(features[1]) - linear_map.bias) @ np.linalg.inv(linear_map.kernel)
    np.testing.assert_allclose(back, features[1], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("images", "strength"), [(2, 1), (500, 0)])
def test_without_evidence_the_cosines_are_those_of_the_last_block(images, strength):
    rows = deliveries(50)[0][0]
    found = on_deliveries(deliveries(images), Whitening(strength))(rows)
    before, after = l2_normalize(rows[:, -10:]), l2_normalize(found)
    assert abs(after @ after.T - before @ before.T).mean() < 0.02 * strength + 1e-3


def test_a_channel_that_was_silent_does_not_swamp_other_images(monkeypatch):
    [features], [[other, _]] = deliveries(2000), deliveries(100)
    features[..., -3:] = 0

    def cosine_to_the_other_channels():
        linear_map, quiet = on_deliveries([features]), other * (np.arange(20) < 17)
        return np.sum(l2_normalize(linear_map(other)) * l2_normalize(linear_map(quiet)), 1).mean()

    assert cosine_to_the_other_channels() > 0.5
    monkeypatch.setattr(whitening, "_LEAST_VARIANCE", 0)
    assert cosine_to_the_other_channels() < 0.1


def test_pca_in_parts_is_scikit_learns(far_from_zero):
    x, v = far_from_zero
    theirs = TheirPCA(whiten=True, svd_solver="full").fit_transform(x.astype(np.float64))
    ours = fitted(PCA(ridge=1e-9), x, v, 7)(x) * np.sqrt(639 / 640)  # Theirs divides by n - 1.
    np.testing.assert_allclose(ours * np.sign(ours[0] * theirs[0]), theirs, atol=1e-4)


@pytest.mark.parametrize("transform", TRANSFORMS.values())
def test_a_strength_of_zero_keeps_the_cosines_and_one_image_gives_a_map_with_an_inverse(transform):
    x, v = np.random.default_rng(0).normal(1, 1, (2, 50, 6))
    before, after = l2_normalize(x), l2_normalize(fitted(transform(strength=0), x, v)(x))
    np.testing.assert_allclose(after @ after.T, before @ before.T, atol=1e-5)
    assert np.linalg.cond(fitted(transform(), x[:1], v[:1]).kernel) < 100


def test_the_linear_probe_is_not_swamped_by_a_channel_that_was_silent():
    rng, labels = np.random.default_rng(0), np.arange(250) % 5
    x = rng.normal(size=(250, 60)) + 4 * np.eye(60)[labels]
    x[:50, 30:], x[50:, 30:] = 0, 0.2 * abs(x[50:, 30:]) * (rng.random((200, 30)) < 0.1)
    rows = by_the_formula(x[:50], x[:50] + 0.003 * rng.normal(size=(50, 60)), x)
    rows[:, 30:] += 1e-4 * rows[:, :30]

    def score(is_whitened):
        found = linear.classify(rows[:50], labels[:50], rows[50:], is_whitened)
        return np.mean(found[:, 0] == labels[50:])

    assert score(is_whitened=True) > score(is_whitened=False) + 0.2
