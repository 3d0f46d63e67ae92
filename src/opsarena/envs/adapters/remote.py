"""A session on an OpenEnv server, as a Gymnasium environment whose spaces come from the server's schema."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import gymnasium
import numpy as np
import requests
from gymnasium.spaces import Text
from openenv.core.generic_client import GenericEnvClient
from websockets.exceptions import ConnectionClosed

from opsarena.envs.adapters.schema import Schema, Shape, Unsupported, one_of, record, resolved, shape_of
from opsarena.envs.settings import RemoteSettings
from opsarena.envs.spaces import MASK_KEY
from opsarena.errors import UsageError, unknown

log = logging.getLogger(__name__)

TO_INFO = (MASK_KEY, "cost", "costs", "score")
NOT_OBSERVED = (*TO_INFO, "done", "reward", "metadata", "truncated", "legal_actions")
TRIES_FOR_A_SESSION, PAUSE = 10, 0.2  # a server takes a moment to free one that has just been closed


class _Client(GenericEnvClient):
    async def _ensure_connected(self) -> None:
        """OpenEnv would reconnect without a word, and the episode would go on in a new environment."""


class RemoteEnv(gymnasium.Env):
    def __init__(self, settings: RemoteSettings) -> None:
        self.settings = settings
        schemas = self._schemas()
        self._client = _Client(settings.url, message_timeout_s=settings.timeout).sync()
        try:
            first = self._open_session()
            if first != self._begin(0).observation:
                _warn_of_seeds(settings.url)
            self._observed = self._observation_shape(schemas["observation"], first)
            self._action = self._action_shape(schemas["action"])
        except BaseException:
            self.close()
            raise
        self.observation_space, self.action_space = self._observed.space, self._action.space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._seen(self._begin(seed).observation)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self._ask(lambda: self._client.step(self._action.write(action)))
        truncated = result.done and bool(result.observation.get("truncated"))
        observation, info = self._seen(result.observation)
        return observation, float(result.reward or 0), result.done and not truncated, truncated, info

    def close(self) -> None:
        with suppress(OSError, ConnectionClosed):
            self._client.close()

    def _schemas(self) -> dict[str, Schema]:
        try:
            reply = requests.get(f"{self.settings.url}/schema", timeout=self.settings.timeout)
            reply.raise_for_status()
            return {part: reply.json()[part] for part in ("action", "observation")}
        except (requests.RequestException, KeyError, TypeError) as error:
            raise UsageError(
                f"No OpenEnv server answers at {self.settings.url} ({type(error).__name__}). Start it, or fix env.url."
            ) from error

    def _open_session(self) -> dict[str, Any]:
        """Returns a first observation."""
        for _ in range(TRIES_FOR_A_SESSION):
            try:
                self._ask(self._client.connect)
                return self._begin(0).observation
            except UsageError as error:
                if "CAPACITY_REACHED" not in str(error):
                    raise
                self._client.disconnect()
                time.sleep(PAUSE)
        raise UsageError(
            f"{self.settings.url} has no session free. Training holds algo.envs of them, and validation up to "
            "env.sessions more. Lower those, set eval.every=0, or raise the server's max_concurrent_envs."
        )

    def _begin(self, seed: int | None) -> Any:
        return self._ask(lambda: self._client.reset(seed=seed, **self.settings.kwargs))

    def _ask(self, request: Callable[[], Any]) -> Any:
        try:
            return request()
        except (OSError, ConnectionClosed) as error:  # a time-out is an OSError
            raise UsageError(
                f"The connection to {self.settings.url} was lost ({type(error).__name__}). No episode in progress "
                "is scored. Bring the server back, or raise env.timeout if it is slow."
            ) from error
        except RuntimeError as error:
            raise UsageError(f"{self.settings.url} refused a request. {str(error).splitlines()[0]}") from error

    def _seen(self, fields: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        info = {name: fields[name] for name in TO_INFO if fields.get(name) is not None}
        if (legal := fields.get("legal_actions")) and self._listed:
            info[MASK_KEY] = np.array([value in legal for value in self._listed])
        try:
            return self._observed.read(fields), info
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"{self.settings.url} sent an observation of another form than its first ({error}). "
                "Name the fields whose form is fixed, with env.observed=[...]."
            ) from error

    def _observation_shape(self, schema: Schema, sample: dict[str, Any]) -> Shape:
        """Unless told: a field called `observation`; or else the numbers and categories; or else the texts."""
        fields, named = schema["properties"], self.settings.observed
        for name in set(named or []) - fields.keys():
            raise unknown("field in env.observed", name, fields)
        offered = ["observation"] if "observation" in fields else [name for name in fields if name not in NOT_OBSERVED]
        shapes = {}
        for name in named or offered:
            try:
                if sample.get(name) is None:
                    raise Unsupported("it is empty in the first observation")
                shapes[name] = shape_of(fields[name], schema, sample[name])
            except Unsupported as error:
                if named:
                    raise UsageError(f"env.observed: '{name}' cannot be observed, as {error}.") from error
        if not named:
            shapes = {name: shape for name, shape in shapes.items() if not isinstance(shape.space, Text)} or shapes
            if left_out := [name for name in offered if name not in shapes]:
                _warn_of_fields(self.settings.url, ", ".join(left_out))
        if not shapes:
            raise UsageError(f"No field of the observations from {self.settings.url} has a form that can be observed.")
        return _fields(shapes)

    def _action_shape(self, schema: Schema) -> Shape:
        """A field that cannot be played is left to its default, if it has one."""
        fields, choices = schema["properties"], self.settings.choices
        for name, values in choices.items():
            if name not in fields:
                raise unknown("field in env.choices", name, fields)
            if not (isinstance(values, list) and values):
                raise UsageError(f"env.choices.{name} must be a list of values, such as [0,1,2].")
        required, shapes = schema.get("required", []), {}
        for name, field in fields.items():
            shape = one_of(choices[name]) if name in choices else _playable(field, schema)
            if shape:
                shapes[name] = shape
            elif name in required:
                raise UsageError(f"The schema does not list the action's '{name}'. Give env.choices.{name}=[A,B,...].")
        if not shapes:
            raise UsageError(f"The schema lists no action. Give env.choices.FIELD=[A,B,...] for one of {list(fields)}.")
        action = _fields(shapes)
        [first, *others] = shapes.values()
        one_choice = not others and isinstance(first.space, gymnasium.spaces.Discrete)
        self._listed = list(map(first.write, range(first.space.n))) if one_choice else None  # type: ignore[attr-defined]
        return action


def _playable(field: Schema, root: Schema) -> Shape | None:
    """None for text, for a whole number that has no bounds, and for whatever has no shape."""
    with suppress(Unsupported):
        shape, kind = shape_of(field, root), resolved(field, root).get("type")
        unbounded = kind == "integer" and isinstance(shape.space, gymnasium.spaces.Box)
        return None if unbounded or isinstance(shape.space, Text) else shape
    return None


def _fields(shapes: dict[str, Shape]) -> Shape:
    """A lone field stands for itself, and is not wrapped in a Dict space."""
    if len(shapes) > 1:
        return record(shapes)
    [(name, shape)] = shapes.items()
    return Shape(shape.space, lambda fields: shape.read(fields[name]), lambda value: {name: shape.write(value)})


@cache
def _warn_of_seeds(url: str) -> None:
    log.warning("%s gave two openings for one seed, so policies will not meet the same test episodes.", url)


@cache
def _warn_of_fields(url: str, names: str) -> None:
    log.warning("The policy does not see these fields from %s: %s. Choose with env.observed=[...].", url, names)
