"""A saved policy for use in your own loop: what `opsarena.load_policy` returns."""

import logging
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any, Self

import numpy as np
import torch

from opsarena.envs.factory import make_noop
from opsarena.envs.text.constraints import reply_constraint
from opsarena.envs.text.settings import TextSettings
from opsarena.envs.text.types import Message, Turn
from opsarena.errors import UsageError, unknown
from opsarena.policies.base import Policy
from opsarena.policies.llm.speaker import Speaker
from opsarena.policies.players import array_rule
from opsarena.policies.store import policy_folder, read_policy, read_spec
from opsarena.types import Observation

log = logging.getLogger(__name__)

MODES = ("greedy", "sample")


class Agent:
    """Takes observations and gives actions in the environment's own spaces. A language model also takes messages."""

    def __init__(self, policy: Policy, mode: str = "greedy", seed: int = 0) -> None:
        if mode not in MODES:
            raise unknown("mode", mode, MODES)
        self._policy, self._spaces = policy, policy.spec.spaces
        self._generator = None if mode == "greedy" else torch.Generator().manual_seed(seed)
        if self._spaces:
            self._noop = make_noop(policy.spec.env, self._spaces)
            self._rule = array_rule(policy, self._spaces, 1, self._generator)

    @classmethod
    def load(cls, run: str | PathLike[str], mode: str, seed: int, device: str, trust_code: bool) -> Self:
        folder = policy_folder(fspath(run))
        if (parser := getattr(read_spec(folder).env, "parser", None)) and not trust_code:
            raise UsageError(
                f"The policy names code outside opsarena: {parser}. If you trust it, pass trust_code=True."
            )
        return cls(read_policy(folder, device), mode, seed)

    def reset(self) -> None:
        """Clear the policy's memory. Call it at the start of each episode."""
        if self._spaces:
            self._rule.forget(np.arange(1))

    def reply(self, messages: str | Sequence[Message], *, agent: Any = None) -> str:
        """A language model's answer to a user's message or to a conversation.

        The run's `env.reply` applies, and so does its `env.system_prompt` unless the conversation has its own.
        """
        spec, constraint = self._policy.spec, None
        if spec.model.kind != "language":
            raise UsageError("Only a language model replies to messages. Use act(observation).")
        chat = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        if isinstance(spec.env, TextSettings):
            constraint = reply_constraint(spec.env)
            if spec.env.system_prompt and all(message["role"] != "system" for message in chat):
                chat.insert(0, {"role": "system", "content": spec.env.system_prompt})
        speaker = Speaker(self._policy, self._generator)
        [sample] = speaker.sample([speaker.policy.request(Turn(chat, constraint=constraint), self._index(agent))])
        return speaker.reply(sample).answer

    def act(
        self, observation: Any, info: Mapping[str, Any] | None = None, *, mask: Any = None, agent: Any = None
    ) -> Any:
        """The action for one observation.

        The mask is `mask` if given, else the one in the observation or in `info`, if any. In an
        environment with several agents, `agent` names the one that is to act.
        """
        if (spaces := self._spaces) is None:
            raise UsageError("This policy was trained on a text task. Use reply(messages).")
        env_spec, index = spaces.spec, self._index(agent)
        if mask is None:
            mask = spaces.offered_mask(index, observation, info or {})
        mask = spaces.mask(index, mask)
        if not all(mask[field].any() for field in env_spec.fields):
            raise UsageError("The action mask allows nothing.")
        # The others' observations would reach only a central critic, which plays no part in acting.
        team = (1, len(env_spec.agents), 1)
        active = np.arange(len(env_spec.agents))[None] == index
        seen = Observation(np.tile(spaces.features(index, observation), team), np.tile(mask, team), active)
        if spaces.texts:
            seen = seen._replace(texts=np.empty(active.shape, dtype=object))
            seen.texts.fill(spaces.texts_in(index, observation))  # type: ignore[union-attr]
        action = self._rule(seen)[0, index]
        chosen = zip(env_spec.fields, action, strict=False)
        legal = np.isfinite(action).all() and all(mask[field][int(choice)] for field, choice in chosen)
        if not legal and self._noop is not None:
            log.warning("The policy gave no legal action, so the no-op is played, as it is in evaluation.")
            action = self._noop
        return spaces.decode(index, action)

    def _index(self, agent: Any) -> int:
        agents = self._policy.spec.agents
        if agent is None and len(agents) > 1:
            raise UsageError(f"Say who is to act with agent=NAME: one of {', '.join(agents)}.")
        if agent is not None and str(agent) not in agents:
            raise unknown("agent", str(agent), agents)
        return 0 if agent is None else agents.index(str(agent))
