"""The baselines in a table, the user's own among them."""

import inspect
from typing import Any

import numpy as np

from opsarena.envs.baselines import baselines_of
from opsarena.envs.batch import BatchEnv, Player
from opsarena.envs.spaces import MASK_KEY
from opsarena.envs.text.batch import AnyBatch, TextBatch
from opsarena.envs.text.players import user_text_player
from opsarena.errors import UsageError
from opsarena.evaluation.episodes import AnyPlayer
from opsarena.evaluation.settings import EvalSettings
from opsarena.imports import user_object
from opsarena.simulators.base import Simulator
from opsarena.types import Floats, Observation, Rule

RESERVED = ("trained", "untrained", "warm_start", "planner", "oracle")
OFFERED = ("mask", "info", "agent")


def table_baselines(env: AnyBatch, settings: EvalSettings) -> dict[str, AnyPlayer]:
    """All but the endpoints, whose names are checked here too."""
    players: dict[str, AnyPlayer] = dict(env.baselines() if isinstance(env, TextBatch) else baselines_of(env))
    if settings.planner:
        if not isinstance(env, Simulator):
            raise UsageError("eval.planner needs one of the simulators. Set eval.planner=false.")
        players[env.planner.name] = env.planner
    for name, reference in settings.baselines.items():
        _require_free("baselines", name, players)
        if isinstance(env, TextBatch):
            players[name] = user_text_player(user_object(reference))
        else:
            players[name] = user_player(reference)
    for name in settings.endpoints:
        _require_free("endpoints", name, players)
    return players


def _require_free(section: str, name: str, players: dict[str, AnyPlayer]) -> None:
    if name in players or name in RESERVED:
        raise UsageError(f"eval.{section}.{name}: that name is taken. Choose another.")


def user_player(reference: str) -> Player:
    """`function(observation) -> action`, in the environment's own spaces.

    It is also given whichever of `mask`, `info` and `agent` it has parameters for.
    """
    function = user_object(reference)
    try:
        signature = inspect.signature(function)
        wanted = [name for name in list(signature.parameters)[1:] if name in OFFERED]
        signature.bind(None, **dict.fromkeys(wanted))
    except TypeError as error:
        raise UsageError(
            f"{reference} must be a function of the observation and, if it likes, of mask, info or agent: {error}."
        ) from error

    def player(env: BatchEnv, rng: np.random.Generator) -> Rule:
        def rule(observation: Observation) -> Floats:
            actions = np.zeros((*observation.active.shape, env.spec.action_size), dtype=np.float32)
            for row, agent in zip(*np.nonzero(observation.active), strict=True):
                features, texts = observation.features[row, agent], observation.texts_of(row, agent)
                seen, mask = env.spaces.native(agent, features, observation.mask[row, agent], texts)
                offered: dict[str, Any] = {
                    "mask": mask,
                    "info": {MASK_KEY: mask},
                    "agent": env.spec.agents[agent],
                }
                actions[row, agent] = env.spaces.encode(agent, function(seen, **{key: offered[key] for key in wanted}))
            return actions

        return rule

    return player
