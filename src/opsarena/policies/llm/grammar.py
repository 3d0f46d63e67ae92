"""Prompts as tokens, and the legal replies as a trie in which only the forks need the model."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from jinja2 import TemplateError

from opsarena.errors import UsageError
from opsarena.types import Floats, TextView

Tokens = tuple[int, ...]

_TEXT = "<<text>>"


class Fork(NamedTuple):
    """A point at which legal replies part ways."""

    prefix: Tokens  # the reply so far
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


def _template(tokenizer: Any) -> str:
    """A prompt, with `_TEXT` where the instruction goes and again where the state goes."""
    if not tokenizer.chat_template:
        return f"{tokenizer.bos_token or ''}{_TEXT}\n\n{_TEXT}\n"

    def chat(**messages: str) -> str:
        turns = [{"role": role, "content": content} for role, content in messages.items()]
        # Llama's template writes in today's date unless it is given one.
        return tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, date_string="26 Jul 2024"
        )

    with suppress(TemplateError):  # some templates refuse a system message, and some drop it
        if (template := chat(system=_TEXT, user=_TEXT)).count(_TEXT) == 2:
            return template
    return chat(user=f"{_TEXT}\n\n{_TEXT}")


class Grammar:
    """One agent's prompts and replies, for one tokenizer.

    The chat template, the message and the reply are tokenised apart, so no token straddles a boundary,
    and text that looks like a special token stays text.
    """

    def __init__(self, tokenizer: Any, view: TextView, agent: int) -> None:
        self.tokenizer, self.view, self.agent = tokenizer, view, agent
        before, between, after = (
            tuple(tokenizer.encode(part, add_special_tokens=False)) for part in _template(tokenizer).split(_TEXT)
        )
        self._opening = before + self._encode(view.instruction(agent)) + between
        self._closing = after
        [self.replies] = view.replies(agent)
        # The end token keeps a reply such as "1" from being the beginning of "10".
        self._reply_tokens = [(*self._encode(reply), tokenizer.eos_token_id) for reply in self.replies]
        if len(set(self._reply_tokens)) < len(self.replies):
            raise UsageError("The model's tokenizer cannot tell the environment's replies apart. Choose another model.")
        self.forks = lru_cache(maxsize=4096)(self._forks)

    def prompt(self, features: Floats) -> Tokens:
        return self._opening + self._encode(self.view.describe(features, self.agent)) + self._closing

    def _forks(self, legal: Sequence[int]) -> list[Fork]:
        return forks_of({choice: self._reply_tokens[choice] for choice in legal})

    def _encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))
