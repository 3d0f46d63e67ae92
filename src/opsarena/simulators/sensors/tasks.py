"""The parameters that define a watch. Time is in steps, and positions lie on a front of length 1."""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from opsarena.settings import NonNegative, Positive, Share
from opsarena.simulators.task import Task

PROPOSERS = ("satellite", "drone", "radar")
KINDS = ("strategic", "kinetic", "airspace")
PRIORITIES = ("none", "low", "medium", "high")
SENSOR_SLOTS, TARGET_SLOTS = 5, 8
MOST_STEPS = 120  # the state logs every step for the grader

Capability = Annotated[float, Field(gt=0, le=1)]


class SensorsTask(Task):
    steps: int = Field(ge=1, le=MOST_STEPS)
    sensors: int = Field(ge=len(PROPOSERS), le=SENSOR_SLOTS)
    targets: int = Field(ge=1, le=TARGET_SLOTS)  # at any one time, those on their way included

    satellite_strategic: Capability = 0.95
    satellite_kinetic: Capability = 0.40
    satellite_airspace: Capability = 0.60
    drone_strategic: Capability = 0.30
    drone_kinetic: Capability = 0.95
    drone_airspace: Capability = 0.50
    radar_strategic: Capability = 0.45
    radar_kinetic: Capability = 0.65
    radar_airspace: Capability = 0.95
    satellite_speed: Positive = 0.6
    drone_speed: Positive = 0.35
    radar_speed: Positive = 1.0
    lock_time: NonNegative = 0.4  # to lock on after arriving, at a capability of 1
    order_delay: Share = 0.8  # of the step is lost by a sensor that its own agent did not task
    failure_chance: Share = 0.0  # each step, that one sensor fails
    repair_chance: Share = 0.3

    shortest_stay: int = Field(default=4, ge=1, le=MOST_STEPS)
    longest_stay: int = Field(default=12, ge=1, le=MOST_STEPS)
    longest_warning: int = Field(default=4, ge=0, le=MOST_STEPS)  # before a target arrives
    high_share: Share = 0.25  # of new targets have priority 3
    medium_share: Share = 0.3
    rising_share: Share = 0.3  # of the targets below priority 3
    rise_chance: Share = 0.3  # each step, that a rising target gains a level

    notice_chance: Share = 0.9  # for each agent, target and step, at a capability of 1
    misreport_chance: Share = 0.2  # that an agent takes a target's priority for one more or one less
    lure_chance: Share = 0.0  # that a new target looks like a priority 3 to every agent, at once
    silence_chance: Share = 0.0  # each step, that one agent cannot propose

    low_worth: NonNegative = 0.5  # of watching a target for a whole step
    medium_worth: NonNegative = 1.0
    high_worth: NonNegative = 2.0
    expert_worth: NonNegative = 3.0  # of a priority 3, to a sensor with at least the expert capability
    expert_capability: Share = 0.85
    team_bonus: NonNegative = 0.25  # the share of all worth that every agent earns as well
    idle_penalty: NonNegative = 2.0
    redundancy_penalty: NonNegative = 1.0
    arbitration_penalty: NonNegative = 1.5

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.shortest_stay > self.longest_stay:
            raise ValueError("shortest_stay is more than longest_stay")
        if self.high_share + self.medium_share > 1 + 1e-6:
            raise ValueError("high_share and medium_share come to more than 1")
        return self

    @classmethod
    def dtype(cls) -> np.dtype:
        """Kernels also get the parameters of each platform as tables."""
        tables = [
            ("capability", np.float32, (len(PROPOSERS), len(KINDS))),
            ("worth", np.float32, (len(PROPOSERS), len(KINDS), len(PRIORITIES))),
            ("speed", np.float32, (len(PROPOSERS),)),
        ]
        return np.dtype([*cls._numeric_fields().items(), *tables], align=True)

    def write(self, record: np.void) -> None:
        super().write(record)
        table = [[getattr(self, f"{agent}_{kind}") for kind in KINDS] for agent in PROPOSERS]
        record["capability"] = table
        record["worth"] = [[self._worths(capability) for capability in row] for row in table]
        record["speed"] = [getattr(self, f"{agent}_speed") for agent in PROPOSERS]

    def _worths(self, capability: float) -> tuple[float, ...]:
        """Of a whole step's watching, for each priority."""
        highest = self.expert_worth if capability >= self.expert_capability else self.high_worth
        return 0.0, self.low_worth, self.medium_worth, highest


TASKS = {
    "easy": SensorsTask(steps=20, sensors=3, targets=3, misreport_chance=0.1),
    "medium": SensorsTask(steps=40, sensors=4, targets=5, misreport_chance=0.2),
    "hard": SensorsTask(steps=60, sensors=5, targets=8, misreport_chance=0.3, failure_chance=0.15),
}
