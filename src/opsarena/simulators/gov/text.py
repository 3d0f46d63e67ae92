"""An office in words: a line for the day, and one for each service."""

from collections.abc import Sequence

from opsarena.simulators.gov.state import (
    DAYS_SCALE,
    FEW,
    MANY,
    ORDERS,
    OVERVIEW_FEATURES,
    SERVICE_FEATURES,
    SHARED,
    VERBS,
    Overview,
    Seen,
)
from opsarena.simulators.gov.tasks import MOST_SERVICES
from opsarena.types import Floats

Levels = Sequence[tuple[float, str]]  # each word applies below its limit

ANY = float("inf")
TIMES: Levels = ((6.5, "last days"), (15.5, "late"), (ANY, "early"))  # by days left
QUEUES: Levels = ((1.01, "quiet"), (2.5, "busy"), (5, "crowded"), (ANY, "swamped"))  # by cases per officer
BLOCKS: Levels = ((0.5, ""), (2.5, "few blocked"), (4.5, "several blocked"), (ANY, "many blocked"))
RISKS: Levels = ((11.5, "some risk"), (ANY, "danger"))  # by the stages that an escalation would take over
LAGGING = 0.5


class GovText:
    def __init__(self, names: Sequence[str]) -> None:
        # A service's name cannot begin with a bracket, so these cannot clash with one.
        self.names = [*names, *(f"(none {slot + 1})" for slot in range(len(names), MOST_SERVICES))]

    def instruction(self, agent: int) -> str:
        return "Run a district office: finish cases on time, and treat the services fairly."

    def describe(self, features: Floats, agent: int, *texts: str) -> str:
        order = ORDERS[features[Overview.URGENT_FIRST : Overview.CLEARANCE + 1].argmax()]
        time = _level(features[Overview.DAYS_LEFT] * DAYS_SCALE, TIMES)
        heading = f"{time}, {order} order, {round(features[Overview.ESCALATIONS_LEFT] * MANY)} escalations"
        slots = features[OVERVIEW_FEATURES:].reshape(-1, SERVICE_FEATURES)
        lines = [_line(seen, name) for seen, name in zip(slots, self.names, strict=True) if seen[Seen.PRESENT]]
        return "\n".join([heading, *lines])

    def replies(self, agent: int) -> Sequence[Sequence[str]]:
        choices = [*SHARED, *(f"{name} {verb}" for name in self.names for verb in VERBS)]
        return [[f"Action: {choice}" for choice in choices]]


def _level(value: float, levels: Levels) -> str:
    return next(word for limit, word in levels if value < limit)


def _line(seen: Floats, name: str) -> str:
    """The name comes last: a causal model can then read all of the line at that token."""
    words = {
        _level(seen[Seen.READY] * MANY / (seen[Seen.STAFF] * FEW), QUEUES): True,
        "idle": seen[Seen.SPARE],
        _level(seen[Seen.BLOCKED] * FEW, BLOCKS): seen[Seen.BLOCKED],
        _level(seen[Seen.RESCUABLE_STAGES] * MANY, RISKS): seen[Seen.RESCUABLE],
        "urgent": seen[Seen.URGENT],
        "lagging": seen[Seen.LAG] > LAGGING,
        "surge": seen[Seen.SURGE],
        "absence": seen[Seen.ABSENCE],
        "rejections": seen[Seen.REJECTIONS],
        "delay": seen[Seen.DELAY],
        "tightened": seen[Seen.TIGHTENING],
    }
    return f"{', '.join(word for word, applies in words.items() if applies)}: {name}"
