"""The classifier and the suggestions, on clusters of points."""

import numpy as np
import pytest
import scipy
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import kneighbors_graph

from cssl_jax import Classifier
from cssl_jax.features import graph, labelling, suggestions

CENTRES = np.random.default_rng(0).normal(size=(6, 64))


def points(counts, seed, noise=2.0):
    y = np.repeat(np.arange(len(counts)), counts)
    return np.float32(CENTRES[y] + np.random.default_rng(seed).normal(0, noise, (len(y), 64))), y


def recalls(classifier, x, y):
    return np.bincount(y, classifier.predict_proba(x).argmax(axis=1) == y) / np.bincount(y)


def test_spreading_is_the_solution_of_the_linear_system():
    x, y = points([30, 20, 10], 1)
    distances = kneighbors_graph(x, 10, mode="distance", metric="cosine").toarray()
    links = np.where(distances, np.maximum(1 - distances, 0) ** 3, 0)
    links = np.eye(60) - scipy.sparse.csgraph.laplacian(links + links.T, normed=True)
    np.testing.assert_allclose(graph.adjacency(x).toarray(), links, atol=1e-6)

    seeds = np.eye(3)[y] * np.isin(np.arange(60), [0, 1, 30, 50])[:, None]
    exact = np.linalg.solve(np.eye(60) - 0.9 * links, seeds / [2, 1, 1])
    exact *= (1 + np.bincount(exact.argmax(axis=1))) ** 0.25
    exact = np.where(seeds.any(axis=1)[:, None], seeds, exact / exact.sum(axis=1)[:, None])
    guesses, weights = labelling.spread(graph.adjacency(x), seeds, np.zeros((60, 3)))
    assert guesses.tolist() == exact.argmax(axis=1).tolist()
    np.testing.assert_allclose(weights, exact.max(axis=1) ** 3, atol=3e-3)


@pytest.mark.parametrize("counts", [[150] * 4, [400, 150, 55, 20]])
def test_unlabelled_images_help_also_where_the_classes_are_unequal(counts):
    gains, test = [], points([200] * 4, 9)
    for seed in range(3):
        examples, others = points([3] * 4, seed), points(counts, 10 + seed)[0]
        both = (Classifier().fit(*examples, each) for each in (others, None))
        gains.append(np.subtract(*(recalls(each, *test).mean() for each in both)))
    assert np.mean(gains) > 0.03


def test_many_examples_of_one_class_do_no_harm_to_the_others():
    test, changes, kept = points([200] * 4, 9), [], []
    for seed in range(5):
        x, y = points([100, 5, 5, 5], seed)
        few, many = (Classifier().fit(x[start:], y[start:], test[0]) for start in (95, 0))
        changes.append(recalls(many, *test)[1:] - recalls(few, *test)[1:])
        kept.append(many.predict(test[0][200:]) >= 0)
    assert np.mean(changes) > -0.01 and np.mean(kept) > 0.85  # It varies by 0.03 over five.


def test_the_estimate_the_confidence_and_the_threshold_hold_on_new_images():
    (x, y), (new, truth) = points([40] * 4, 1, noise=3), points([500] * 4, 2, noise=3)
    probe, validation = labelling.fit(x, y, np.arange(160), points([100] * 4, 3, noise=3)[0])
    found, is_kept = probe.probabilities(new), probe.similarity(new) >= probe.threshold
    is_right, (_, low, high) = found.argmax(axis=1) == truth, validation.mean()
    assert low < np.mean(is_right & is_kept) < high < low + 0.15
    assert found.max(axis=1).mean() == pytest.approx(is_right.mean(), abs=0.05)
    assert is_kept.mean() == pytest.approx(0.95, abs=0.035)


def test_the_interval_is_the_exact_one_and_a_large_class_does_not_narrow_it():
    for right in [5, 4, 3, 5], [5] * 4, [0] * 4:
        exact = scipy.stats.binomtest(sum(right), 20).proportion_ci()
        found = labelling.Validation(0, np.full(4, 5), np.full(4, 5), np.array(right) / 5).mean()
        assert found == pytest.approx((sum(right) / 20, *exact))
    counts = np.array([100, 5, 5, 5, 0])
    mean, low, high = labelling.Validation(0, counts, counts, np.r_[1, [0.4] * 3, np.nan]).mean()
    assert mean == pytest.approx(0.55) and high - low > 0.35


@pytest.mark.parametrize("shots", [3, 10])
def test_strangers_get_no_label_even_among_the_unlabelled_images(shots):
    (x, y), (new, truth) = points([shots] * 4, 1, noise=0.7), points([50] * 6, 2, noise=0.7)
    classifier = Classifier().fit(x, np.array([*"abcd"])[y], new)
    found = classifier.predict(new)
    assert np.mean(found[truth >= 4] == "") > 0.95
    assert np.mean(found[truth < 4] == classifier.classes_[truth[truth < 4]]) > 0.85
    nearest = cosine_similarity(new, x).max(axis=1)
    np.testing.assert_allclose(classifier.similarity(new), nearest, atol=1e-5)


def test_order_and_copies_change_nothing():
    (x, y), others = points([4] * 3, 1), points([30] * 3, 2)[0]
    once = Classifier().fit(x, y, others)
    twice = np.random.default_rng(0).permutation(24) % 12
    again = Classifier().fit(x[twice], y[twice], np.vstack([others[::-1], x, 2 * others[:20]]))
    np.testing.assert_allclose(again.predict_proba(others), once.predict_proba(others), atol=1e-4)
    assert again.threshold_ == pytest.approx(once.threshold_)


def test_a_group_does_not_inflate_the_estimate():
    rng = np.random.default_rng(0)
    x, y = np.tile(rng.normal(size=(40, 64)), (2, 1)), np.arange(80) % 2
    x = np.float32(x + rng.normal(0, 0.1, x.shape))
    apart, together = (labelling.fit(x, y, np.arange(80) % n, x[:0])[1].mean() for n in (80, 40))
    assert apart[0] > 0.85 and together[1] < 0.5 < together[2]


def test_of_too_many_images_there_is_a_sample_that_keeps_the_small_classes(monkeypatch):
    monkeypatch.setattr(graph, "MAX_IMAGES", 30)
    (x, y), others = points([80, 3], 1), points([100, 100], 2)[0]
    validation = labelling.fit(x, y, np.arange(83), others)[1]
    assert validation.examples.tolist() == [27, 3] and 20 < validation.unlabelled <= 30


@pytest.mark.parametrize("labels", [[0, 1], [0, 0, 1], [0, 1, 0, 1]])
@pytest.mark.parametrize("rows", [np.eye(4), np.ones((4, 3)), np.zeros((4, 3)), [[1], [-1]] * 2])
def test_the_least_that_can_be_given_has_finite_probabilities(labels, rows):
    classifier = Classifier().fit(rows[: len(labels)], labels, rows)
    np.testing.assert_allclose(classifier.predict_proba(rows).sum(axis=1), 1, atol=1e-6)
    assert (classifier.predict(rows[:2]) >= 0).all()


def test_bad_arguments_are_refused():
    x, y = points([2, 2], 1)
    for given in [
        (x, y[:3]),
        (x, 0 * y),
        (x, y - 1),
        (x, ["a", "b", "", "a"]),
        (x, ["a", "b", np.nan, "a"]),
        (["a.jpg"] * 4, y),
        (x * np.nan, y),
        (x, y, x[:, :5]),
    ]:
        with pytest.raises(ValueError, match=r"label|classes|Features"):
            Classifier().fit(*given)
    with pytest.raises(ValueError, match="fit"):
        Classifier().predict(x)


def test_suggestions_find_small_classes_and_go_on_to_those_without_a_label():
    x, y = points([200, 100, 60, 30, 20, 12], 1, noise=0.7)
    x = np.vstack([x, x[:50]])
    assert y[suggestions.choose(x, x[:0], 6) % len(y)].tolist() == [0, 1, 2, 3, 4, 5]
    assert y[suggestions.choose(x, x[[0, 300]], 4) % len(y)].tolist() == [1, 3, 4, 5]
    assert sorted(suggestions.choose(x[[0, 1, 1, 2, 3]], x[:2], 5)) == [3, 4]
