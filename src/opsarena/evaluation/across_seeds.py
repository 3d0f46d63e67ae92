"""Statistics across training seeds, after Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".

A policy's results are a list of strata, one for each task, and each is [seeds, episodes].
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy

from opsarena.evaluation.statistics import RESAMPLES, Interval
from opsarena.types import Floats

Strata = Sequence[Floats]


def mean(runs: Strata) -> Interval:
    return _bootstrapped(lambda ours: np.mean([each.mean(axis=1) for each in ours], axis=0), runs)


def interquartile_mean(runs: Strata) -> Interval:
    """Of the runs' own means, leaving out the best and the worst quarter."""
    return _bootstrapped(lambda ours: scipy.stats.trim_mean(np.concatenate(ours, axis=1), 0.25, axis=1), runs)


def probability_of_improvement(runs: Strata, rivals: Strata) -> Interval:
    """That one of `runs` does better than one of `rivals` on the same task. A tie counts half."""

    def probability(ours: Strata, theirs: Strata) -> Floats:
        leads = (one[:, :, None] - other[:, None, :] for one, other in zip(ours, theirs, strict=True))
        return np.mean([(np.sign(lead).mean(axis=(1, 2)) + 1) / 2 for lead in leads], axis=0)

    return _bootstrapped(probability, runs, rivals)


def _bootstrapped(statistic: Callable[..., Floats], *policies: Strata) -> Interval:
    """Within each stratum, resample each policy's seeds, and the episodes that they all share.

    `statistic` is given each policy's run means, as a [resamples, seeds] array for each stratum.
    """
    rng = np.random.default_rng(0)
    sizes = [stratum.shape[1] for stratum in policies[0]]
    episode_weights = [rng.multinomial(size, np.full(size, 1 / size), RESAMPLES) / size for size in sizes]

    def resampled(stratum: Floats, weights: Floats) -> Floats:
        seeds = rng.integers(len(stratum), size=(RESAMPLES, len(stratum)))
        return np.take_along_axis(weights @ stratum.T, seeds, axis=1)

    samples = statistic(*(list(map(resampled, strata, episode_weights)) for strata in policies))
    [estimate] = statistic(*([stratum.mean(axis=1)[None] for stratum in strata] for strata in policies))
    low, high = np.quantile(samples, [0.025, 0.975])
    return {"mean": float(estimate), "low": float(low), "high": float(high)}
