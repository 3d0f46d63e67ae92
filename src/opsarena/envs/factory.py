"""From settings to a batch of environments."""

from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from types import ModuleType

from opsarena.envs.adapters.batch import AdapterBatch
from opsarena.envs.adapters.text import SpacesText
from opsarena.envs.adapters.text_actions import has_text_actions, open_text_env
from opsarena.envs.batch import BatchEnv
from opsarena.envs.settings import AdapterSettings, EnvSettings, RemoteSettings, SimulatorSettings
from opsarena.envs.spaces import Spaces
from opsarena.envs.text.batch import AnyBatch, TextBatch
from opsarena.envs.text.settings import GameSettings, PromptsSettings
from opsarena.files import anchored, read_yaml
from opsarena.imports import require_extra
from opsarena.simulators.base import Simulator
from opsarena.simulators.curriculum import Curriculum
from opsarena.simulators.registry import simulator_class
from opsarena.types import Floats, TextView


def takes_text(settings: EnvSettings) -> bool:
    """Whether replies reach the environment as they were written. An adapted one is opened to find out."""
    if isinstance(settings, RemoteSettings):
        return _remote_text().takes_text(settings)
    if isinstance(settings, AdapterSettings):
        return has_text_actions(settings)
    return not isinstance(settings, SimulatorSettings)


def env_label(settings: EnvSettings) -> str:
    if isinstance(settings, PromptsSettings):
        from opsarena.envs.text.prompts import label

        return label(settings)
    if isinstance(settings, SimulatorSettings):
        return f"{settings.name} {settings.task}"
    return f"{settings.name} {settings.id}" if isinstance(settings, GameSettings) else settings.id


def make_env(settings: EnvSettings, size: int) -> AnyBatch:
    return _make_text_env(settings, size) if takes_text(settings) else make_array_env(settings, size)


def _make_text_env(settings: EnvSettings, size: int) -> TextBatch:
    """The imports are made here, since each kind needs packages that the others do not."""
    if isinstance(settings, PromptsSettings):
        from opsarena.envs.text.prompts import PromptsBatch

        return PromptsBatch(settings, size)
    if isinstance(settings, GameSettings):
        from opsarena.envs.text.games import make_games

        return make_games(settings, size, env_label(settings))
    from opsarena.envs.text.episodes import EpisodeBatch

    assert isinstance(settings, AdapterSettings)
    open_env = _remote_text().RemoteTextEnv if isinstance(settings, RemoteSettings) else open_text_env
    return EpisodeBatch(partial(open_env, settings), settings, size, env_label(settings))


def _remote_text() -> ModuleType:
    require_extra("openenv", "openenv")
    return import_module("opsarena.envs.adapters.remote_text")


def make_array_env(settings: EnvSettings, size: int) -> BatchEnv:
    """For settings that are known not to take text."""
    if isinstance(settings, AdapterSettings):
        return AdapterBatch(settings, size)
    assert isinstance(settings, SimulatorSettings)
    return simulator_class(settings.name)(settings.task, size, settings.scenario)


def make_curriculum(settings: EnvSettings, env: AnyBatch) -> Curriculum | None:
    if not (isinstance(settings, SimulatorSettings) and settings.curriculum.enabled):
        return None
    simulator = env.unwrapped
    assert isinstance(simulator, Simulator)
    changes = {key: value for key, value in asdict(settings.curriculum).items() if value is not None}
    del changes["enabled"]
    return replace(simulator.curriculum(), **changes)


def make_text_view(settings: EnvSettings, spaces: Spaces) -> TextView:
    """Needs no adapted environment, so a saved policy can do without the user's code."""
    if isinstance(settings, AdapterSettings):
        return SpacesText(spaces, settings.id, settings.text)
    assert isinstance(settings, SimulatorSettings)
    return simulator_class(settings.name)(settings.task, 1, settings.scenario).text_view()


def make_noop(settings: EnvSettings, spaces: Spaces) -> Floats | None:
    """The flat no-op, which also needs no adapted environment."""
    if isinstance(settings, AdapterSettings):
        return None if settings.noop_action is None else spaces.encode(0, settings.noop_action)
    return simulator_class(settings.name).noop if isinstance(settings, SimulatorSettings) else None


def for_a_language_model(settings: EnvSettings) -> EnvSettings:
    """For a new run: the model writes a server's optional strings, and says its choices in the server's words."""
    if not isinstance(settings, RemoteSettings):
        return settings
    return _remote_text().with_choice_words(_remote_text().with_strings_written(settings))


def why_text(settings: EnvSettings) -> str:
    """Why a network cannot play a text task, where there is more to say than that."""
    return _remote_text().why_text(settings) if isinstance(settings, RemoteSettings) else ""


def with_files_read(settings: EnvSettings) -> EnvSettings:
    """Move what the user's YAML file says into the settings, and make any other paths absolute."""
    if isinstance(settings, PromptsSettings):
        from opsarena.envs.text.prompts import with_paths_anchored

        return with_paths_anchored(settings)
    if not isinstance(settings, SimulatorSettings) and settings.reply.json_schema is not None:
        from opsarena.envs.text.constraints import schema_read

        settings = replace(settings, reply=replace(settings.reply, json_schema=schema_read(settings.reply.json_schema)))
    if isinstance(settings, GameSettings):
        return settings
    if isinstance(settings, AdapterSettings):
        text = read_yaml(settings.text_file) if settings.text_file else {}
        return replace(settings, text=text | settings.text, text_file=None)
    scenario = (read_yaml(settings.scenario_file) if settings.scenario_file else {}) | settings.scenario
    for name in next(iter(simulator_class(settings.name).tasks.values())).paths:
        if isinstance(scenario.get(name), str):
            scenario[name] = anchored(scenario[name])
    return replace(settings, scenario=scenario, scenario_file=None)
