"""Means with 95% intervals."""

from typing import TypedDict

import numpy as np
from scipy import stats

from opsarena.types import Floats

RESAMPLES = 4_000


class Interval(TypedDict):
    mean: float
    low: float
    high: float


def interval(values: Floats) -> Interval:
    """The mean of two or more episodes' values, with a percentile bootstrap interval.

    For a paired comparison, pass the episode-by-episode differences. The resampling is seeded, so the
    same values always give the same interval.
    """
    bounds = stats.bootstrap(
        (values,),
        np.mean,
        n_resamples=RESAMPLES,
        batch=500,
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return {"mean": float(np.mean(values)), "low": float(bounds.low), "high": float(bounds.high)}
