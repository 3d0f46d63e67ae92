"""Environments whose best policies are known. Use one as `env.id=support.toys:NAME`."""

import itertools
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from pettingzoo import ParallelEnv

from support.markup import HOSTILE


class Toy(gymnasium.Env):
    observation_space = Discrete(1)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.begin(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        observation, reward, over = self.play(action)
        return observation, reward, over, False, self.info()

    def begin(self):
        return 0

    def info(self):
        return {}


class Match(Toy):
    """Name the number shown, for 1. Number 9 would pay more, but is masked by the `convention` given."""

    action_space = Discrete(5, start=5)
    MASK = np.array([1, 1, 1, 1, 0], dtype=np.int8)

    def __init__(self, convention="info"):
        self.convention = convention
        self.observation_space = Discrete(4, start=5)
        if convention == "observation":
            self.observation_space = Dict(observation=self.observation_space, action_mask=MultiBinary(5))
        if convention == "method":
            self.action_masks = lambda: self.MASK.astype(bool).tolist()

    def begin(self):
        self.shown = int(self.np_random.integers(5, 9))
        return {"observation": self.shown, "action_mask": self.MASK} if self.convention == "observation" else self.shown

    def info(self):
        return {"action_mask": self.MASK} if self.convention == "info" else {}

    def play(self, action):
        reward = 5.0 if action == 9 else float(action == self.shown)
        return self.begin(), reward, True


class Nested(Toy):
    """Every kind of space. The best action repeats the observation, for a return of 3 and a score of 1."""

    observation_space = Dict(
        a=Tuple([Discrete(2, start=-1), MultiBinary(1)]), b=Box(10, 20, (1,)), c=MultiDiscrete([2])
    )
    action_space = Dict(a=Tuple([Discrete(2, start=-1), MultiBinary(1)]), b=Box(10, 20, (1,)), c=MultiDiscrete([2]))

    def begin(self):
        bits = self.np_random.integers(2, size=3)
        self.score = None
        self.shown = {
            "a": (int(bits[0]) - 1, bits[1:2].astype(np.int8)),
            "b": self.np_random.uniform(12, 18, 1).astype(np.float32),
            "c": bits[2:],
        }
        return self.shown

    def info(self):
        return {} if self.score is None else {"score": self.score}

    def play(self, action):
        shown = self.shown
        hits = int(action["a"][0] == shown["a"][0]) + int(action["a"][1][0] == shown["a"][1][0])
        hits += int(action["c"][0] == shown["c"][0])
        self.score = hits / 3
        return shown, hits - abs(float(action["b"][0] - shown["b"][0])) / 5, True


class Patience(Toy):
    """Action 0 pays 1 and ends the episode. Action 1, four times over, pays 3."""

    observation_space = Discrete(5)

    def play(self, action):
        return (self.time, 3.0 * (self.time == 4), self.time == 4) if action else (self.time, 1.0, True)


class Graded(Toy):
    """Action 1 is always paid 1, and the score of the six steps is the share of action 0."""

    def begin(self):
        self.zeros = 0
        return 0

    def info(self):
        return {"score": self.zeros / 6} if self.time == 6 else {}

    def play(self, action):
        self.zeros += 1 - action
        return 0, float(action), self.time == 6


class Treadmill(Toy):
    """Action 1 pays 1 and goes on for ever; action 0 pays 3 and ends. Cut short at two steps, going on is
    better only to a learner that bootstraps the truncation."""

    def play(self, action):
        return (0, 1.0, False) if action else (0, 3.0, True)


class Gamble(Toy):
    """Action 0 pays nothing. Action 1 pays 1 nine times in ten, and otherwise -20."""

    def play(self, action):
        return 0, action * (1.0 if self.np_random.random() < 0.9 else -20.0), True


class Budgeted(Toy):
    """Ten steps. Action 1 pays 1 and costs 1, so the best return under a limit of 3 is 3."""

    spent = 0

    def play(self, action):
        self.spent = action
        return 0, float(action), self.time == 10

    def info(self):
        return {"cost": self.spent}


class Recall(Toy):
    """A cue of 0 or 1, three blank steps, and then the cue's answer pays 1. Until then only action 2 is
    allowed; at the end it is masked, and playing it would pay nothing."""

    observation_space = Discrete(3)
    action_space = Discrete(3)

    def begin(self):
        self.cue = int(self.np_random.integers(2))
        return self.cue

    def action_masks(self):
        return [True, True, False] if self.time == 4 else [False, False, True]

    def play(self, action):
        return 2, float(self.time == 5 and action == self.cue), self.time == 5


class Faulty(Toy):
    observation_space = Box(-1, 1, (1,))

    def __init__(self, fault):
        self.fault = fault

    def begin(self):
        return np.zeros(1, dtype=np.float32)

    def info(self):
        return {"action_mask": np.full(2, not (self.fault == "mask" and self.time == 3))}

    def play(self, action):
        broken = self.fault if self.time == 3 else None
        if broken == "exception" and self.np_random_seed > 10_000:  # so that it gets through the trial
            raise KeyError("the gauge")
        observation = np.full(1, np.nan if broken == "observation" else 0, dtype=np.float32)
        return observation, np.nan if broken == "reward" else 0.0, self.time == 5


class Unseeded(Toy):
    """Ignores its seed, so it cannot be replayed."""

    observation_space = Box(0, np.inf, (1,))
    ticks = itertools.count()

    def begin(self):
        return np.array([next(self.ticks)], dtype=np.float32)

    def play(self, action):
        return self.begin(), 1.0, self.time == 7


class Riddle(Toy):
    """Says which way to go, in words."""

    observation_space = Text(20, charset="Go leftrighé!")

    def begin(self):
        self.way = int(self.np_random.integers(2))
        return ("Go left!", "Go right hé!")[self.way]

    def play(self, action):
        return "o", float(action == self.way), True


class Doubled(gymnasium.RewardWrapper):
    def __init__(self, env, factor=2):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


def match_exactly(observation, mask):
    assert not mask[-1]
    return observation


class Relay(ParallelEnv):
    """Two unlike agents, each paid up to 1 a step for repeating what it sees. `sprinter` leaves after
    one step, and `stayer` after three."""

    metadata: ClassVar = {"name": "relay"}
    possible_agents: ClassVar = ["sprinter", "stayer"]
    SPACES: ClassVar = {"sprinter": Box(-1, 1, (1,)), "stayer": Discrete(3)}

    def observation_space(self, agent):
        return self.SPACES[agent]

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, list(self.possible_agents)
        return self._show(), {agent: {} for agent in self.agents}

    def _show(self):
        self.shown = {
            "sprinter": self.rng.uniform(-1, 1, 1).astype(np.float32),
            "stayer": int(self.rng.integers(3)),
        }
        return {agent: self.shown[agent] for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.SPACES[agent].contains(action) for agent, action in actions.items())
        self.time += 1
        misses = {agent: float(np.abs(action - self.shown[agent]).sum()) for agent, action in actions.items()}
        rewards = {agent: 1 - min(1.0, miss) for agent, miss in misses.items()}
        over = {agent: agent == "sprinter" or self.time == 3 for agent in actions}
        observations = self._show()
        self.agents = [agent for agent in self.agents if not over[agent]]
        return observations, rewards, over, dict.fromkeys(actions, False), {agent: {} for agent in actions}


class Heckler(Toy):
    """Its observation and the name of its cost are markup."""

    observation_space = Text(200, charset=HOSTILE)

    def begin(self):
        return HOSTILE

    def info(self):
        return {"costs": {HOSTILE: 1.0}}

    def play(self, action):
        return HOSTILE, float(action), self.time == 2
