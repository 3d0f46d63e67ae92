import numpy as np
import pytest
from scipy import stats

from opsarena.evaluation import across_seeds


def test_the_interval_covers_the_truth_when_seeds_and_episodes_both_vary():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(100):
        runs = [rng.normal(size=(12, 1)) + 1.5 * rng.normal(size=(1, 25)) for _ in range(2)]
        interval = across_seeds.mean(runs)
        covered += interval["low"] < 0 < interval["high"]
    assert 88 <= covered <= 99


def test_the_interquartile_mean_ignores_an_outlier():
    runs = [np.array([[0.0, 0], [1, 3]]), np.array([[4.0, 4], [900, 900]])]
    assert across_seeds.interquartile_mean(runs)["mean"] == 3


def test_the_probability_of_improvement_is_mann_whitneys_statistic():
    ours, theirs = np.random.default_rng(0).integers(4, size=(2, 9, 1))
    expected = stats.mannwhitneyu(ours[:, 0], theirs[:, 0]).statistic / 81
    assert across_seeds.probability_of_improvement([ours], [theirs])["mean"] == pytest.approx(expected)
