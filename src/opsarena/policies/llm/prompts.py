"""What a language model is asked."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from opsarena.envs.spaces import Spaces
from opsarena.errors import UsageError
from opsarena.policies.llm.grammar import Grammar, Tokens
from opsarena.policies.settings import LanguageSettings
from opsarena.types import Bools, Floats, TextView

REASONING = "Think it through between <think> and </think>, and then answer."
MOST_LISTED = 64  # of a field's legal choices, in a prompt for free text


class Turn(NamedTuple):
    """One decision, as the model meets it."""

    prompt: Tokens
    legal: list[tuple[int, ...]]  # each field's choices
    grammar: Grammar


class Prompter:
    """One agent's prompts, for one tokenizer."""

    def __init__(self, tokenizer: Any, view: TextView, spaces: Spaces, agent: int, settings: LanguageSettings) -> None:
        self.view, self.agent, self.settings, self.layout = view, agent, settings, spaces.layout
        self.chat = Chat(tokenizer)
        words = view.replies(agent)
        values = spaces.grids(agent, [len(field) for field in words])
        self.grammar = Grammar(self.layout, words, values, self.chat.encode, tokenizer.eos_token_id)
        instruction = view.instruction(agent) + f" {REASONING}" * settings.reasoning
        self.opening, self._closing = self.chat.frame(instruction)

    def turn(self, features: Floats, mask: Bools, memory: Floats) -> Turn:
        legal = self.grammar.legal(mask)
        lines = [*self._history(memory), self.view.describe(features, self.agent)]
        if self.settings.decoding == "free":
            lines += self._menu(legal)
        return Turn(self.opening + self.chat.encode("\n".join(lines)) + self._closing, legal, self.grammar)

    def _history(self, memory: Floats) -> list[str]:
        """`memory` holds the past turns, oldest first: each a 1, its features and its action."""
        layout, lines = self.layout, []
        for turn in memory.reshape(-1, 1 + layout.features + layout.action_size):
            if turn[0]:
                features, action = np.split(turn[1:], [layout.features])
                reply = self.grammar.text(action).strip() if np.isfinite(action).all() else "nothing usable"
                lines += ["Earlier:", self.view.describe(features, self.agent), f"You replied: {reply}"]
        return [*lines, "Now:"] if lines else []

    def _menu(self, legal: list[tuple[int, ...]]) -> list[str]:
        """Nothing else would tell a model that writes freely what it may answer."""
        lines: list[str] = []
        for words, choices in zip(self.grammar.words, legal, strict=True):
            if len(choices) > 1:
                listed = " | ".join(words[choice].strip(" ,{}") for choice in choices[:MOST_LISTED])
                more = " | ..." * (len(choices) > MOST_LISTED)
                lines.append(f"{'And' if lines else 'Answer with'} one of: {listed}{more}")
        return lines


class Chat:
    """Messages in a model's chat template.

    The template and the messages are tokenised apart, so text that looks like a special token stays text.
    """

    _TEXT = "<<text>>"

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def frame(self, instruction: str) -> tuple[Tokens, Tokens]:
        """What comes before a user's first message, and what comes between it and the reply."""
        before, between, after = self._joints(["system", "user"])
        return before + self.encode(instruction) + between, after

    def prompt(self, messages: Sequence[Mapping[str, str]]) -> Tokens:
        """A conversation, up to where the assistant's next reply begins."""
        *joints, last = self._joints([message["role"] for message in messages])
        texts = [self.encode(message["content"]) for message in messages]
        return sum((joint + text for joint, text in zip(joints, texts, strict=True)), ()) + last

    def _joints(self, roles: Sequence[str]) -> list[Tokens]:
        """The template's tokens before each message, and after the last."""
        parts = self._template(roles).split(self._TEXT)
        return [tuple(self.tokenizer.encode(part, add_special_tokens=False)) for part in parts]

    def _template(self, roles: Sequence[str]) -> str:
        tokenizer, text = self.tokenizer, self._TEXT
        if not tokenizer.chat_template:
            endings = {"system": "\n\n", "user": "\n", "assistant": "\n\n"}
            return (tokenizer.bos_token or "") + "".join(text + endings[role] for role in roles)
        messages = [{"role": role, "content": text} for role in roles]
        # Some templates refuse a system message, and some drop it: it then opens the user's.
        merged = [{"role": "user", "content": f"{text}\n\n{text}"}, *messages[2:]]
        for attempt in [messages, *[merged] * (roles[0] == "system")]:
            with suppress(TemplateError):
                # Llama's template writes in today's date unless it is given one.
                template = tokenizer.apply_chat_template(
                    attempt, tokenize=False, add_generation_prompt=True, date_string="26 Jul 2024"
                )
                if template.count(text) == len(roles):
                    return template
        raise UsageError(f"The model's chat template does not take messages from {', '.join(roles)}, in that order.")
