"""The `env` section of a config, for text tasks."""

from dataclasses import field
from typing import Annotated, Any

from opsarena.settings import Count, Positive, one_of, settings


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
class PromptsSettings(TextSettings):
    name: Annotated[str, one_of("prompts")] = "prompts"
    data: str  # a file, a folder or a Hub id
    prompt_column: str = "prompt"
    rewards: list[str]  # built-in names, or module:function
    reward_weights: list[float] | None = None
    tools: list[str] = field(default_factory=list)  # module:function
    tool_timeout: Positive = 30.0  # seconds


@settings
class GameSettings(TextSettings):
    name: Annotated[str, one_of("textarena", "gem", "reasoning_gym")]
    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
