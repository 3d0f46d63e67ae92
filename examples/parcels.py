"""A tool, for `data/parcels.jsonl`. Nothing in a question gives its answer away, so a model has to call it."""

from random import Random

FACTS = {
    "city": ["Paris", "London", "Rome", "Berlin", "Madrid", "Vienna", "Dublin", "Tokyo"],
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"],
    "colour": ["red", "green", "blue", "yellow", "black", "white", "brown", "pink"],
}


def facts_of(parcel: int) -> dict[str, str]:
    draw = Random(parcel).choice
    return {fact: draw(values) for fact, values in FACTS.items()}


def track(parcel: int) -> str:
    """Look a parcel up.

    Args:
        parcel: Its number.
    """
    return ", ".join(f"{fact} {value}" for fact, value in facts_of(parcel).items())
