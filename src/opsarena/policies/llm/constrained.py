"""Replies that are confined to the legal ones.

A choice's probability is the product, over the forks on its way, of a softmax over the legal tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from opsarena.policies.distribution import IMPOSSIBLE, Distribution, Replies, draw
from opsarena.policies.llm.grammar import Tokens
from opsarena.policies.llm.packing import Query, Reader
from opsarena.policies.llm.prompts import Turn

Blank = tuple[Turn, int, Tokens]
"""A field that is to be filled in: the turn, the field, and the reply before it."""


def choice_log_probs(reader: Reader, blanks: Sequence[Blank], width: int, temperature: float) -> Tensor:
    """[blanks, width]. A choice with no rival has probability one, and costs nothing."""
    legal = torch.zeros(len(blanks), width, dtype=torch.bool)
    queries: list[Query] = []
    steps = []
    for blank, (turn, field, before) in enumerate(blanks):
        legal[blank, list(turn.legal[field])] = True
        for fork in turn.grammar.forks(field, turn.legal[field]):
            options = enumerate(fork.choices)
            steps += [(blank, choice, len(queries), option) for option, choices in options for choice in choices]
            queries.append(Query(turn.prompt + before + fork.prefix, fork.options))
    log_probs = torch.where(legal, 0.0, IMPOSSIBLE).to(reader.model.device)
    if not queries:
        return log_probs
    token_log_probs = (reader.logits(queries) / temperature).log_softmax(dim=1)
    blanks_at, choice, query, option = torch.tensor(steps, device=log_probs.device).T
    return log_probs.index_put((blanks_at, choice), token_log_probs[query, option], accumulate=True)


class WholeTrie:
    """For one categorical field. A single pass gives the exact distribution, so samples are free."""

    def __init__(self, choices: int, temperature: float) -> None:
        self.choices, self.temperature = choices, temperature

    def longest(self, turn: Turn) -> int:
        return turn.grammar.longest

    def branches(self, turn: Turn, samples: int) -> list[int]:
        """For the pack's size: about how many tokens each of the turn's paths adds to the tree."""
        return [min(2, len(fork.prefix)) for fork in turn.grammar.forks(0, turn.legal[0])]

    def follow(self, reader: Reader, turns: Sequence[Turn], actions: Tensor | None) -> Distribution:
        log_probs = choice_log_probs(reader, [(turn, 0, ()) for turn in turns], self.choices, self.temperature)
        return Distribution([log_probs], log_probs[:, :0], log_probs[:, :0])


class FieldByField:
    """For several fields. Each is chosen knowing those before it, and only the chosen paths are read."""

    def __init__(self, width: int, temperature: float) -> None:
        self.width, self.temperature = width, temperature  # the most choices in any field

    def longest(self, turn: Turn) -> int:
        return turn.grammar.longest

    def branches(self, turn: Turn, samples: int) -> list[int]:
        """Paths part only at a field with a choice to make, and nothing after the last such field is read."""
        branches, paths, pending = [], 1, 0
        for legal, tokens in zip(turn.legal, turn.grammar.tokens, strict=True):
            pending += len(tokens[legal[-1]])
            if len(legal) > 1:
                branches += [pending] * paths
                paths, pending = min(samples, paths * len(legal)), 0
        return branches

    def choose(
        self, reader: Reader, turns: Sequence[Turn], samples: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Replies]:
        paths = [turn for turn in turns for _ in range(samples)]
        replies: list[Tokens] = [()] * len(paths)
        actions = torch.zeros(len(paths), len(turns[0].legal))
        for field in range(actions.shape[1]):
            blanks = [(turn, field, reply) for turn, reply in zip(paths, replies, strict=True)]
            choices = draw(choice_log_probs(reader, blanks, self.width, self.temperature), 1, generator)[:, 0].tolist()
            for path, (turn, choice) in enumerate(zip(paths, choices, strict=True)):
                replies[path] += turn.grammar.tokens[field][choice]
                actions[path, field] = float(turn.grammar.values[field][choice])
        actions = actions.view(len(turns), samples, -1).to(reader.model.device)
        return actions, self.follow(reader, turns, actions)

    def follow(self, reader: Reader, turns: Sequence[Turn], actions: Tensor | None) -> Replies:
        assert actions is not None
        blanks, taken = [], []
        for turn, group in zip(turns, actions.cpu().numpy(), strict=True):
            for action in group:
                reply: Tokens = ()
                for field, choice in enumerate(turn.grammar.choices(action)):
                    blanks.append((turn, field, reply))
                    taken.append(choice)
                    reply += turn.grammar.tokens[field][choice]
        rows, samples, fields = actions.shape
        return Replies(
            steps=choice_log_probs(reader, blanks, self.width, self.temperature),
            taken=torch.tensor(taken, device=actions.device),
            places=torch.arange(len(blanks), device=actions.device) // fields,
            shares=actions.new_ones(rows, samples, 1),
        )
