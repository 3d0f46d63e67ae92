"""How much better an action did than expected."""

import numpy as np
from torch import Tensor

from opsarena.types import Bools, Floats


def generalised_advantages(
    rewards: Floats, values: Floats, acted: Bools, done: Bools, bootstraps: Floats, gamma: float, lam: float
) -> Floats:
    """GAE over each lane's own decisions: A = delta + gamma * lam * A', with delta = r + gamma * V' - V.

    rewards     [steps, lanes, streams]: what arrives while an agent waits goes to its last decision
    values      [steps + 1, lanes, streams], read where `acted`
    acted       [steps + 1, lanes]; the last row looks past the rollout
    done        [steps, lanes]
    bootstraps  [steps, lanes, streams], read where `done`: the last observation's value after a
                truncation, and zero after a termination

    A decision whose outcome lies wholly past the rollout gets an advantage of zero.
    """
    advantages = np.zeros_like(rewards)
    next_value, next_advantage, earned = values[-1], np.zeros_like(values[-1]), np.zeros_like(values[-1])
    known = acted[-1][:, None]
    for step in reversed(range(len(rewards))):
        ended, decided = done[step][:, None], acted[step][:, None]
        next_value = np.where(ended, bootstraps[step], next_value)
        earned = rewards[step] + earned * ~ended
        known = known | ended
        delta = earned + gamma * next_value - values[step]
        advantages[step] = (delta + gamma * lam * next_advantage * ~ended) * (known & decided)
        next_advantage = np.where(decided, advantages[step], next_advantage * ~ended)
        next_value = np.where(decided, values[step], next_value)
        earned, known = earned * ~decided, known | decided
    return advantages


def centred(returns: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each return less its group's mean, and each group's variance.

    [groups, samples] -> [groups, samples] and [groups, 1]. A group's `weights` sum to one.
    """
    deviations = returns - (weights * returns).sum(dim=1, keepdim=True)
    return deviations, (weights * deviations.square()).sum(dim=1, keepdim=True)
