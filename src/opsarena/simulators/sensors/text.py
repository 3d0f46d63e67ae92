"""One agent's view in words: a line for each target that it knows of."""

from collections.abc import Sequence

from opsarena.simulators.sensors.state import (
    AGENTS,
    COMMAND,
    HIGH,
    OWN_FEATURES,
    OWNERS,
    TARGET_FEATURES,
    TIME_SCALE,
    Own,
    Seen,
)
from opsarena.simulators.sensors.tasks import KINDS, PRIORITIES
from opsarena.types import Floats

# One token each in common vocabularies, and with nothing to say about the target.
NAMES = ("fox", "owl", "bear", "wolf", "deer", "duck", "fish", "frog")
SENSORS = ("satellite", "drone", "radar", "drone2", "radar2")
CAPABILITIES = ((0.5, "faint"), (0.85, "fair"), (float("inf"), "clear"))
DELAYS = ((1e-3, "locked"), (1.25, "near"), (float("inf"), "far"))
LEAVING_WITHIN = 2.5  # steps


class SensorsText:
    def instruction(self, agent: int) -> str:
        aim = "High priorities are worth most, moving a sensor takes time, and a target needs one sensor."
        if agent == COMMAND:
            return f"You command a team of sensors. {aim} For each sensor, name a target or keep its claim."
        return f"You run a team's {AGENTS[agent]} sensors. {aim} For each of yours, name a target or idle."

    def describe(self, features: Floats, agent: int, *texts: str) -> str:
        own = [index for index in range(len(SENSORS)) if features[Own.CONTROLS + index]]
        if not own:
            return "You have no sensor to task now."
        slots = features[OWN_FEATURES:].reshape(-1, TARGET_FEATURES)
        sensors = ", ".join(f"{'free' if features[Own.FREE + i] else 'busy'} {SENSORS[i]}" for i in own)
        lines = [_line(seen, own, name) for seen, name in zip(slots, NAMES, strict=True) if seen[Seen.PRESENT]]
        return "\n".join([sensors, *(lines or ["No target is in sight."])])

    def replies(self, agent: int) -> Sequence[Sequence[str]]:
        fields = []
        for sensor, owner in zip(SENSORS, OWNERS, strict=True):
            passing = {COMMAND: f" {sensor} keep", owner: f" {sensor} idle"}.get(agent, " -")
            fields.append([passing, *(f" {sensor} {name}" for name in NAMES)])
        return [[f"Action:{words}" for words in fields[0]], *fields[1:]]


def _line(seen: Floats, own: Sequence[int], name: str) -> str:
    """The name comes last: a causal model can then read all of the line at that token."""
    words = {
        PRIORITIES[round(seen[Seen.PRIORITY] * HIGH)]: True,
        "rising": seen[Seen.RISING],
        "coming": seen[Seen.ARRIVES_IN],
        "leaving": seen[Seen.LEAVES_IN] * TIME_SCALE < LEAVING_WITHIN,
        **{f"{sensor}-held": seen[Seen.ON + index] for index, sensor in enumerate(SENSORS)},
        _level(seen[Seen.CAPABILITY], CAPABILITIES): seen[Seen.CAPABILITY],
        "/".join(_level(seen[Seen.DELAY + index] * TIME_SCALE, DELAYS) for index in own): True,
        **{kind: seen[Seen.KIND + index] for index, kind in enumerate(KINDS)},
        name: True,
    }
    return " ".join(word for word, applies in words.items() if applies)


def _level(value: float, levels: Sequence[tuple[float, str]]) -> str:
    return next(word for limit, word in levels if value < limit)
