"""A saved policy for use in your own loop: what `opsarena.load_policy` returns."""

import logging
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any, Self

import numpy as np
import torch

from opsarena.envs.factory import make_noop
from opsarena.errors import UsageError, unknown
from opsarena.policies.actor import Actor
from opsarena.policies.base import Policy
from opsarena.policies.store import policy_folder, read_policy
from opsarena.types import Observation

log = logging.getLogger(__name__)

MODES = ("greedy", "sample")


class Agent:
    """Takes observations and gives actions in the environment's own spaces."""

    def __init__(self, policy: Policy, mode: str = "greedy", seed: int = 0) -> None:
        if mode not in MODES:
            raise unknown("mode", mode, MODES)
        self._spaces = policy.blueprint.spaces
        self._noop = make_noop(policy.blueprint.env, self._spaces)
        self._actor = Actor(policy, 1, torch.Generator().manual_seed(seed), greedy=mode == "greedy")

    @classmethod
    def load(cls, run: str | PathLike[str], mode: str, seed: int, device: str) -> Self:
        return cls(read_policy(policy_folder(fspath(run)), device), mode, seed)

    def reset(self) -> None:
        """Clear the policy's memory. Call it at the start of each episode."""
        self._actor.forget(np.arange(1))

    def act(
        self, observation: Any, info: Mapping[str, Any] | None = None, *, mask: Any = None, agent: Any = None
    ) -> Any:
        """The action for one observation.

        The mask is `mask` if given, else the one in the observation or in `info`, if any. In an
        environment with several agents, `agent` names the one that is to act.
        """
        spaces, layout = self._spaces, self._spaces.layout
        if agent is None and len(layout.agents) > 1:
            raise UsageError(f"Say who is to act with agent=NAME: one of {', '.join(layout.agents)}.")
        if agent is not None and str(agent) not in layout.agents:
            raise unknown("agent", str(agent), layout.agents)
        index = 0 if agent is None else layout.agents.index(str(agent))
        if mask is None:
            mask = spaces.offered_mask(index, observation, info or {})
        mask = spaces.mask(index, mask)
        if not all(mask[field].any() for field in layout.fields):
            raise UsageError("The action mask allows nothing.")
        # The others' observations would reach only a central critic, which plays no part in acting.
        team = (1, len(layout.agents), 1)
        active = np.arange(len(layout.agents))[None] == index
        seen = Observation(np.tile(spaces.features(index, observation), team), np.tile(mask, team), active)
        action = self._actor(seen)[0, index]
        chosen = zip(layout.fields, action, strict=False)
        legal = np.isfinite(action).all() and all(mask[field][int(choice)] for field, choice in chosen)
        if not legal and self._noop is not None:
            log.warning("The policy gave no legal action, so the no-op is played, as it is in evaluation.")
            action = self._noop
        return spaces.decode(index, action)
