"""A job in words: a line of progress, and a line for each specialist."""

from collections.abc import Sequence

from opsarena.simulators.delegation.state import (
    COMMANDS,
    COUNT_SCALE,
    LATENCY_SCALE,
    MODES,
    PROGRESS_FEATURES,
    SLOT_FEATURES,
    STEPS_SCALE,
    TIME_SCALE,
    VERBS,
    Progress,
    Seen,
)
from opsarena.simulators.delegation.tasks import SLOTS
from opsarena.types import Floats

INFINITY = float("inf")
SIMILARITIES = ((-0.5, "unrelated"), (0.3, "distant"), (1.0, "related"), (INFINITY, "close"))
RESULTS = ((0.55, "poor"), (0.8, "fair"), (INFINITY, "good"))
VAGUE_ABOVE, SLOW_ABOVE = 0.1, 3.75


class DelegationText:
    def __init__(self, specialists: Sequence[str]) -> None:
        # No specialist's name has a '#', so the replies for empty slots are distinct from theirs.
        self.names = [*specialists, *(f"#{slot + 1}" for slot in range(len(specialists), SLOTS))]

    def instruction(self, agent: int) -> str:
        return (
            "You route a software task to specialists. Meet its needs in time, with few calls. "
            f"Name a specialist and what to do ({', '.join(VERBS)}), or else {', '.join(COMMANDS)}; "
            f"then a mode ({', '.join(MODES)})."
        )

    def describe(self, features: Floats, agent: int, *texts: str) -> str:
        slots = features[PROGRESS_FEATURES:].reshape(SLOTS, SLOT_FEATURES)
        lines = [_line(seen, name) for seen, name in zip(slots, self.names, strict=True) if seen[Seen.PRESENT]]
        return "\n".join([_progress(features), *lines])

    def replies(self, agent: int) -> Sequence[Sequence[str]]:
        moves = [*COMMANDS, *(f"{name} {verb}" for name in self.names for verb in VERBS)]
        return [[f"Action: {move}" for move in moves], [f", {mode}" for mode in MODES]]


def _progress(seen: Floats) -> str:
    needs, unmet, conflicts = (
        round(seen[count] * COUNT_SCALE) for count in (Progress.NEEDS, Progress.OPEN_NEEDS, Progress.CONFLICTS)
    )
    clarity = "Vague" if seen[Progress.AMBIGUITY] > VAGUE_ABOVE else "Clear"
    steps, seconds = seen[Progress.STEPS_LEFT] * STEPS_SCALE, max(0.0, seen[Progress.TIME_LEFT] * TIME_SCALE)
    return (
        f"{clarity} task, {unmet} of {needs} needs open, {conflicts} conflicts, "
        f"{steps:.0f} steps and {seconds:.0f} seconds left"
    )


def _line(seen: Floats, name: str) -> str:
    """The name comes last: a causal model can then read all of the line at that token."""
    words = [
        (_level(seen[Seen.SIMILARITY], SIMILARITIES), True),
        ("slow", seen[Seen.LATENCY] * LATENCY_SCALE > SLOW_ABOVE),
        ("mentioned", seen[Seen.HINT] > 0),
        ("vacant", seen[Seen.VACANT]),
        ("queued", seen[Seen.QUEUED]),
        ("failed" if seen[Seen.FAILED] else "answered", seen[Seen.CALLED]),
        (_level(seen[Seen.RESULT], RESULTS), seen[Seen.RESULT]),
        ("off-topic", seen[Seen.OFF_TOPIC]),
        (name, True),
    ]
    return " ".join(word for word, applies in words if applies)


def _level(value: float, levels: Sequence[tuple[float, str]]) -> str:
    return next(word for limit, word in levels if value < limit)
