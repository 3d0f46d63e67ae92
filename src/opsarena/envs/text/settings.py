"""The `env` section of a config, for text tasks."""

from dataclasses import field
from typing import Annotated, Any

from pydantic import Field

from opsarena.settings import Count, Natural, Positive, Url, one_of, settings


@settings
class ReplySettings:
    """At most one of these confines every reply, on turns for which the environment gives no constraint."""

    choices: list[Any] | None = None
    regex: str | None = None
    json_schema: Any = None  # a mapping, JSON text, or a file of either JSON or YAML


@settings
class TextSettings:
    system_prompt: str | None = None
    max_turns: Count | None = None  # an agent's replies in one episode
    reply: ReplySettings = field(default_factory=ReplySettings)


@settings
class ExpectSettings:
    """What the rewards of the same names look for. If one is None, each row has its own, in a column of that name."""

    regex: str | None = None
    json_schema: Any = None  # in any form that `ReplySettings` takes


@settings
class JudgeSettings:
    """The OpenAI-compatible endpoint behind the `judge` reward."""

    url: Url | None = None
    model: str | None = None
    rubric: str = "The reply is correct, and does what was asked."
    key_variable: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "OPENAI_API_KEY"  # its name, never the key
    max_tokens: Count = 1024
    timeout: Positive = 120.0  # seconds
    retries: Natural = 2
    concurrency: Count = 8  # requests at once


@settings
class PromptsSettings(TextSettings):
    name: Annotated[str, one_of("prompts")] = "prompts"
    data: str  # a file, a folder or a Hub id
    subset: str | None = None  # of a Hub dataset that has several
    prompt_column: str = "prompt"
    answer_column: str = "answer"
    rewards: list[str]  # built-in names, or module:function
    reward_weights: list[float] | None = None
    expect: ExpectSettings = field(default_factory=ExpectSettings)
    judge: JudgeSettings = field(default_factory=JudgeSettings)
    tools: list[str] = field(default_factory=list)  # module:function
    tool_timeout: Positive = 30.0  # seconds


@settings
class GameSettings(TextSettings):
    name: Annotated[str, one_of("textarena", "gem", "reasoning_gym")]
    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    opponent: str | None = None  # TextArena's other players: "random", or module:function; None is self-play
    listed_moves_only: bool = False  # confine replies to the moves that a TextArena game lists
