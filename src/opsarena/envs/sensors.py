"""The `sensors` simulator for PettingZoo's users."""

from collections.abc import Mapping
from typing import Any

from opsarena.simulators.pettingzoo_api import TeamView


def parallel_env(
    task: str | None = None, scenario: Mapping[str, Any] | None = None, render_mode: str | None = None
) -> TeamView:
    """ARYA-X behind PettingZoo's parallel API. With no task named, the medium one."""
    return TeamView("sensors", task, scenario, render_mode)
