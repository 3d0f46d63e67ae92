"""Find the baselines' parameters, on validation episodes and before any policy is trained."""

from opsarena.envs.seeds import VALIDATION, held_out_seeds
from opsarena.evaluation.episodes import play


def mean_score(env, rule):
    """Over as many validation episodes as `env` has rows."""
    return float(play(env, lambda env, rng: rule, held_out_seeds(VALIDATION, 0, env.size))["score"].mean())


def coordinate_search(score, start, grid):
    """Improve one field of the named tuple `start` at a time, until no value in `grid` helps."""
    best, best_score = start, score(start)
    improved = True
    while improved:
        improved = False
        for name, values in grid.items():
            for value in values:
                trial = best._replace(**{name: value})
                if (trial_score := score(trial)) > best_score + 1e-5:
                    best, best_score, improved = trial, trial_score, True
    return best, best_score
