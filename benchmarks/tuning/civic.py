"""Print the parameters of CivicAI's heuristic, and its best constant action."""

from functools import partial
from itertools import product, starmap

import numpy as np
from scipy.optimize import minimize

from benchmarks.tuning import mean_score
from opsarena.simulators.civic import Civic
from opsarena.simulators.civic.baselines import Gains, feedback
from opsarena.simulators.civic.state import LEVERS, SUBSIDIES

EPISODES, SCREENING_EPISODES = 500, 96
TAXES, BUDGETS = (0.05, 0.2, 0.35, 0.5), list(product((0.0, 0.5, 1.0), repeat=3))
GENERATIONS, POPULATION, PARENTS = 50, 32, 8
FRUGAL = Gains(
    tax=0.15,
    tax_for_debt=0.8,
    tax_for_spending=0.05,
    tax_cut_for_slump=0.0,
    tax_cut_for_protest=0.3,
    tax_cut_by_end=0.5,
    healthcare=0.0,
    healthcare_for_outbreak=1.5,
    healthcare_for_infection=0.5,
    education=1.2,
    education_cut_for_debt=2.0,
    education_cut_by_end=2.0,
    police=0.0,
    police_for_crime_wave=1.5,
    police_for_crime=0.5,
    police_for_unrest=0.0,
    lateness=4.0,
    drought_need=1.0,
    cyberattack_need=1.0,
    vaccine_need=0.3,
    least_need=0.1,
)
# Spending little and taxing little is a local maximum of its own, so the search also starts far from it.
GENEROUS = FRUGAL._replace(
    tax_for_spending=0.15,
    healthcare_for_outbreak=3.0,
    police=0.3,
    police_for_crime=2.0,
    police_for_unrest=1.0,
)


def climb(score, start, bounds=None):
    """A local maximum, to two decimals, and its score. Wide differences see past changes of subsidy."""
    options = {"eps": 0.01, "maxiter": 40, "ftol": 1e-3}
    found = minimize(lambda values: -100 * score(values), start, method="SLSQP", bounds=bounds, options=options)
    values = (found.x.round(2) + 0.0).tolist()
    return values, score(values)


def evolve(score, start):
    """The cross-entropy method, which crosses the flat ground where a lever is at its limit."""
    rng = np.random.default_rng(0)
    mean = np.array(start)
    spread = 0.15 + 0.4 * mean
    for _ in range(GENERATIONS):
        parents = np.array(sorted(rng.normal(mean, spread, (POPULATION, len(mean))), key=score)[-PARENTS:])
        spread = 0.7 * spread + 0.3 * np.sqrt(((parents - mean) ** 2).mean(axis=0))
        mean = parents.mean(axis=0)
    return mean


def best_gains(env, screening):
    """Explore on the few episodes of `screening`, and finish on all of `env`'s."""

    def score(env, values):
        gains = Gains(*map(float, values))
        return mean_score(env, lambda seen: feedback(seen.features, gains))

    explored = [evolve(partial(score, screening), start) for start in (FRUGAL, GENEROUS)]
    values, best = climb(partial(score, env), max(explored, key=partial(score, env)))
    return Gains(*values), best


def best_constant(env, screening):
    """There are several local maxima, so climb from the best budgets for each subsidy and tax rate."""

    def score(env, action):
        actions = np.tile(action, (env.size, 1, 1))
        return mean_score(env, lambda seen: actions)

    def best_near(subsidy, tax):
        start = max(((tax, *each) for each in BUDGETS), key=lambda levers: score(screening, (subsidy, *levers)))
        levers, best = climb(lambda levers: score(env, (subsidy, *levers)), start, [(0, 1)] * len(LEVERS))
        return (subsidy, *levers), best

    return max(starmap(best_near, product(range(len(SUBSIDIES)), TAXES)), key=lambda found: found[1])


if __name__ == "__main__":
    for task in Civic.tasks:
        batches = Civic(task, size=EPISODES), Civic(task, size=SCREENING_EPISODES)
        print(task, *best_gains(*batches), *best_constant(*batches), sep="\n  ")
