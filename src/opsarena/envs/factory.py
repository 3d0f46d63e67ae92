"""From settings to a batch of environments."""

from dataclasses import asdict, replace

from opsarena.envs.adapters.batch import ForeignBatch
from opsarena.envs.adapters.text import SpacesText
from opsarena.envs.batch import BatchEnv
from opsarena.envs.curriculum import Curriculum
from opsarena.envs.registry import simulator_class
from opsarena.envs.settings import EnvSettings, ForeignSettings
from opsarena.envs.simulator import Simulator
from opsarena.envs.spaces import Spaces
from opsarena.files import anchored, read_yaml
from opsarena.types import Floats, TextView


def make_env(settings: EnvSettings, size: int) -> BatchEnv:
    if isinstance(settings, ForeignSettings):
        return ForeignBatch(settings, size)
    return simulator_class(settings.name)(settings.task, size, settings.scenario)


def make_curriculum(settings: EnvSettings, env: BatchEnv) -> Curriculum | None:
    if isinstance(settings, ForeignSettings) or not settings.curriculum.enabled:
        return None
    assert isinstance(env, Simulator)
    changes = {key: value for key, value in asdict(settings.curriculum).items() if value is not None}
    del changes["enabled"]
    return replace(env.curriculum(), **changes)


def make_text_view(settings: EnvSettings, spaces: Spaces) -> TextView:
    """Needs no foreign environment, so a saved policy can do without the user's code."""
    if isinstance(settings, ForeignSettings):
        return SpacesText(spaces, settings.id, settings.text)
    return simulator_class(settings.name)(settings.task, 1, settings.scenario).text_view()


def make_noop(settings: EnvSettings, spaces: Spaces) -> Floats | None:
    """The flat no-op, which also needs no foreign environment."""
    if isinstance(settings, ForeignSettings):
        return None if settings.noop_action is None else spaces.encode(0, settings.noop_action)
    return simulator_class(settings.name).noop


def with_files_read(settings: EnvSettings) -> EnvSettings:
    """Move what the user's YAML file says into the settings, and make any other paths absolute."""
    if isinstance(settings, ForeignSettings):
        text = read_yaml(settings.text_file) if settings.text_file else {}
        return replace(settings, text=text | settings.text, text_file=None)
    scenario = (read_yaml(settings.scenario_file) if settings.scenario_file else {}) | settings.scenario
    for name in next(iter(simulator_class(settings.name).tasks.values())).paths:
        if isinstance(scenario.get(name), str):
            scenario[name] = anchored(scenario[name])
    return replace(settings, scenario=scenario, scenario_file=None)
