"""What the batch needs of one adapted environment, whichever API it has."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from opsarena.envs.spaces import Spaces
from opsarena.types import Bools, Floats


class Frames(NamedTuple):
    """Some environments after a reset or a step. The arrays begin [envs, agents], but for the last three."""

    features: Floats
    mask: Bools
    active: Bools  # all false once the episode is over
    rewards: Floats
    truncated: Bools
    scores: Floats  # NaN where there is none
    costs: np.ndarray  # of dicts
    texts: np.ndarray  # of lists, with each agent's tuple of strings; of None where the space has no Text

    @classmethod
    def of(cls, rows: Iterable[Sequence[Any]]) -> Self:
        """From each environment's own values."""
        *columns, texts = zip(*rows, strict=True)
        return cls._make([*map(np.array, columns), np.fromiter(texts, dtype=object)])


class EnvAdapter(Protocol):
    """Playing is kept apart from translating, which is far quicker for many environments at once."""

    spaces: Spaces
    time_limit: int | None  # the environment's own, if it declares one
    running: bool

    def moves(self, actions: Floats) -> Sequence[Any]:
        """What `step` takes, for each of [envs, agents, action_size]."""

    def reset(self, seed: int) -> Any: ...

    def step(self, move: Any) -> Any: ...

    def frames(self, outcomes: Sequence[Any]) -> Frames:
        """From what `reset` or `step` returned, in this environment or in others like it."""

    def close(self) -> None: ...
