"""One rank's training episodes."""

import logging
from typing import Any

import numpy as np
import torch

from opsarena.envs.adapters.batch import NotReplayable
from opsarena.envs.batch import BatchEnv
from opsarena.envs.seeds import training_seeds
from opsarena.envs.tally import Episodes, Tally
from opsarena.policies.actor import Actor
from opsarena.policies.base import Policy
from opsarena.types import Floats, Ints, Step

log = logging.getLogger(__name__)


class Arena:
    """The environments, the policy acting in them, and all the randomness of training."""

    def __init__(
        self,
        env: BatchEnv,
        policy: Policy,
        seed: int,
        rank: int = 0,
        illegal_penalty: float = 0.0,
        team_spirit: float = 0.0,
    ) -> None:
        self.env, self.illegal_penalty, self.team_spirit = env, illegal_penalty, team_spirit
        self.rng = np.random.default_rng([seed, rank])
        self.generator = torch.Generator().manual_seed(int(self.rng.integers(2**63)))
        self.actor = Actor(policy, env.size, self.generator)
        self.tally = Tally(env)
        self.levels = np.zeros(env.size)  # at which each episode began
        self.finished: list[Episodes] = []
        self.steps = self.fork_steps = 0

    def restart(self, repeats: int = 1) -> None:
        """Begin new episodes wherever none is running, each in `repeats` neighbouring rows."""
        self._begin(np.flatnonzero(~self.env.observe().active.any(axis=1)), repeats)

    def step(self, actions: Floats) -> Step:
        active = self.env.observe().active
        step = self.env.step(actions)
        self.steps += self.tally.add(active, step)
        if len(rows := step.done.nonzero()[0]):
            self.finished.append({**self.tally.finish(rows), "level": self.levels[rows]})
        return step

    def rewards(self, step: Step) -> Floats:
        """What a learner is paid: [envs, agents]. The tally keeps the raw rewards."""
        rewards = step.rewards
        if self.team_spirit:
            rewards += self.team_spirit * (rewards.mean(axis=1, keepdims=True) - rewards)
        return rewards - np.float32(self.illegal_penalty) * step.illegal

    def take_counts(self) -> tuple[int, int, list[Episodes]]:
        """The steps, fork steps and finished episodes since the last call."""
        counts = self.steps, self.fork_steps, self.finished
        self.steps, self.fork_steps, self.finished = 0, 0, []
        return counts

    def _begin(self, rows: Ints, repeats: int = 1) -> None:
        if len(rows):
            self.env.reset(np.repeat(training_seeds(self.rng, len(rows) // repeats), repeats), rows)
            self.actor.forget(rows)
            self.levels[rows] = self.env.level or 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "env": self.env.state_dict(),
            "rng": self.rng.bit_generator.state,
            "generator": self.generator.get_state(),
            "memory": self.actor.memory.cpu(),
            "tally": self.tally.state_dict(),
            "levels": self.levels,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.generator.set_state(state["generator"])
        self.actor.memory = state["memory"].to(self.actor.memory.device)
        self.levels = state["levels"]
        try:
            self.env.load_state_dict(state["env"])
        except NotReplayable:
            log.warning("The environment does not replay from its seed, so the episodes in progress start again.")
            self._begin(np.arange(self.env.size))
        else:
            self.tally.load_state_dict(state["tally"])
