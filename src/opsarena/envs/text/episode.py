"""One conversation at a time: what an adapter implements. `EpisodeBatch` plays many side by side."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from opsarena.envs.text.types import Reply, Turn


@dataclass(frozen=True)
class Outcome:
    """Agents go by their places in `TextEnv.agents`."""

    turns: Mapping[int, Turn]  # of those who must reply next; if the episode was cut short, of those who would have
    rewards: Mapping[int, float] = field(default_factory=dict)
    costs: Mapping[str, float] = field(default_factory=dict)
    ended: bool = False
    cut_short: bool = False  # it ended at a limit, and not of itself
    illegal: frozenset[int] = frozenset()  # whose replies the environment could not use
    score: float | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)  # such as `solved`; an episode keeps the last of each


class TextEnv(ABC):
    agents: tuple[str, ...] = ("agent",)
    remote: bool = False  # it mostly waits on a server, so episodes take their steps in threads

    @abstractmethod
    def reset(self, seed: int) -> Mapping[int, Turn]: ...

    @abstractmethod
    def step(self, replies: Mapping[int, Reply]) -> Outcome: ...

    def random_reply(self, agent: int) -> str | None:
        """For the `random` baseline, on a turn without `Choices`: a move drawn with the global `random`, if it can."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release whatever the episode holds."""
