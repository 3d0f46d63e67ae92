"""Environments that are seen as pictures and short texts."""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Space

from support.toys import Toy


class Orders(Space):
    """A space of strings that is not `Text`, as MiniGrid's missions are."""

    def __init__(self):
        super().__init__(dtype=str)

    def contains(self, value):
        return isinstance(value, str)


class Lamp(Toy):
    """One half of a picture is lit. Name the half that the order asks for. The switch means nothing."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self, words="", render_mode=None, broken=False):
        self.words, self.render_mode, self.broken = words, render_mode, broken
        self.observation_space = Dict(image=Box(0, 255, (6, 6, 3), np.uint8), order=Orders(), switch=Discrete(2))

    def begin(self):
        lit, dark_wanted, switch = self.np_random.integers(2, size=3).tolist()
        self.image, self.answer = np.zeros((6, 6, 3), np.uint8), lit ^ dark_wanted
        self.image[:, 3 * lit : 3 * lit + 3] = 200
        order = ["Lit, not dark", "Dark, not lit"][dark_wanted]
        return {"image": self.image, "order": order + self.words, "switch": switch}

    def play(self, action):
        reward = float(action == self.answer)
        return self.begin(), reward, self.time == 2

    def render(self):
        if self.broken:
            raise OSError("no display")
        return np.full((20, 30, 3), 100 * self.time, np.uint8)


class Screen(Toy):
    """Noise of any shape."""

    def __init__(self, shape=(8, 9, 3), dtype="uint8"):
        self.observation_space = Dict(a=Box(-1, 1, (2,)), b=Box(0, 255, shape, np.dtype(dtype).type), c=Discrete(3))

    def begin(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def play(self, action):
        return self.begin(), float(action), self.time == 3
