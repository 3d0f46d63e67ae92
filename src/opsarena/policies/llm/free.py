"""Replies in free text.

The action is the parsed reply, which is NaN if it cannot be parsed. After it comes what the loss needs: for
each position the token, and the tokens that top-k and top-p kept there; -1 fills the rest. Working the kept
set out again after an update could leave out the token itself.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opsarena.policies.distribution import IMPOSSIBLE, Replies, draw
from opsarena.policies.llm.grammar import Tokens
from opsarena.policies.llm.packing import Query, Reader
from opsarena.policies.llm.parser import parse
from opsarena.policies.llm.prompts import Turn
from opsarena.policies.settings import LanguageSettings


class FreeText:
    def __init__(self, settings: LanguageSettings, temperature: float, tokenizer: Any, ends: Collection[int]) -> None:
        self.settings, self.temperature, self.tokenizer, self.ends = settings, temperature, tokenizer, ends
        self._record = (settings.max_new_tokens, 1 + (settings.top_k or 0))

    def longest(self, turn: Turn) -> int:
        return self.settings.max_new_tokens

    def branches(self, turn: Turn, samples: int) -> list[int]:
        return [self.settings.max_new_tokens] * samples

    def choose(
        self, reader: Reader, turns: Sequence[Turn], samples: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Replies]:
        paths = [turn for turn in turns for _ in range(samples)]
        contexts, running = [turn.prompt for turn in paths], list(range(len(paths)))
        records = torch.full((len(paths), *self._record), -1.0, device=reader.model.device)
        for position in range(self.settings.max_new_tokens):
            logits = reader.logits([Query(contexts[path], None) for path in running])
            records[running, position] = self._next(logits / self.temperature, generator).float()
            for path, token in zip(running, records[running, position, 0].long().tolist(), strict=True):
                contexts[path] += (token,)
            if not (running := [path for path in running if contexts[path][-1] not in self.ends]):
                break
        texts = [self._text(context[len(turn.prompt) :]) for turn, context in zip(paths, contexts, strict=True)]
        parsed = np.stack([parse(text, turn.grammar, turn.legal) for turn, text in zip(paths, texts, strict=True)])
        actions = torch.cat([torch.from_numpy(parsed).to(records), records.flatten(1)], dim=1)
        actions = actions.view(len(turns), samples, -1)
        return actions, self.follow(reader, turns, actions)

    def follow(self, reader: Reader, turns: Sequence[Turn], actions: Tensor | None) -> Replies:
        assert actions is not None
        records = self._records(actions)
        present = records[..., 0] >= 0
        replies, queries = records[..., 0].tolist(), []
        taken, kept = records[present].tensor_split([1], dim=1)
        for row, sample, position in present.nonzero().tolist():
            queries.append(Query(turns[row].prompt + tuple(replies[row][sample][:position]), None))
        logits = reader.logits(queries) / self.temperature
        if self.settings.top_k:
            logits = torch.where(kept >= 0, logits.gather(1, kept.clamp(min=0)), IMPOSSIBLE)
            taken = (kept == taken).long().argmax(dim=1, keepdim=True)
        shares = present / present.sum(dim=-1, keepdim=True)
        return Replies(logits.log_softmax(dim=1), taken[:, 0], present.flatten().nonzero()[:, 0], shares)

    def text(self, action: Tensor) -> str:
        """The reply that gave one action."""
        tokens = self._records(action)[:, 0]
        return self._text(tuple(tokens[tokens >= 0].tolist()))

    def _next(self, logits: Tensor, generator: torch.Generator | None) -> Tensor:
        """One position's record: [paths, 1 + top_k]."""
        if not self.settings.top_k:
            return draw(logits.log_softmax(dim=1), 1, generator)
        logits, tokens = logits.topk(self.settings.top_k, dim=1)
        probabilities = logits.softmax(dim=1)
        kept = probabilities.cumsum(dim=1) - probabilities < self.settings.top_p
        picks = draw(torch.where(kept, logits, IMPOSSIBLE).log_softmax(dim=1), 1, generator)
        return torch.cat([tokens.gather(1, picks), torch.where(kept, tokens, -1)], dim=1)

    def _records(self, actions: Tensor) -> Tensor:
        return actions[..., -self._record[0] * self._record[1] :].unflatten(-1, self._record).long()

    def _text(self, reply: Tokens) -> str:
        """Special tokens are kept, since some tokenizers count `</think>` among them."""
        return self.tokenizer.decode(reply[: -1 if reply[-1] in self.ends else None])
