"""The text view of a foreign environment, made from its spaces."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opsarena.envs.spaces import Spaces, leaves
from opsarena.types import Floats


class SpacesText:
    def __init__(self, spaces: Spaces, description: str) -> None:
        self.spaces = spaces
        self.description = description

    def instruction(self, agent: int) -> str:
        agents = self.spaces.layout.agents
        role = f" You are {agents[agent]}." if len(agents) > 1 else ""
        return f"{self.description}{role} Choose the action that earns the most reward."

    def describe(self, features: Floats, agent: int) -> str:
        return f"Observation: {_words(self.spaces.codecs[agent].unflattened(features))}"

    def replies(self, agent: int) -> Sequence[Sequence[str]]:
        first = int(getattr(next(leaves(self.spaces.codecs[agent].action_space)), "start", 0))
        return [[f"Action: {first + choice}" for choice in range(self.spaces.layout.choices[0])]]


def _words(value: Any) -> str:
    if isinstance(value, Mapping):
        return "; ".join(f"{key} {_words(part)}" for key, part in value.items())
    if isinstance(value, tuple):
        return "; ".join(map(_words, value))
    return ", ".join(str(n) if isinstance(n, int) else f"{n:.3g}" for n in np.ravel(value).tolist())
