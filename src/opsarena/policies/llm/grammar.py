"""The legal replies: for each field of the action, a trie of tokens in which only the forks need the model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from opsarena.errors import UsageError
from opsarena.types import Bools, Floats, Layout

Tokens = tuple[int, ...]


class Fork(NamedTuple):
    """A point at which legal choices part ways."""

    prefix: Tokens  # the choice's words so far
    options: Tokens  # the tokens that may come next
    choices: list[list[int]]  # for each of those, the choices that it leads towards


def forks_of(replies: dict[int, Tokens], depth: int = 0) -> list[Fork]:
    """All the forks among `replies`, which agree on their first `depth` tokens. None may begin another."""
    if len(replies) < 2:
        return []
    branches: defaultdict[int, dict[int, Tokens]] = defaultdict(dict)
    for choice, tokens in replies.items():
        branches[tokens[depth]][choice] = tokens
    deeper = [fork for branch in branches.values() for fork in forks_of(branch, depth + 1)]
    if len(branches) == 1:
        return deeper
    prefix = next(iter(replies.values()))[:depth]
    return [Fork(prefix, tuple(branches), [list(branch) for branch in branches.values()]), *deeper]


class Grammar:
    """One agent's replies. A reply is the words of a choice in each field, in turn.

    Each choice is tokenised by itself, so no token straddles two fields.
    """

    def __init__(
        self,
        layout: Layout,
        words: Sequence[Sequence[str]],
        values: Sequence[Floats],
        encode: Callable[[str], Tokens],
        end: int,
    ) -> None:
        """`words` and `values` give each field's choices, as text and as they appear in an action."""
        self.layout, self.words, self.values = layout, words, values
        # What closes a field keeps a choice such as "1" from being the beginning of "10".
        self.tokens = [[encode(text) for text in field] for field in words]
        for field, choices in enumerate(self.tokens):
            closing = (end,) if field == len(words) - 1 else encode(";") * _one_begins_another(choices)
            choices[:] = [tokens + closing for tokens in choices]
            if _one_begins_another(choices):
                raise UsageError(f"The model's tokenizer cannot tell these replies apart: {list(words[field])[:8]}.")
        self.longest = sum(max(map(len, choices)) for choices in self.tokens)
        self.forks = lru_cache(maxsize=4096)(self._forks)

    def legal(self, mask: Bools) -> list[tuple[int, ...]]:
        """The legal choices of each field. All the points of a continuous value's grid are legal."""
        categorical = [tuple(np.flatnonzero(mask[field]).tolist()) for field in self.layout.fields]
        return categorical + [tuple(range(len(grid))) for grid in self.values[len(categorical) :]]

    def choices(self, action: Floats) -> list[int]:
        """The choices that come nearest to `action`."""
        return [int(np.abs(values - value).argmin()) for values, value in zip(self.values, action, strict=False)]

    def reply(self, action: Floats) -> Tokens:
        return sum((tokens[choice] for tokens, choice in zip(self.tokens, self.choices(action), strict=True)), ())

    def text(self, action: Floats) -> str:
        return "".join(words[choice] for words, choice in zip(self.words, self.choices(action), strict=True))

    def _forks(self, field: int, legal: Sequence[int]) -> list[Fork]:
        return forks_of({choice: self.tokens[field][choice] for choice in legal})


def _one_begins_another(choices: Sequence[Tokens]) -> bool:
    return any(longer[: len(shorter)] == shorter for shorter, longer in pairwise(sorted(choices)))
