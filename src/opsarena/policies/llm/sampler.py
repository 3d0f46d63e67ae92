"""The local sampler: it reads each distinct prompt once, and then writes all the replies as one batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from opsarena.envs.text.types import JsonSchema, Regex
from opsarena.memory import short_of_memory
from opsarena.policies.distribution import draw, entropy_of
from opsarena.policies.llm.chat import Chat
from opsarena.policies.llm.guides import Guide
from opsarena.policies.llm.listed import Blank, Blanks
from opsarena.policies.llm.readers import Reader, Stream, TreeReader
from opsarena.policies.llm.samples import Completion, Request
from opsarena.policies.llm.tree import Span, TokenTree
from opsarena.policies.llm.written import Allowed, NextToken

if TYPE_CHECKING:
    from opsarena.policies.llm.policy import LanguagePolicy


Key = TypeVar("Key")


class Draft:
    """A reply that is being written."""

    def __init__(self, request: Request, guide: Guide | None) -> None:
        self.request, self.guide, self.ended = request, guide, False
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        self.allowed: list[Allowed] = []
        self.entropy = 0.0

    def add(self, token: int, log_prob: float, allowed: Allowed, entropy: float, chat: Chat) -> None:
        self.tokens.append(token)
        self.log_probs.append(log_prob)
        self.allowed.append(allowed)
        self.entropy += entropy
        self.ended = token in chat.stops
        if self.guide and not self.ended and self.guide.accept(token):
            self.tokens.append(chat.end)
            self.ended = True

    def completion(self) -> Completion:
        reason, entropy = "stop" if self.ended else "length", self.entropy / len(self.log_probs)
        return Completion(tuple(self.tokens), self.log_probs, reason, entropy, self.allowed)


class LocalSampler:
    """It remembers what it has read, such as the earlier turns, until the `rollout` is over.

    It is the base of any other sampler, which replaces `sample`.
    """

    def __init__(self, policy: LanguagePolicy) -> None:
        self.policy, self.settings, self.temperature = policy, policy.settings, policy.spec.temperature
        self._readers: dict[int, Reader] = {}

    @contextmanager
    def rollout(self) -> Iterator[None]:
        """The policy's weights do not change meanwhile. Every rank must enter."""
        with self.policy.gathered():
            try:
                yield
            finally:
                self._readers.clear()

    @torch.no_grad()
    @short_of_memory("model.cache_tokens")
    def sample(self, requests: Sequence[Request], generator: torch.Generator | None) -> list[Completion]:
        """A completion for each request, and without a generator the greedy one."""
        keys: Sequence[Hashable] = range(len(requests))
        if generator is None:
            keys = [(self.policy.adapter_of(each.agent), each.prompt, each.turn.constraint) for each in requests]
        distinct = dict(zip(keys, requests, strict=True))
        completions: dict[Hashable, Completion] = {}
        for adapter, batch in self._batches(distinct):
            own = [distinct[key] for key in batch]
            completions |= zip(
                batch, (self._pick if own[0].trie else self._write)(adapter, own, generator), strict=True
            )
        return [completions[key] for key in keys]

    @torch.no_grad()
    def every_reply(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """For requests with a single field of listed replies: each legal one."""
        replies: list[list[Completion]] = [[] for _ in requests]
        for adapter, rows in self._batches(dict(enumerate(requests))):
            blanks = [blank_of(requests[row], ()) for row in rows]
            log_probs = self._field_log_probs(adapter, blanks).cpu()
            for row, blank, own, entropy in zip(
                rows, blanks, log_probs.tolist(), entropy_of(log_probs).tolist(), strict=True
            ):
                for each in blank.legal:
                    replies[row].append(
                        Completion(blank.trie.reply([each]), [own[each]], "stop", entropy, None, (each,))
                    )
        return replies

    @torch.no_grad()
    def values(self, requests: Sequence[Request]) -> Tensor:
        """[requests, values]"""
        values = torch.zeros(len(requests), self.policy.spec.values, device=self.policy.device)
        for adapter, rows in self._batches(dict(enumerate(requests))) if values.numel() else ():
            reader = self._reader(adapter)
            states = reader.states(reader.read([Span(requests[row].prompt) for row in rows]))
            values[rows] = self.policy.values(states, adapter)
        return values

    def read_with_gradients(self, requests: Sequence[Request]) -> Reader | None:
        """A reader that serves the loss too, if a single pass settles every reply. Call it before anything else."""
        policy, tree = self.policy, TokenTree()
        if not all(request.trie and len(request.trie.tokens) == 1 for request in requests):
            return None
        spans = [Span(request.prompt) for request in requests] + Blanks([blank_of(each, ()) for each in requests]).spans
        for span in spans:
            tree.add(span.tokens)
        if policy.reader is not TreeReader or policy.copies > 1 or policy.shards or len(tree) > policy.pack_tokens:
            return None
        with torch.enable_grad():
            (reader := self._reader(0)).read(spans)
        return copy(reader)  # whatever the original reads later has no gradients

    def _batches(self, requests: dict[Key, Request]) -> Iterator[tuple[int, list[Key]]]:
        """Requests of one adapter and one kind, whose keys and values fit in the cache. Like prompts go together."""
        kinds = defaultdict(list)
        for key, request in sorted(requests.items(), key=lambda item: (len(item[1].prompt), item[1].prompt)):
            kinds[self.policy.adapter_of(request.agent), request.trie is None].append(key)
        for (adapter, written), keys in kinds.items():
            batch: list[Key] = []
            prompts = set()
            for key in keys:
                request = requests[key]
                prompts.add(request.prompt)
                rows = len(batch) + 1 if written else len(prompts)
                if batch and not self._fits(rows, request):
                    yield adapter, batch
                    batch, prompts = [], {request.prompt}
                batch.append(key)
            yield adapter, batch

    def _fits(self, rows: int, request: Request) -> bool:
        return rows * self.policy.longest(request) <= self.policy.cache_tokens

    def _reader(self, adapter: int) -> Reader:
        policy = self.policy
        if sum(reader.remembered for reader in self._readers.values()) > policy.cache_tokens:
            self._readers.clear()
        if adapter not in self._readers:
            self._readers[adapter] = policy.reader(lambda: policy.tuning.tuned(adapter), policy.pack_tokens)
        return self._readers[adapter]

    def _pick(self, adapter: int, requests: Sequence[Request], generator: torch.Generator | None) -> list[Completion]:
        """Field by field, each knowing those before it."""
        choices: list[tuple[int, ...]] = [()] * len(requests)
        totals = torch.zeros(len(requests), 2)
        while rows := [row for row, each in enumerate(requests) if len(choices[row]) < len(each.choices.fields)]:
            log_probs = self._field_log_probs(adapter, [blank_of(requests[row], choices[row]) for row in rows]).cpu()
            picks = draw(log_probs, 1, generator)
            totals[rows] += torch.stack([log_probs.gather(1, picks)[:, 0], entropy_of(log_probs)], dim=1)
            for row, [pick] in zip(rows, picks.tolist(), strict=True):
                choices[row] += (pick,)
        return [
            Completion(request.trie.reply(picked), [log_prob], "stop", entropy, None, picked)  # type: ignore[union-attr]
            for request, picked, (log_prob, entropy) in zip(requests, choices, totals.tolist(), strict=True)
        ]

    def _field_log_probs(self, adapter: int, each: Sequence[Blank]) -> Tensor:
        blanks, reader = Blanks(each), self._reader(adapter)
        return blanks.log_probs(reader, reader.read(blanks.spans) if blanks.spans else torch.zeros(0), self.temperature)

    def _write(self, adapter: int, requests: Sequence[Request], generator: torch.Generator | None) -> list[Completion]:
        """Token by token, dropping the replies that have ended."""
        reader = self._reader(adapter)
        running = drafts = [Draft(request, self._guide(request)) for request in requests]
        outputs, room = reader.read([Span(request.prompt) for request in requests]), self.settings.max_new_tokens - 1
        stream: Stream | None = None
        for written in range(room + 1):
            self._add_token(reader, outputs, running, generator)
            order = _compacted([not draft.ended for draft in running])
            running = [running[row] for row in order]
            if not running or written == room:
                break
            if stream is None:
                stream, order = reader.stream([each.request.prompt for each in running], room), [*range(len(order))]
            outputs = stream(order, [draft.tokens[-1] for draft in running])
        return [draft.completion() for draft in drafts]

    def _add_token(
        self, reader: Reader, outputs: Tensor, drafts: list[Draft], generator: torch.Generator | None
    ) -> None:
        settings, chat = self.settings, self.policy.chat
        allowed = [draft.guide.allowed() if draft.guide else None for draft in drafts]
        step = NextToken.after(reader, outputs, allowed, self.temperature)
        if settings.top_k:
            step, allowed = step.truncated(settings.top_k, settings.top_p, reader.vocabulary)
        picks = draw(step.log_probs, 1, generator)
        columns = step.tokens_at(picks[:, 0]), step.log_probs.gather(1, picks)[:, 0], entropy_of(step.log_probs)
        for draft, bits, token, log_prob, entropy in zip(drafts, allowed, *map(Tensor.tolist, columns), strict=True):
            draft.add(token, log_prob, bits, entropy, chat)

    def _guide(self, request: Request) -> Guide | None:
        constraint = request.turn.constraint
        return self.policy.guides(constraint) if isinstance(constraint, Regex | JsonSchema) else None


def blank_of(request: Request, earlier: Sequence[int]) -> Blank:
    """The field that follows the `earlier` choices."""
    assert request.trie
    field = len(earlier)
    return Blank(request.prompt + request.trie.reply(earlier), request.trie, field, request.choices.legal[field])


def _compacted(alive: Sequence[bool]) -> list[int]:
    """The rows that are alive, with the last of them filling the gaps, so that few have to move."""
    count = sum(alive)
    spare = [row for row in range(count, len(alive)) if alive[row]]
    return [row if alive[row] else spare.pop() for row in range(count)]
