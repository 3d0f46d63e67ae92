"""What the batch needs of one foreign environment, whichever API it has."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from opsarena.envs.settings import ForeignSettings
from opsarena.envs.spaces import Spaces
from opsarena.errors import UsageError
from opsarena.imports import user_object
from opsarena.types import Bools, Floats


class Frame(NamedTuple):
    """An environment after a reset or a step. The first five have an item for each agent."""

    features: list[Floats]
    mask: list[Bools]
    active: list[bool]  # all false once the episode is over
    rewards: list[float]
    truncated: list[bool]
    costs: dict[str, float]
    score: float | None


class Game(Protocol):
    spaces: Spaces
    time_limit: int | None  # the environment's own, if it declares one

    def reset(self, seed: int) -> Frame: ...

    def step(self, actions: Floats) -> Frame: ...

    def close(self) -> None: ...


def costs_in(info: Mapping[str, Any]) -> dict[str, float]:
    costs = {str(name): float(cost) for name, cost in info["costs"].items()} if "costs" in info else {}
    if "cost" in info:
        costs["cost"] = float(info["cost"])
    return costs


def wrapped(env: Any, settings: ForeignSettings) -> Any:
    """`env` inside the user's wrappers, the first one innermost."""
    for entry in settings.wrappers:
        if isinstance(entry, str):
            entry = {entry: {}}
        if not (isinstance(entry, dict) and len(entry) == 1):
            raise UsageError(f"env.wrappers: {entry!r} must be 'module:Class' or {{'module:Class': {{arguments}}}}.")
        [(reference, arguments)] = entry.items()
        try:
            env = user_object(reference)(env, **(arguments or {}))
        except TypeError as error:
            raise UsageError(f"env.wrappers: {reference} cannot be built: {error}") from error
    return env
