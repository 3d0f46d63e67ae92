"""A country in words, and its budget as a JSON object."""

from collections.abc import Sequence

import numpy as np

from opsarena.simulators.civic.state import LEVERS, SHOCKS, SUBSIDIES, Seen
from opsarena.types import Floats

GRID = np.linspace(0, 1, 11)
LEVELS = ("very low", "low", "moderate", "high", "very high")
FIFTHS = (0.2, 0.4, 0.6, 0.8)
TROUBLE = (0.1, 0.2, 0.4, 0.6)

# Each indicator's name, and the values of its feature at which the next level begins.
INDICATORS = {
    Seen.GDP: ("GDP", (-0.6, -0.2, 0.2, 0.6)),
    Seen.INFLATION: ("inflation", (0.0, 0.35, 0.7, 1.2)),
    Seen.EMPLOYMENT: ("employment", (-1.2, -0.7, -0.3, -0.1)),
    Seen.SATISFACTION: ("satisfaction", FIFTHS),
    Seen.HEALTH: ("health", FIFTHS),
    Seen.CRIME: ("crime", TROUBLE),
    Seen.DEBT: ("debt", FIFTHS),
    Seen.INTEREST: ("interest", (0.1, 0.25, 0.4, 0.6)),
    Seen.SKILLS: ("skills", FIFTHS),
}
# These are left out at their lowest level, to keep the prompt short.
OCCASIONAL = {
    Seen.INFECTION: ("infection", TROUBLE),
    Seen.IMMUNITY: ("immunity", FIFTHS),
    Seen.UNREST: ("unrest", TROUBLE),
}
STAGES, STAGE_STARTS = ("early", "middle", "late", "final"), (0.3, 0.6, 0.9)
SEVERE = 0.75


class CivicText:
    def instruction(self, agent: int) -> str:
        return "Govern a country: keep it prosperous, healthy, content and safe. Reply with your budget in JSON."

    def describe(self, features: Floats, agent: int, *texts: str) -> str:
        stage = STAGES[np.digitize(features[Seen.TURN], STAGE_STARTS)]
        indicators = [
            f"{LEVELS[np.digitize(features[seen], starts)]} {name}"
            for seen, (name, starts) in (INDICATORS | OCCASIONAL).items()
            if seen in INDICATORS or features[seen] >= starts[0]
        ]
        shocks = [
            f"{'severe' if severity >= SEVERE else 'mild'} {name}"
            for name, severity in zip(SHOCKS, features[Seen.DROUGHT : Seen.AGRICULTURE], strict=True)
            if severity > 0
        ]
        return f"{stage} term\n{', '.join(indicators)}\n{', '.join(shocks) or 'no shocks'}"

    def replies(self, agent: int) -> Sequence[Sequence[str]]:
        subsidies = [f'{{"subsidy_policy": "{name}"' for name in SUBSIDIES]
        *levers, last = ([f', "{name}": {value:.1f}' for value in GRID] for name in LEVERS)
        return [subsidies, *levers, [words + "}" for words in last]]
