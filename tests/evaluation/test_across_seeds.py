import numpy as np
import pytest
from scipy import stats

from opsarena.evaluation import across_seeds


def test_where_only_seeds_vary_the_intervals_are_students_and_tukeys():
    means = np.array([1.0, 2, 4, 5, 5, 6, 8, 9])
    runs = [np.tile(means[:, None], 10)]
    ours, middle = across_seeds.mean(runs), across_seeds.interquartile_mean(runs)
    assert (ours["low"], ours["high"]) == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval())
    winsorised = np.array([4.0, 4, 4, 5, 5, 6, 6, 6])
    margin = stats.t.ppf(0.975, 3) * np.sqrt(8 * winsorised.var() / (4 * 3))
    assert (middle["low"], middle["high"]) == pytest.approx((5 - margin, 5 + margin))


def test_episodes_of_one_block_count_once():
    runs = np.random.default_rng(0).normal(size=(4, 10))
    repeated = across_seeds.mean([runs.repeat(5, axis=1)], [np.arange(10).repeat(5)])
    assert repeated == pytest.approx(across_seeds.mean([runs]))


def test_the_interquartile_mean_ignores_an_outlier():
    runs = [np.array([[0.0, 0], [1, 3]]), np.array([[4.0, 4], [900, 900]])]
    assert across_seeds.interquartile_mean(runs)["mean"] == 3


def test_the_probability_of_improvement_is_mann_whitneys_statistic():
    ours, theirs = np.random.default_rng(0).integers(4, size=(2, 9, 1))
    expected = stats.mannwhitneyu(ours[:, 0], theirs[:, 0]).statistic / 81
    assert across_seeds.probability_of_improvement([ours], [theirs])["mean"] == pytest.approx(expected)
