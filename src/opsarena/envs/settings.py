"""The `env` section of a config."""

from dataclasses import field
from typing import Annotated, Any

from opsarena.envs.text.settings import GameSettings, PromptsSettings, TextSettings
from opsarena.settings import Count, Natural, Positive, Share, Url, one_of, settings


@settings
class CurriculumSettings:
    """What is left as None keeps the simulator's own value."""

    enabled: bool = True
    metric: str | None = None
    promote_at: float | None = None
    demote_below: float | None = None
    window: Count | None = None
    deadlines: list[Share] | None = None


@settings
class SimulatorSettings:
    name: str
    task: str
    scenario: dict[str, Any] = field(default_factory=dict)  # figures that replace the task's
    scenario_file: str | None = None  # more of them, in YAML
    curriculum: CurriculumSettings = field(default_factory=CurriculumSettings)
    parser: str | None = None  # module:function, which reads an action from a free-text reply


@settings
class AdapterSettings(TextSettings):
    """Those of `TextSettings` apply where the actions are text."""

    name: Annotated[str, one_of("gym", "pettingzoo")] = "gym"
    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: list[Any] = field(default_factory=list)  # "module:Class", or {"module:Class": {arguments}}
    noop_action: Any = None
    max_episode_steps: Count | None = None
    workers: Natural = 0  # subprocesses; 0 steps the environments in this process
    vectorised: bool = False  # train on the environment's own `VectorEnv`
    text: dict[str, Any] = field(default_factory=dict)  # words for a language model; see `Wording`
    text_file: str | None = None  # more of them, in YAML
    parser: str | None = None  # module:function, which reads an action from a free-text reply


@settings
class RemoteSettings(AdapterSettings):
    """`kwargs` go to the server with each reset."""

    name: Annotated[str, one_of("openenv")] = "openenv"
    id: str = "OpenEnv"  # only a label
    url: Url
    sessions: Count = 8  # the most episodes that validation or a test plays at once
    timeout: Positive = 60.0  # seconds, for each reply
    observed: list[str] | None = None  # the fields of an observation that a policy sees; None chooses
    choices: dict[str, Any] = field(default_factory=dict)  # a list of values, for a field whose schema gives none
    fixed: dict[str, Any] = field(default_factory=dict)  # the value of an action's field that the policy does not set
    as_text: bool = False  # play it as a conversation, even if arrays could


EnvSettings = SimulatorSettings | AdapterSettings | RemoteSettings | PromptsSettings | GameSettings
