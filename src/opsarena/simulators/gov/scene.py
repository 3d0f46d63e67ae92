"""An office, for its picture."""

from collections.abc import Sequence

from opsarena.envs.compiled import Record
from opsarena.simulators.gov.state import SHARED, SPELLS
from opsarena.types import Scene


def scene_of(office: Record, names: Sequence[str]) -> Scene:
    return {
        **{key: int(office[key]) for key in ("day", "completed", "breaches", "escalated")},
        "order": SHARED[office["order"]],
        "services": [_service(name, desk) for name, desk in zip(names, office["desks"], strict=False) if desk["staff"]],
    }


def _service(name: str, desk: Record) -> Scene:
    return {
        "name": name,
        "officers": int(desk["staff"] - desk["absent"] + desk["borrowed"]),
        "absent": int(desk["absent"]),
        **{key: int(desk["queue"][key]) for key in ("ready", "late", "blocked", "away")},
        "spells": [spell for spell, days in zip(SPELLS, desk["spells"], strict=True) if days > 0],
    }
