"""The one interface through which everything else sees an environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from opsarena.envs.spaces import Spaces
from opsarena.types import Bools, Floats, Ints, Layout, Observation, Rule, Step

Player = Callable[["BatchEnv", np.random.Generator], Rule]
"""Anything that can be evaluated: given a batch about to be played, it returns the rule to play by."""


class BatchEnv(ABC):
    """`size` episodes side by side.

    Nothing resets by itself. A finished episode stands still and earns nothing until its row is
    reset, so its true last observation and its grade can be read at leisure.
    """

    spaces: Spaces
    size: int
    version: int | None = None
    noop: Floats | None = None  # [action_size]
    reward_parts: tuple[str, ...] = ("reward",)
    level: int | None = None  # the curriculum level of the episodes to come; None plays the task itself

    _observation: Observation | None = None

    @property
    def layout(self) -> Layout:
        return self.spaces.layout

    @property
    def cost_limits(self) -> dict[str, float]:
        """The environment's own limits on its costs' episode totals."""
        return {}

    def reset(self, seeds: Ints, rows: Ints | None = None) -> None:
        """Start the episodes that `seeds` name, in `rows` or else in every row."""
        self._reset(np.arange(self.size) if rows is None else rows, np.asarray(seeds, dtype=np.int64))
        self._observation = None

    def observe(self) -> Observation:
        """The arrays are never written to again, so they can be kept."""
        if self._observation is None:
            self._observation = self._observe()
        return self._observation

    def step(self, actions: Floats) -> Step:
        """Play [envs, agents, action_size]. An illegal action is counted, and played as the no-op if any."""
        actions = np.array(actions, dtype=np.float32)
        observation = self.observe()
        illegal = observation.active & ~self._allowed(actions, observation.mask)
        if self.noop is not None:
            actions[illegal] = self.noop
        if self.layout.low:
            amounts = actions[..., len(self.layout.choices) :]
            np.clip(amounts, self.layout.low, self.layout.high, out=amounts)
        self._observation = None
        return self._step(actions, illegal)

    def _allowed(self, actions: Floats, mask: Bools) -> Bools:
        allowed = np.isfinite(actions).all(axis=-1)
        for index, field in enumerate(self.layout.fields):
            pick = actions[..., index]
            allowed &= (pick >= 0) & (pick < field.stop - field.start)
            places = np.where(allowed, pick, 0).astype(np.intp) + field.start
            allowed &= np.take_along_axis(mask, places[..., None], axis=-1)[..., 0]
        return allowed

    def baselines(self) -> dict[str, Player]:
        """The rules written for this environment, beyond `random` and `noop`."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Release whatever the episodes hold."""

    @abstractmethod
    def _reset(self, rows: Ints, seeds: Ints) -> None: ...

    @abstractmethod
    def _observe(self) -> Observation: ...

    @abstractmethod
    def _step(self, actions: Floats, illegal: Bools) -> Step: ...

    @abstractmethod
    def grade(self, rows: Ints) -> dict[str, Floats]:
        """The `score`, if there is a grader, and other metrics of the finished episodes in `rows`."""

    @abstractmethod
    def fork(self, rows: Ints) -> Self:
        """Copies of `rows` that meet the same outside events. Valid until this batch forks again."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Enough to continue every episode, as arrays and plain values."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
