"""Means with 95% intervals."""

from typing import TypedDict

import numpy as np

from opsarena.types import Floats

RESAMPLES, AT_ONCE = 4_000, 500


class Interval(TypedDict):
    mean: float
    low: float
    high: float


def interval(values: Floats) -> Interval:
    """The mean of two or more episodes' values, with a percentile bootstrap interval.

    For a paired comparison, pass the episode-by-episode differences. The resampling is seeded, so the
    same values always give the same interval. It is SciPy's, whose import would delay a run's first step.
    """
    rng, count = np.random.default_rng(0), len(values)
    means = [
        np.asarray(values)[rng.integers(0, count, (AT_ONCE, count))].mean(axis=1) for _ in range(RESAMPLES // AT_ONCE)
    ]
    low, high = np.quantile(np.concatenate(means), [0.025, 0.975])
    return {"mean": float(np.mean(values)), "low": float(low), "high": float(high)}
