"""A reward in TRL's form, for `data/tickets.jsonl`."""

from difflib import SequenceMatcher


def closeness(completions: list[str], answer: list[str], **kwargs: object) -> list[float]:
    """From 0 to 1: how much of a reply is the answer. A near miss earns something, so there is a slope to climb."""
    return [SequenceMatcher(None, said.strip(), right).ratio() for said, right in zip(completions, answer, strict=True)]
