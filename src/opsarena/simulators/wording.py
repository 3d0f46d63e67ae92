"""Counts and lists, in a sentence."""

from collections.abc import Iterable

MOST_LISTED = 10


def counted(number: float, noun: str) -> str:
    return f"{round(number):,} {noun}{'s' * (round(number) != 1)}"


def listed(names: Iterable[str]) -> str:
    shown = list(names) or ["none"]
    if len(shown) > MOST_LISTED:
        shown[MOST_LISTED:] = [f"{len(shown) - MOST_LISTED:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
