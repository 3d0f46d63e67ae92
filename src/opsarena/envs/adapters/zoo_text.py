"""PettingZoo's parallel and turn-based environments whose actions are Text. Each agent has its own conversation."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

from pettingzoo import ParallelEnv

from opsarena.envs.adapters.gym_text import action_of
from opsarena.envs.adapters.settings import AdapterSettings
from opsarena.envs.adapters.zoo import make_zoo, team_costs, team_score
from opsarena.envs.text.conversation import Conversation
from opsarena.envs.text.episode import Outcome, TextEnv
from opsarena.envs.text.types import Reply, Turn

Info = Mapping[str, Any]


def open_zoo_text_env(settings: AdapterSettings) -> TextEnv:
    env = make_zoo(settings)
    return (ParallelTextEnv if isinstance(env, ParallelEnv) else TurnTextEnv)(env, settings.max_episode_steps)


class ZooTextEnv(TextEnv):
    def __init__(self, env: Any, time_limit: int | None) -> None:
        self.env, self._time_limit = env, time_limit
        self._names = list(env.possible_agents)
        self.agents = tuple(map(str, self._names))

    def reset(self, seed: int) -> Mapping[int, Turn]:
        self._conversations = [Conversation() for _ in self._names]
        self._truncated: dict[int, Turn] = {}  # what those who were cut short would have answered
        self._steps = 0
        return self._begin(seed)

    def step(self, replies: Mapping[int, Reply]) -> Outcome:
        for agent, reply in replies.items():
            self._conversations[agent].say(reply)
        turns, rewards, infos = self._play({self._names[agent]: action_of(reply) for agent, reply in replies.items()})
        self._steps += 1
        ended = not turns or self._steps == self._time_limit
        if ended:
            turns = self._truncated | turns
        return Outcome(
            turns=turns,
            rewards={self._names.index(name): float(reward) for name, reward in rewards.items()},
            costs=team_costs(infos),
            ended=ended,
            cut_short=ended and bool(turns),
            score=team_score(infos),
        )

    def close(self) -> None:
        self.env.close()

    def _turn(self, name: Any, observation: Any, info: Info, answered: bool = True) -> dict[int, Turn]:
        agent = self._names.index(name)
        self._conversations[agent].hear(observation)
        return {agent: self._conversations[agent].turn(info, answered)}

    @abstractmethod
    def _begin(self, seed: int) -> dict[int, Turn]: ...

    @abstractmethod
    def _play(self, actions: dict[Any, str]) -> tuple[dict[int, Turn], Mapping[Any, float], list[Info]]:
        """The next turns, the rewards, and the infos that hold this step's costs and score."""


class ParallelTextEnv(ZooTextEnv):
    def _begin(self, seed: int) -> dict[int, Turn]:
        return self._turns(*self.env.reset(seed=seed))

    def _play(self, actions: dict[Any, str]) -> tuple[dict[int, Turn], Mapping[Any, float], list[Info]]:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        for name in actions:
            if truncated[name] and not terminated[name] and name in observations:
                self._truncated |= self._turn(name, observations[name], infos.get(name, {}), answered=False)
        return self._turns(observations, infos), rewards, [infos[name] for name in self._names if name in infos]

    def _turns(self, observations: Mapping[Any, Any], infos: Mapping[Any, Info]) -> dict[int, Turn]:
        turns: dict[int, Turn] = {}
        for name in self.env.agents:
            turns |= self._turn(name, observations[name], infos.get(name, {}))
        return turns


class TurnTextEnv(ZooTextEnv):
    """A step is one agent's reply."""

    def _begin(self, seed: int) -> dict[int, Turn]:
        self.env.reset(seed=seed)
        return self._next_turn()

    def _play(self, actions: dict[Any, str]) -> tuple[dict[int, Turn], Mapping[Any, float], list[Info]]:
        [(mover, action)] = actions.items()
        self.env.step(action)
        rewards, info = dict(self.env.rewards), self.env.infos.get(mover, {})
        return self._next_turn(), rewards, [info]

    def _next_turn(self) -> dict[int, Turn]:
        """See out the agents that have finished, up to the next one that must reply."""
        while self.env.agents:
            observation, _, terminated, truncated, info = self.env.last()
            if not (terminated or truncated):
                return self._turn(self.env.agent_selection, observation, info)
            if not terminated and observation is not None:
                self._truncated |= self._turn(self.env.agent_selection, observation, info, answered=False)
            self.env.step(None)
        return {}
