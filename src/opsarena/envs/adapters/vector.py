"""An environment's own `VectorEnv` as a batch. It is quick, but names no episode by its seed, so it only trains."""

from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from opsarena.envs.adapters.batch import AdapterBatch
from opsarena.envs.adapters.settings import AdapterSettings
from opsarena.envs.batch import BatchEnv
from opsarena.envs.spaces import MASK_KEY, text_table
from opsarena.errors import NotReplayable, UsageError
from opsarena.types import Bools, Floats, Ints, Observation, Step


class VectorBatch(BatchEnv):
    """Gymnasium spends the step after an ending on the reset, so a finished row waits one step for its next episode."""

    def __init__(self, settings: AdapterSettings, size: int) -> None:
        if settings.name != "gym" or settings.wrappers or settings.workers:
            raise UsageError("env.vectorised needs env=gym, with neither env.wrappers nor env.workers.")
        single = AdapterBatch(settings, 1)
        self.settings, self.size, self.spaces, self.noop = settings, size, single.spaces, single.noop
        limit: dict[str, Any] = {"max_episode_steps": settings.max_episode_steps} if settings.max_episode_steps else {}
        try:
            self.envs = gymnasium.make_vec(settings.id, size, "vector_entry_point", **settings.kwargs, **limit)
        except (gymnasium.error.Error, TypeError) as error:
            raise UsageError(
                f"{settings.id} has no vector form of its own ({error}). Leave env.vectorised out."
            ) from error
        if self.envs.metadata.get("autoreset_mode") != AutoresetMode.NEXT_STEP:
            raise UsageError(
                f"env.vectorised needs Gymnasium's next-step autoreset, which {settings.id} does not have."
            )
        self._unmasked = np.ones((size, self.spec.mask_size), dtype=np.bool_)
        self._see(*self.envs.reset(seed=0), np.zeros(size, dtype=np.bool_))

    def _reset(self, rows: Ints, seeds: Ints) -> None:
        if len(rows) == self.size:
            self._see(*self.envs.reset(seed=int(seeds[0])), np.ones(self.size, dtype=np.bool_))

    def _observe(self) -> Observation:
        return Observation(self._features[:, None], self._mask[:, None], self._active[:, None], self._texts)

    def _step(self, actions: Floats, illegal: Bools) -> Step:
        moves = self.spaces.codecs[0].decode_batch(actions[:, 0])
        observations, rewards, terminated, truncated, info = self.envs.step(moves)
        played, done = self._active, terminated | truncated
        self._see(observations, info, ~done)
        costs = {**info.get("costs", {}), **({"cost": info["cost"]} if "cost" in info else {})}
        costs = {name: cost * played for name, cost in costs.items() if not name.startswith("_")}
        if not np.isfinite(np.concatenate([rewards, self._features.ravel(), *costs.values()])).all():
            raise UsageError(f"{self.settings.id} gave a NaN or an infinity. Leave env.vectorised out to see where.")
        return Step((rewards * played)[:, None, None], costs, done, (truncated & ~terminated)[:, None], illegal)

    def _see(self, observations: Any, info: dict[str, Any], active: Bools) -> None:
        codec = self.spaces.codecs[0]
        masks = observations[MASK_KEY] if codec.mask_in_observation else info.get(MASK_KEY)
        if not isinstance(observations, np.ndarray):
            observations = list(iterate(self.envs.observation_space, observations))
        self._features, self._active = codec.all_features(observations), active
        self._texts = text_table([[codec.texts(seen)] for seen in observations]) if codec.has_text else None
        self._mask = self._unmasked if masks is None else codec.all_masks(masks)

    def grade(self, rows: Ints) -> dict[str, Floats]:
        return {}

    def fork(self, rows: Ints) -> Self:
        raise NotReplayable("A vectorised environment cannot be forked.")

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        raise NotReplayable("A vectorised environment cannot be restored.")

    def close(self) -> None:
        self.envs.close()
