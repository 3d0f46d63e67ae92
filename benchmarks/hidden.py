"""A Gymnasium wrapper that makes CartPole a test of memory."""

import gymnasium
from gymnasium.spaces import Box


class NoVelocities(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space = Box(env.observation_space.low[::2], env.observation_space.high[::2])

    def observation(self, observation):
        return observation[::2]
