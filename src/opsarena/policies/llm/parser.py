"""Find the action in free text.

Case, punctuation and other words do not matter. Only what follows `</think>` counts, if that is there, and
the last mention of a field wins. A field's label ("Action", "tax_rate") may be left out where its choices
cannot be mistaken for another field's.
"""

import re
from collections.abc import Sequence

import numpy as np

from opsarena.policies.llm.grammar import Grammar
from opsarena.types import Floats

Words = list[str | float]

_WORD = re.compile(r"(-?\d*\.?\d+(?:e[-+]?\d+)?)|([^\W\d_][^\W_]*)")


def parse(text: str, grammar: Grammar, legal: Sequence[Sequence[int]]) -> Floats:
    """All NaN unless every field that has a choice to make is found. The mask is left to the environment."""
    said = _words(text.rpartition("</think>")[2])
    fields = [_label_and_choices(words) for words in grammar.words]
    action = np.zeros(len(fields), dtype=np.float32)
    for field, (label, choices) in enumerate(fields):
        if len(legal[field]) == 1:
            action[field] = grammar.values[field][legal[field][0]]
            continue
        rivals = [words for other, (_, theirs) in enumerate(fields) if len(legal[other]) > 1 for words in theirs]
        labels = [label, []] if all(rivals.count(words) == 1 for words in choices) else [label]
        find = _last_choice if field < len(grammar.layout.choices) else _last_number
        found = next((value for start in labels if (value := find(said, start, choices)) is not None), None)
        if found is None:
            return np.full_like(action, np.nan)
        action[field] = np.clip(found, grammar.values[field][0], grammar.values[field][-1])
    return action


def _words(text: str) -> Words:
    return [float(number) if number else word for number, word in _WORD.findall(text.casefold())]


def _label_and_choices(texts: Sequence[str]) -> tuple[Words, list[Words]]:
    """The words that all of a field's choices begin with, and the rest of each."""
    choices = list(map(_words, texts))
    label = []
    for words in zip(*(choice[:-1] for choice in choices), strict=False):
        if len(set(words)) > 1:
            break
        label.append(words[0])
    return label, [choice[len(label) :] for choice in choices]


def _last_choice(said: Words, label: Words, choices: list[Words]) -> float | None:
    """Of mentions that end together, the longest: "move left" before "left"."""
    mentions = [
        (end, len(words), choice) for choice, words in enumerate(choices) if words for end in _ends(said, label + words)
    ]
    return max(mentions)[2] if mentions else None


def _last_number(said: Words, label: Words, choices: list[Words]) -> float | None:
    numbers = [word for end in _ends(said, label) for word in said[end : end + 1] if isinstance(word, float)]
    return numbers[-1] if numbers else None


def _ends(said: Words, phrase: Words) -> list[int]:
    return [end for end in range(len(phrase), len(said) + 1) if said[end - len(phrase) : end] == phrase]
