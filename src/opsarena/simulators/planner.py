"""A look-ahead baseline, which shows how much room there is above a simulator's heuristic."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opsarena.envs.batch import FORKS_AT_ONCE
from opsarena.simulators.base import Simulator
from opsarena.types import Floats, Ints, Observation, Rule


@dataclass(frozen=True)
class Planner:
    """Try each candidate action in `futures` forks, follow it with the heuristic, and play the best.

    The forks get fresh random draws, the same for every candidate, so the planner cannot foresee
    events. If they reveal state that the observation hides, it is an `oracle`, and is labelled so.
    """

    horizon: int
    futures: int
    caution: float = 1.0  # the lead, in standard errors, that a candidate needs over the heuristic's action
    oracle: bool = False

    @property
    def name(self) -> str:
        return "oracle" if self.oracle else "planner"

    def __call__(self, env: Any, rng: np.random.Generator) -> Rule:
        return lambda observation: self._choose(env, observation, rng)

    def _choose(self, env: Simulator, observation: Observation, rng: np.random.Generator) -> Floats:
        rows, actions = env.candidates(observation)
        rows = np.concatenate([np.arange(env.size), rows])
        actions = np.concatenate([env.heuristic(observation), actions])
        seeds = rng.integers(2**62, size=(env.size, self.futures))
        chunks = np.array_split(np.arange(len(rows)), 1 + len(rows) * self.futures // FORKS_AT_ONCE)
        returns = np.concatenate([self._returns(env, rows[i], actions[i], seeds[rows[i]]) for i in chunks])
        leads = returns - returns[rows]
        values = leads.mean(axis=1) - self.caution * leads.std(axis=1) / np.sqrt(self.futures)
        best_first = np.lexsort((-values, rows))  # stable, so a tie goes to the heuristic
        return actions[best_first[np.searchsorted(rows[best_first], np.arange(env.size))]]

    def _returns(self, env: Simulator, rows: Ints, actions: Floats, seeds: Ints) -> Floats:
        """The team's mean return after playing each of `actions` in its row: [rows, futures]."""
        fork = env.fork(np.repeat(rows, self.futures))
        fork.redraw(seeds.ravel())
        returns = fork.step(np.repeat(actions, self.futures, axis=0)).rewards
        for _ in range(self.horizon - 1):
            observation = fork.observe()
            if not observation.active.any():
                break
            returns += fork.step(fork.heuristic(observation)).rewards
        return returns.mean(axis=1).reshape(len(rows), self.futures)
