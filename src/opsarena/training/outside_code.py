"""A saved run may name code to import, or a server to call. Those are used only with the user's say-so."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from opsarena.endpoint import EndpointSettings
from opsarena.envs.settings import AdapterSettings, EnvSettings, RemoteSettings
from opsarena.envs.text.settings import GameSettings, PromptsSettings
from opsarena.errors import UsageError
from opsarena.evaluation.settings import EvalSettings

_PETTINGZOO_GAME = re.compile(r"pettingzoo\.(classic|butterfly|sisl|atari)\.\w+_v\d+")
_GYMNASIUM_WRAPPER = re.compile(r"gymnasium\.wrappers:(?!Record)[A-Z]\w+")  # the recorders write files
_GEM_GAME = re.compile(r"game:[\w-]+")  # GEM's other tasks fetch data, or run what the model writes
# reasoning-gym's scorers for these pass a reply to `eval` or to SymPy's parser, and a run can dictate its replies.
RUNS_REPLIES = (
    "binary_matrix",
    "composite",
    "countdown",
    "intermediate_integration",
    "n_queens",
    "polynomial_multiplication",
    "puzzle24",
    "simple_integration",
    "spiral_matrix",
    "string_insertion",
)

Named = Iterator[tuple[tuple[str, ...], Any]]  # a key, in its parts, and its value


def require_trust(env: EnvSettings, evaluation: EvalSettings, given: Collection[str], teacher: str = "") -> None:
    """Refuse outside code or a server, unless its key or a section above it is among those `given` on the command line.

    `teacher` is `algo.teacher`, for a command that may use it.
    """
    named = [(("env", *key), value) for key, value in _named_by_env(env)]
    named += [(("eval", "baselines", name), reference) for name, reference in evaluation.baselines.items()]
    for name, endpoint in evaluation.endpoints.items():
        named += _named_by_endpoint(endpoint, "eval", "endpoints", name)
    if ":" in teacher and not teacher.startswith(("hf://", "/")):
        named.append((("algo", "teacher"), teacher))
    trusted = {tuple(key.split(".")) for key in given}
    for key, value in named:
        if not any(key[: len(section)] == section for section in trusted):
            raise UsageError(
                f"The run names code or a server outside opsarena: {'.'.join(key)}={value}. If you trust it, pass "
                "that on the command line yourself, or trust_code=true."
            )


def _named_by_env(env: EnvSettings) -> Named:
    if parser := getattr(env, "parser", None):
        yield ("parser",), parser
    if (opponent := getattr(env, "opponent", None)) and ":" in opponent:
        yield ("opponent",), opponent
    if isinstance(env, RemoteSettings):
        yield ("url",), env.url  # its id is a mere label
    elif isinstance(env, AdapterSettings | GameSettings) and _runs_code(env.name, env.id):
        yield ("id",), env.id
    if isinstance(env, AdapterSettings):
        names = [str(name) for entry in env.wrappers for name in (entry if isinstance(entry, dict) else [entry])]
        if not all(map(_GYMNASIUM_WRAPPER.fullmatch, names)):
            yield ("wrappers",), _as_typed(names)
    if isinstance(env, PromptsSettings):
        if any(":" in reward for reward in env.rewards):
            yield ("rewards",), _as_typed(env.rewards)
        if env.tools:
            yield ("tools",), _as_typed(env.tools)
        if "://" in env.data:
            yield ("data",), env.data
        if env.judge.url:
            yield from _named_by_endpoint(env.judge, "judge")


def _runs_code(kind: str, env_id: str) -> bool:
    if kind == "pettingzoo":
        return not _PETTINGZOO_GAME.fullmatch(env_id)
    if kind == "reasoning_gym":
        return env_id in RUNS_REPLIES
    return not _GEM_GAME.fullmatch(env_id) if kind == "gem" else ":" in env_id


def _named_by_endpoint(endpoint: Any, *section: str) -> Named:
    """The variable counts too: a run could name any of the user's secrets as its key."""
    yield (*section, "url"), endpoint.url
    if endpoint.key_variable != EndpointSettings.key_variable:
        yield (*section, "key_variable"), endpoint.key_variable


def _as_typed(names: list[str]) -> str:
    return f"[{','.join(names)}]"
