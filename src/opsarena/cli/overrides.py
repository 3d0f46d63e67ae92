"""Change a saved config from the command line. Hydra parses the words, and never sees the saved data."""

from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from opsarena.cli.composing import readable_errors
from opsarena.cli.words import OPEN_SECTIONS, for_hydra
from opsarena.errors import UsageError, unknown
from opsarena.keys import unknown_key


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    with readable_errors():
        overrides = OverridesParser.create().parse_overrides(for_hydra(arguments))
    values = {}
    for override in overrides:
        if override.is_sweep_override() or override.is_delete():
            raise UsageError(f"'{override.input_line}': give one value here. A list is written [A,B].")
        values[override.key_or_group] = _plain(override.value())
    return values


def fixed_keys(words: Sequence[str]) -> list[str]:
    """Those that a sweep does not vary."""
    with readable_errors():
        overrides = OverridesParser.create().parse_overrides(for_hydra(words))
    return [override.key_or_group for override in overrides if not override.is_sweep_override()]


def apply_overrides(data: dict[str, Any], overrides: dict[str, Any]) -> None:
    for key, value in overrides.items():
        *path, last = key.split(".")
        section: Any = data
        for name in path:
            if isinstance(section, dict) and key.startswith(OPEN_SECTIONS):
                section.setdefault(name, {})
            section = section.get(name) if isinstance(section, dict) else None
        if not isinstance(section, dict):
            raise unknown("key", key, data)
        if last not in section and not key.startswith(OPEN_SECTIONS):
            raise unknown_key(key, section)
        section[last] = value


def take_trust(overrides: dict[str, Any]) -> bool:
    trust = overrides.pop("trust_code", False)
    if not isinstance(trust, bool):
        raise UsageError(f"trust_code={trust}: give true or false.")
    return trust


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else getattr(value, "text", value)
