"""The `eval` section of a config."""

from dataclasses import field
from typing import Annotated

from pydantic import AfterValidator, Field

from opsarena.settings import Natural, one_of, settings


def _none_or_several(episodes: int) -> int:
    if episodes == 1:
        raise ValueError("an interval needs at least 2 episodes; 0 skips evaluation")
    return episodes


@settings
class EvalSettings:
    episodes: Annotated[Natural, AfterValidator(_none_or_several)] = 200  # 0 skips testing and validation
    seed: Natural = 0  # chooses the episodes
    every: Natural | None = None  # steps between validations; None is a tenth of training, and 0 is never
    validation_episodes: Annotated[int, Field(ge=2)] = 100
    mode: Annotated[str, one_of("greedy", "sample")] = "greedy"
    checkpoint: Annotated[str, one_of("final", "best", "latest")] = "final"  # only the Hub has `latest`
    baselines: dict[str, str] = field(default_factory=dict)  # the user's own, as module:function
    planner: bool = False  # a simulator's look-ahead baseline, which takes a minute or so
    opponent: str = "self"  # who takes the other seats: self, random or a run
