"""A Gymnasium environment as a game."""

from collections.abc import Mapping
from typing import Any

import gymnasium

from opsarena.envs.foreign.game import Frame, costs_in, wrapped
from opsarena.envs.settings import ForeignSettings
from opsarena.envs.spaces import Codec, Spaces
from opsarena.errors import UsageError
from opsarena.imports import user_module
from opsarena.types import Floats


class GymGame:
    def __init__(self, env: gymnasium.Env, settings: ForeignSettings) -> None:
        self.env = wrapped(env, settings)
        self.spaces = Spaces({"agent": Codec(self.env.observation_space, self.env.action_space)})
        self.time_limit = self.env.spec and self.env.spec.max_episode_steps
        has_masks = self.env.has_wrapper_attr("action_masks")
        self._action_masks = self.env.get_wrapper_attr("action_masks") if has_masks else None

    def reset(self, seed: int) -> Frame:
        observation, info = self.env.reset(seed=seed)
        return self._frame(observation, 0.0, False, False, info)

    def step(self, actions: Floats) -> Frame:
        return self._frame(*self.env.step(self.spaces.decode(0, actions[0])))

    def close(self) -> None:
        self.env.close()

    def _frame(
        self, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Mapping[str, Any]
    ) -> Frame:
        spaces = self.spaces
        if terminated and self._action_masks:  # it need not work once the episode is over
            mask = None
        else:
            mask = self._action_masks() if self._action_masks else spaces.offered_mask(0, observation, info)
        return Frame(
            features=[spaces.features(0, observation)],
            mask=[spaces.mask(0, mask)],
            active=[not (terminated or truncated)],
            rewards=[float(reward)],
            truncated=[bool(truncated and not terminated)],
            costs=costs_in(info),
            score=info.get("score"),
        )


def make_gym(settings: ForeignSettings) -> gymnasium.Env:
    """`id` is a registered id, `module:id` if a module registers it, or `module:Class`."""
    module, _, name = settings.id.rpartition(":")
    target: Any = settings.id
    if module and callable(creator := getattr(user_module(module), name, None)):
        target = gymnasium.envs.registration.EnvSpec(name, entry_point=creator)
    try:
        return gymnasium.make(target, max_episode_steps=settings.max_episode_steps, **settings.kwargs)
    except (gymnasium.error.Error, TypeError) as error:
        raise UsageError(f"Cannot make env.id={settings.id}: {error}") from error
