"""A Gymnasium environment whose action is Text, as a conversation."""

import json
from collections.abc import Mapping
from typing import Any

from opsarena.envs.adapters.base import costs_in, wrapped
from opsarena.envs.adapters.gym import make_gym
from opsarena.envs.adapters.settings import AdapterSettings
from opsarena.envs.text.conversation import Conversation
from opsarena.envs.text.episode import Outcome, TextEnv
from opsarena.envs.text.types import Reply, Turn


class GymTextEnv(TextEnv):
    def __init__(self, settings: AdapterSettings) -> None:
        self.env = wrapped(make_gym(settings), settings)

    def reset(self, seed: int) -> Mapping[int, Turn]:
        self._conversation = Conversation()
        return self._turns(*self.env.reset(seed=seed))

    def step(self, replies: Mapping[int, Reply]) -> Outcome:
        self._conversation.say(replies[0])
        observation, reward, terminated, truncated, info = self.env.step(action_of(replies[0]))
        return Outcome(
            turns={} if terminated else self._turns(observation, info, answered=not truncated),
            rewards={0: float(reward)},
            costs=costs_in(info),
            ended=bool(terminated or truncated),
            cut_short=bool(truncated and not terminated),
            score=None if info.get("score") is None else float(info["score"]),
            metrics={"solved": float(info["is_success"])} if "is_success" in info else {},
        )

    def close(self) -> None:
        self.env.close()

    def _turns(self, observation: Any, info: Mapping[str, Any], answered: bool = True) -> dict[int, Turn]:
        self._conversation.hear(observation)
        return {0: self._conversation.turn(info, answered)}


def action_of(reply: Reply) -> str:
    """The reply without its thought; or, if it calls tools, a JSON list of the calls."""
    return json.dumps(list(map(dict, reply.tool_calls)), ensure_ascii=False) if reply.tool_calls else reply.answer
