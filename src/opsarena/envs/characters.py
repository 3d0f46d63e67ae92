"""Text observations as features: the characters' code points, and then zeros.

Gymnasium's own flattening numbers the characters in an order that differs from one process to the next.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space, Text, Tuple

from opsarena.errors import UsageError


def numeric_space(space: Space) -> Space:
    """`space`, with a Box in place of each Text."""
    if isinstance(space, Dict):
        return Dict([(key, numeric_space(part)) for key, part in space.items()])
    if isinstance(space, Tuple):
        return Tuple(map(numeric_space, space))
    return Box(0, 0x10FFFF, (space.max_length,), np.int32) if isinstance(space, Text) else space


def as_numbers(space: Space, value: Any) -> Any:
    return _convert(space, value, _code_points)


def as_text(space: Space, value: Any) -> Any:
    return _convert(space, value, lambda _, codes: "".join(map(chr, filter(None, codes.tolist()))))


def _code_points(space: Text, text: str) -> np.ndarray:
    if len(text) > space.max_length:
        raise UsageError(f"An observation has {len(text)} characters, and its Text space allows {space.max_length}.")
    return np.array([*map(ord, text.ljust(space.max_length, "\0"))], dtype=np.int32)


def _convert(space: Space, value: Any, change: Callable[[Text, Any], Any]) -> Any:
    if isinstance(space, Dict):
        return {key: _convert(part, value[key], change) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(_convert(part, item, change) for part, item in zip(space, value, strict=True))
    return change(space, value) if isinstance(space, Text) else value
