"""The `env` section of a config, for a simulator."""

from dataclasses import field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from opsarena.envs.settings import EnvSettings
from opsarena.files import anchored, read_yaml
from opsarena.parts import Named, located
from opsarena.settings import Count, Share, settings
from opsarena.simulators.registry import TARGETS

if TYPE_CHECKING:
    from opsarena.envs.spaces import Spaces
    from opsarena.simulators.base import Simulator
    from opsarena.types import Floats, TextView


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
class SimulatorSettings(EnvSettings):
    built_in: ClassVar = TARGETS
    kind: ClassVar = "simulator"

    name: str | None = None  # None follows `_target_`
    task: str | None = None  # None is the middle one
    scenario: dict[str, Any] = field(default_factory=dict)  # parameters that replace the task's
    scenario_file: str | None = None  # more of them, in YAML
    curriculum: CurriculumSettings = field(default_factory=CurriculumSettings)
    parser: str | None = None  # module:function, which reads an action from a free-text reply

    def __post_init__(self) -> None:
        self.name = self.named(self.name)

    @property
    def simulator(self) -> "type[Simulator]":
        from opsarena.simulators.base import Simulator

        return located("env", self._target_, Simulator)

    @property
    def label(self) -> str:
        return f"{self.name} {self.task}"

    @property
    def at_once(self) -> int:
        return 1000

    def takes_text(self) -> bool:
        return False

    def make(self, size: int) -> "Simulator":
        return self.constructor("env", self.simulator)(self.task, size, self.scenario)

    def make_arrays(self, size: int) -> "Simulator":
        return self.make(size)

    def text_view(self, spaces: "Spaces") -> "TextView":
        return self.make(1).text_view()

    def noop(self, spaces: "Spaces") -> "Floats | None":
        return self.simulator.noop

    def self_contained(self) -> Self:
        scenario = (read_yaml(self.scenario_file) if self.scenario_file else {}) | self.scenario
        for name in next(iter(self.simulator.tasks.values())).paths:
            if isinstance(scenario.get(name), str):
                scenario[name] = anchored(scenario[name])
        return replace(self, task=self.task or self.simulator.middle_task(), scenario=scenario, scenario_file=None)

    def outside_code(self) -> Named:
        yield from super().outside_code()
        if self.parser:
            yield ("parser",), self.parser
