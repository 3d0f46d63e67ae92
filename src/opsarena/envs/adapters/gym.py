"""The adapter for Gymnasium's environments."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from opsarena.envs.adapters.base import Frames, costs_in, wrapped
from opsarena.envs.adapters.settings import AdapterSettings
from opsarena.envs.spaces import Codec, Spaces
from opsarena.errors import UsageError
from opsarena.imports import user_module
from opsarena.types import Floats

Outcome = tuple[Any, Any, float, bool, bool, Mapping[str, Any]]
"""What Gymnasium's `step` returns, with the mask after the observation."""


class GymAdapter:
    running = False

    def __init__(self, env: gymnasium.Env, settings: AdapterSettings) -> None:
        self.env = wrapped(env, settings)
        self.spaces = Spaces({"agent": Codec(self.env.observation_space, self.env.action_space)})
        self.time_limit = self.env.spec and self.env.spec.max_episode_steps
        has_masks = self.env.has_wrapper_attr("action_masks")
        self._action_masks = self.env.get_wrapper_attr("action_masks") if has_masks else None

    def moves(self, actions: Floats) -> Sequence[Any]:
        return self.spaces.codecs[0].decode_all(actions[:, 0])

    def reset(self, seed: int) -> Outcome:
        observation, info = self.env.reset(seed=seed)
        return self._outcome(observation, 0.0, False, False, info)

    def step(self, move: Any) -> Outcome:
        return self._outcome(*self.env.step(move))

    def frames(self, outcomes: Sequence[Outcome]) -> Frames:
        observations, masks, rewards, terminated, truncated, infos = zip(*outcomes, strict=True)
        ended, cut = np.array(terminated, dtype=np.bool_)[:, None], np.array(truncated, dtype=np.bool_)[:, None]
        texts = np.empty(len(outcomes), dtype=object)
        if self.spaces.texts:
            texts = np.fromiter(([self.spaces.texts_in(0, seen)] for seen in observations), dtype=object)
        return Frames(
            features=self.spaces.codecs[0].all_features(observations)[:, None],
            mask=self.spaces.codecs[0].all_masks(masks)[:, None],
            active=~(ended | cut),
            rewards=np.array(rewards)[:, None],
            truncated=cut & ~ended,
            scores=np.array([info.get("score") for info in infos], dtype=float),
            costs=np.array([info and costs_in(info) for info in infos]),
            texts=texts,
        )

    def close(self) -> None:
        self.env.close()

    def _outcome(self, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Any) -> Outcome:
        self.running = not (terminated or truncated)
        if self._action_masks:
            mask = None if terminated else self._action_masks()  # it need not work once the episode is over
        else:
            mask = self.spaces.offered_mask(0, observation, info)
        return observation, mask, float(reward), terminated, truncated, info


def make_gym(settings: AdapterSettings) -> gymnasium.Env:
    """`id` is a registered id, `module:id` if a module registers it, or `module:Class`."""
    module, _, name = settings.id.rpartition(":")
    target: Any = settings.id
    if module and callable(creator := getattr(user_module(module), name, None)):
        target = gymnasium.envs.registration.EnvSpec(name, entry_point=creator)
    try:
        return gymnasium.make(target, max_episode_steps=settings.max_episode_steps, **settings.kwargs)
    except (gymnasium.error.Error, TypeError) as error:
        raise UsageError(f"Cannot make env.id={settings.id}: {error}") from error
