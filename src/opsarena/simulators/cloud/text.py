"""A fleet in words: a line for each resource, about five tokens long."""

from collections.abc import Sequence

from opsarena.simulators.cloud.state import CLOCK_FEATURES, LARGEST, SLOT_FEATURES, VERBS, Seen
from opsarena.types import Floats

# One token each in common vocabularies, and with nothing to say about what the resource does.
NAMES = "fox owl bear wolf deer duck fish frog goat lion cat dog bee ant cow pig".split()  # noqa: SIM905
SIZES = ("tiny", "small", "large", "huge")
# A model gives a rare word such as "remediate" so little probability that it never learns to say it.
SAID = {"remediate": "fix"}
LOADS = ((0.05, "idle"), (0.4, "quiet"), (0.9, "busy"), (float("inf"), "overloaded"))


class CloudText:
    def instruction(self, agent: int) -> str:
        return "Cut the cloud bill without outages or exposure."

    def describe(self, features: Floats, agent: int, *texts: str) -> str:
        slots = features[CLOCK_FEATURES:].reshape(-1, SLOT_FEATURES)
        lines = [_line(seen, name) for seen, name in zip(slots, NAMES, strict=True) if seen[Seen.PRESENT]]
        return "\n".join(lines) or "The fleet is empty."

    def replies(self, agent: int) -> Sequence[Sequence[str]]:
        """The leading space makes a name the same token here as in the state."""
        return [[" wait", *(f" {name} {SAID.get(verb, verb)}" for name in NAMES for verb in VERBS)]]


def _line(seen: Floats, name: str) -> str:
    """The name comes last: a causal model can then read all of the line at that token."""
    words = {
        "stopped": not seen[Seen.RUNNING],
        next(word for limit, word in LOADS if seen[Seen.LOAD] < limit): True,
        "exposed": seen[Seen.OPEN_PORT :].any(),
        "critical": seen[Seen.CRITICAL],
        "needed": seen[Seen.DEPENDENTS],
        "batch": seen[Seen.BATCH],
        SIZES[round(seen[Seen.SIZE] * LARGEST) - 1]: True,
        name: True,
    }
    return " ".join(word for word, applies in words.items() if applies)
