"""The adapters for PettingZoo's parallel and turn-based environments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

from opsarena.envs.adapters.base import EnvAdapter, Frames, costs_in, wrapped
from opsarena.envs.adapters.settings import AdapterSettings
from opsarena.envs.spaces import Codec, Spaces
from opsarena.errors import UsageError
from opsarena.imports import user_module, user_object
from opsarena.types import Floats

Outcome = tuple[Any, ...]  # one environment's row of `Frames`


def open_zoo_adapter(settings: AdapterSettings) -> EnvAdapter:
    env = make_zoo(settings)
    return ParallelAdapter(env) if isinstance(env, ParallelEnv) else TurnAdapter(env)


def make_zoo(settings: AdapterSettings) -> Any:
    """`id` is a module with `parallel_env` or else `env`, or `module:callable`."""
    if ":" in settings.id:
        creator = user_object(settings.id)
    else:
        module = user_module(settings.id)
        creator = getattr(module, "parallel_env", None) or getattr(module, "env", None)
        if not callable(creator):
            raise UsageError(f"env.id={settings.id} has no env() or parallel_env(). Name one as module:callable.")
    try:
        env = creator(**settings.kwargs)
    except TypeError as error:
        raise UsageError(f"Cannot make env.id={settings.id}: {error}") from error
    return wrapped(env, settings)


def team_costs(infos: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The sum of the agents' costs."""
    costs: dict[str, float] = {}
    for info in infos:
        for name, cost in costs_in(info).items():
            costs[name] = costs.get(name, 0.0) + cost
    return costs


def team_score(infos: Sequence[Mapping[str, Any]]) -> float | None:
    """The mean of the agents' scores."""
    scores = [info["score"] for info in infos if "score" in info]
    return float(np.mean(scores)) if scores else None


class ZooAdapter:
    """Remembers each agent's last observation, which stands while it waits and after it has left."""

    time_limit: int | None = None
    running = False

    def __init__(self, env: Any) -> None:
        self.env = env
        self.agents = list(env.possible_agents)
        self.spaces = Spaces(
            {str(name): Codec(env.observation_space(name), env.action_space(name)) for name in self.agents}
        )

    def moves(self, actions: Floats) -> Sequence[Floats]:
        return list(actions)

    def frames(self, outcomes: Sequence[Outcome]) -> Frames:
        return Frames.of(outcomes)

    def close(self) -> None:
        self.env.close()

    def _forget(self) -> None:
        spec = self.spaces.spec
        self._features: list[Floats] = [np.zeros(spec.features, dtype=np.float32) for _ in self.agents]
        self._masks = [self.spaces.mask(index, None) for index in range(len(self.agents))]
        self._texts = [("",) * self.spaces.texts] * len(self.agents)
        self._truncated = [False] * len(self.agents)

    def _see(self, name: Any, observation: Any, info: Mapping[str, Any]) -> None:
        index, spaces = self.agents.index(name), self.spaces
        self._features[index] = spaces.features(index, observation)
        self._texts[index] = spaces.texts_in(index, observation)
        self._masks[index] = spaces.mask(index, spaces.offered_mask(index, observation, info))

    def _outcome(self, acting: list[Any], rewards: Mapping[Any, float], infos: list[Mapping[str, Any]]) -> Outcome:
        score = team_score(infos)
        self.running = bool(acting)
        return (
            list(self._features),
            list(self._masks),
            [name in acting for name in self.agents],
            [float(rewards.get(name, 0.0)) for name in self.agents],
            list(self._truncated),
            np.nan if score is None else score,
            team_costs(infos),
            list(self._texts) if self.spaces.texts else None,
        )


class ParallelAdapter(ZooAdapter):
    def reset(self, seed: int) -> Outcome:
        self._forget()
        observations, infos = self.env.reset(seed=seed)
        return self._after(observations, {}, infos)

    def step(self, actions: Floats) -> Outcome:
        moves = {
            name: self.spaces.decode(index, actions[index])
            for index, name in enumerate(self.agents)
            if name in self.env.agents
        }
        observations, rewards, terminated, truncated, infos = self.env.step(moves)
        for name in moves:
            self._truncated[self.agents.index(name)] = bool(truncated[name] and not terminated[name])
        return self._after(observations, rewards, infos)

    def _after(self, observations: Mapping[Any, Any], rewards: Mapping[Any, float], infos: Any) -> Outcome:
        present = [name for name in self.agents if name in observations]
        for name in present:
            self._see(name, observations[name], infos.get(name, {}))
        return self._outcome(self.env.agents, rewards, [infos.get(name, {}) for name in present])


class TurnAdapter(ZooAdapter):
    """A step is one agent's move."""

    def reset(self, seed: int) -> Outcome:
        self._forget()
        self.env.reset(seed=seed)
        return self._next_turn({}, [])

    def step(self, actions: Floats) -> Outcome:
        mover = self.env.agent_selection
        index = self.agents.index(mover)
        self.env.step(self.spaces.decode(index, actions[index]))
        return self._next_turn(dict(self.env.rewards), [self.env.infos.get(mover, {})])

    def _next_turn(self, rewards: Mapping[Any, float], infos: list[Mapping[str, Any]]) -> Outcome:
        """See out the agents that have finished, up to the next one that must move."""
        while self.env.agents:
            name = self.env.agent_selection
            observation, _, terminated, truncated, info = self.env.last()
            if observation is not None:
                self._see(name, observation, info)
            if not (terminated or truncated):
                return self._outcome([name], rewards, infos)
            self._truncated[self.agents.index(name)] = not terminated
            self.env.step(None)
        return self._outcome([], rewards, infos)
