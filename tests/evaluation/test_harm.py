import itertools

import numpy as np
import pytest
from scipy.stats import binomtest, multinomial
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from cssl_jax.evaluation import harm, metrics
from cssl_jax.features import neighbours


def test_each_image_is_classified_by_the_others(monkeypatch):
    monkeypatch.setattr(neighbours, "_QUERY_BLOCK", 32)
    rng = np.random.default_rng(0)
    labels = rng.choice([2, 5, 9], 90)
    rows = rng.normal(size=(90, 12)) + np.eye(12)[labels]
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    expected = cross_val_predict(knn, rows, labels, cv=LeaveOneOut()) == labels
    assert 0.3 < expected.mean() < 0.8
    np.testing.assert_equal(harm.hits(rows, labels, np.arange(90)), expected)
    units = np.arange(90) // 30
    expected = cross_val_predict(knn, rows, labels, groups=units, cv=LeaveOneGroupOut()) == labels
    np.testing.assert_equal(harm.hits(rows, labels, units), expected)


def outcomes(images, lost, won):
    before, after = np.ones((2, images), int)
    after[:lost], before[lost : lost + won] = 0, 0
    return before, after


@pytest.mark.parametrize(
    ("images", "lost", "won", "is_harmed", "is_too_small"),
    [
        (1000, 11, 0, True, False),
        (1000, 10, 0, False, False),  # Exactly the tolerance.
        (1000, 57, 43, True, False),  # 14 / √100 = 1.4
        (1000, 56, 44, False, False),  # 1.2, which chance explains.
        (1000, 0, 300, False, False),
        (100, 12, 9, False, True),
        (100, 2, 20, False, False),
        (100, 40, 2, True, False),
        (67, 2, 0, True, False),
        (67, 1, 0, False, True),
        (66, 30, 0, False, True),
    ],
)
def test_a_fall_must_pass_the_tolerance_and_chance(images, lost, won, is_harmed, is_too_small):
    before, after = outcomes(images, lost, won)
    [found] = harm.compare([harm.Hits("set", before, before, after, np.arange(images))], [], 1)
    assert (bool(found["harmed"]), found["too_small"]) == (is_harmed, is_too_small)


def test_a_gain_is_clear_just_where_the_exact_test_says_so():
    for lost, won in itertools.product(range(12), range(1, 12)):
        before, after = outcomes(25, lost, won)
        low, high = metrics.gain(after, before, np.arange(25))["gain_interval"]
        assert (low > 0 or high < 0) == (binomtest(won, won + lost).pvalue < 0.05)
        assert low < 4 * (won - lost) < high


@pytest.mark.parametrize(("images", "lost", "won"), [(10, 0, 0.3), (10, 0.1, 0), (40, 0.1, 0.3)])
def test_the_interval_covers_the_true_gain(images, lost, won):
    covered = 0
    for counts in itertools.product(range(images + 1), repeat=2):
        every = [*counts, images - sum(counts)]
        if every[2] >= 0 and (
            chance := multinomial.pmf(every, images, [lost, won, 1 - lost - won])
        ):
            before, after = outcomes(images, *counts)
            low, high = metrics.interval(after - before, np.arange(images), 0.025)
            covered += chance * (low <= 100 * (won - lost) <= high)
    assert covered >= 0.95


def test_ten_images_of_each_patient_prove_no_more_than_one():
    before, after = outcomes(10, 0, 3)
    many = metrics.gain(after.repeat(10), before.repeat(10), np.arange(10).repeat(10))
    assert many == metrics.gain(after, before, np.arange(10))


def missing(name, *misses, images=240):
    """So many of the images are missed by the first encoder, the current one and the candidate."""
    units = np.arange(images) + ord(name[0]) * images
    return harm.Hits(name, *(np.arange(images) >= count for count in misses), units)


@pytest.mark.parametrize(
    ("misses", "harmed"),
    [
        ((0, 0, 2), []),
        ((0, 2, 4), ["start"]),  # Small losses do not add up.
        ((10, 0, 10), ["current"]),
        ((0, 40, 20), []),  # An encoder that is below the first one may recover,
        ((0, 40, 41), ["start"]),  # but not sink.
    ],
)
def test_a_set_is_held_to_the_first_encoder_and_the_current_one(misses, harmed):
    for given, tasks in ([missing("set", *misses)], []), ([], [missing("set", *misses)]):
        [found] = harm.compare(given, tasks, tolerance=1)
        assert found["harmed"] == harmed
        assert found["candidate"] == pytest.approx(100 - misses[2] / 2.4, abs=0.01)


def test_tasks_may_trade_gains_but_none_may_sink_below_the_first_encoder():
    def harmed(*tasks):
        return [each["harmed"] for each in harm.compare([], tasks, tolerance=1)]

    assert harmed(missing("a", 50, 10, 30), missing("b", 50, 50, 10)) == [[], [], []]
    assert harmed(missing("a", 20, 10, 30), missing("b", 50, 50, 10)) == [["start"], [], []]
    assert harmed(missing("a", 50, 10, 30), missing("b", 50, 50, 50)) == [[], [], ["current"]]
