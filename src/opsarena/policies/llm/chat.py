"""Conversations as a model's tokens, and its tokens as replies."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import product
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from opsarena.envs.text.types import Message, Reply, Tool
from opsarena.errors import UsageError
from opsarena.policies.llm.tool_calls import FORMATS, HERMES, CallFormat, as_plain_text, read_calls, with_ids

TODAY = date(2024, 7, 26)  # whenever a template asks, so that a prompt is the same on every day
THINK, END_THINK = "<think>", "</think>"
OTHER_THINK_TAGS = [
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),  # gpt-oss
    ("<|channel>thought\n", "<channel|>"),  # Gemma 4
    ("[THINK]", "[/THINK]"),  # Mistral
]

_OPEN_THOUGHT = re.compile(r"<think>\s*\Z")
_STRFTIME_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")

# A template's habits are found by having it render these.
_SYSTEM = {"role": "system", "content": "Instruction?"}
_USER = {"role": "user", "content": "Question?"}
_ASSISTANT = {"role": "assistant", "content": "Answer?"}
_CALL = {"name": "probe", "arguments": {"text": "x"}}
_RESULT = {"role": "tool", "name": "probe", "content": "Result?"}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "."}}, "required": ["text"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "Purpose?", "parameters": _PARAMETERS}}


class _ToolUse(NamedTuple):
    """How a template that takes tools has them called."""

    call_format: CallFormat
    needs_ids: bool
    end: int  # of a turn that makes a call


class Chat:
    """A model's chat template, in both directions.

    A conversation is rendered whole, and gives the tokens that `apply_chat_template` gives, except that:

    - text in a message never becomes a control token;
    - today's date is fixed;
    - unless `thinking`, a thought that the template opens is closed, and gpt-oss starts in its final channel
      (but not if it has tools, which it calls in another);
    - a system message that the template refuses or drops opens the first user message instead;
    - if the template ignores tools, or has them called in none of `tool_calls.FORMATS`, they are listed briefly in
      the system message. Calls are then `<tool_call>{"name": ..., "arguments": ...}</tool_call>` in the assistant's
      text, and results are `<tool_response>...</tool_response>` in the user's.

    A model with no template gets the messages one after another. In messages and replies, a thought is always between
    `<think>` and `</think>`, whatever the model's own tags.
    """

    def __init__(self, tokenizer: Any, thinking: bool, eos_ids: Sequence[int] = ()) -> None:
        """`eos_ids` are the tokens that end generation in the model's `generation_config`."""
        self.tokenizer, self.thinking = tokenizer, thinking
        self._template = _with_fixed_date(tokenizer.get_chat_template()) if tokenizer.chat_template else ""
        self._tool_template = self._template and _with_fixed_date(tokenizer.get_chat_template(tools=[_TOOL]))
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._markup = {index: token.content for index, token in added.items()}
        controls = {token.content for token in added.values() if token.special or token.content in self._template}
        controls -= {THINK, END_THINK, "<tool_call>", "</tool_call>"}  # replies and instructions rightly hold these
        self._controls = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._think_tags = next((tags for tags in OTHER_THINK_TAGS if tags[0].strip() in self._template), None)

        self._wants_parts = False
        self._wants_parts = bool(self._template) and _USER["content"] not in self._probe([_USER])
        self._takes_system = _SYSTEM["content"] in self._probe([_SYSTEM, _USER])
        self._takes_thought = "Thought?" in self._probe([_USER, _ASSISTANT | {"reasoning_content": "Thought?"}])

        # What the template writes between its generation prompt and an answer: a space, a channel, or nothing.
        asked = self._render([_USER], (), generation=True) if self._template else ""
        before = self._probe([_USER, _ASSISTANT]).partition(_ASSISTANT["content"])[0]
        between = before.removeprefix(asked) if before.startswith(asked) else ""
        self._space = between if between == " " else ""
        self._channel = between if between.endswith(tuple(controls)) else ""
        self._opened_thought = opened[0] if thinking and (opened := _OPEN_THOUGHT.search(asked)) else ""

        # SentencePiece puts a space before whatever it is given, so a reply is encoded and decoded after other text.
        self._newline = self._tokens("\n") if self._template else []
        self._adds_space = bool(self._template) and self._tokens("\na") != self._newline + self._tokens("a")
        self._asked = asked + self._prefill(asked, ())

        self.end: int = self._end_of_turn()
        call_end = self._tool_use and self._tool_use.end
        self.stops = frozenset(t for t in (self.end, call_end, tokenizer.eos_token_id, *eos_ids) if t is not None)

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        """The conversation, up to where the assistant's next reply begins."""
        if not messages:
            raise UsageError("A conversation needs at least one message.")
        messages, tools = self._adapted(messages, tools)
        if not self._template:
            return self._without_template(messages)
        text = self._render(messages, tools, generation=True)
        return self._tokens(text + self._prefill(text, tools))

    def encode(self, text: str, first: bool = True) -> list[int]:
        """A piece of a reply. The `first` follows the prompt, after a space if the template puts one there."""
        return self._following(mark_control_tokens(text, self._controls), first)

    def reply(self, tokens: Sequence[int], finish_reason: str, tools: Sequence[Tool] = ()) -> Reply:
        """`tokens` include the stop token, if there was one. A reply that was cut off calls no tool."""
        written = tokens[:-1] if len(tokens) and tokens[-1] in self.stops else tokens
        text = self._opened_thought + self._decode(written).removeprefix(self._space)
        if self._think_tags and self._think_tags[0] in text:
            text = text.replace(self._think_tags[0], THINK, 1).replace(self._think_tags[1], END_THINK, 1)
        thought, closing, answer = text.replace(self._channel, "").rpartition(END_THINK)
        calls: list[dict[str, Any]] = []
        if tools and finish_reason != "length" and THINK not in answer:
            answer, calls = read_calls(answer, self._tool_use.call_format if self._tool_use else HERMES, tools)
        return Reply(thought + closing + answer, calls, finish_reason, tokens)

    def target(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> tuple[list[int], list[int]]:
        """The prompt for the last message, and the tokens with which the model would write it and end its turn."""
        *earlier, last = messages
        if last["role"] != "assistant":
            raise UsageError(f"A demonstration must end with the assistant's message, not the {last['role']}'s.")
        prompt = self.prompt(earlier, tools)
        if last.get("tool_calls") and self._tool_use:
            return prompt, [*self._call_tokens(*self._adapted([_USER, last], tools or [_TOOL]))]
        [last] = as_plain_text(mark_control_tokens([_with_content(last)], self._controls), ())
        text = self._as_written(last, in_channel=not self.thinking and not (tools and self._tool_use))
        return prompt, [*self._following(text, first=True), self.end]

    # Messages to text

    def _adapted(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], list[Tool]]:
        """What the template can take, with any control token's text marked so that it stays text."""
        chat, offered = mark_control_tokens([list(map(_with_content, messages)), list(tools)], self._controls)
        if not self._tool_use:
            chat, offered = as_plain_text(chat, offered), []
        elif self._tool_use.needs_ids:
            chat = with_ids(chat)
        if self._template and not self._takes_system and chat[0]["role"] == "system":
            opening = chat[:2] if chat[1:] and chat[1]["role"] == "user" else chat[:1]
            chat[: len(opening)] = [{"role": "user", "content": "\n\n".join(each["content"] for each in opening)}]
        return list(map(_thought_apart, chat)) if self._takes_thought else chat, offered

    def _render(self, messages: Sequence[Message], tools: Sequence[Tool], generation: bool) -> str:
        if self._wants_parts:  # as the templates of some vision models do
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=self._tool_template if tools else self._template,
                add_generation_prompt=generation,
                tokenize=False,
                enable_thinking=self.thinking,
                thinking=self.thinking,  # DeepSeek's name for it
                date_string=f"{TODAY:%d %b %Y}",
            )
        except (TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UsageError(f"The model's chat template refuses messages from {roles}: {error}") from error

    def _prefill(self, prompt: str, tools: Sequence[Tool]) -> str:
        """What takes a model that is not to think from the template's generation prompt to its answer."""
        if self.thinking:
            return ""
        if opened := _OPEN_THOUGHT.search(prompt):
            return _closing(opened[0])
        return "" if tools else self._channel

    def _as_written(self, message: Message, in_channel: bool) -> str:
        """An assistant's text after the prompt: the reverse of `reply`. Templates would trim it or drop its thought."""
        text = message["content"]
        if thought := message.get("reasoning_content"):
            text = f"{THINK}\n{thought}\n{END_THINK}\n\n{text}"
        if self._opened_thought:
            if not text.startswith(THINK):
                return _closing(self._opened_thought) + text
            return text.removeprefix(THINK).removeprefix(self._opened_thought.removeprefix(THINK))
        channel = "" if in_channel else self._channel
        thought, closing, answer = text.rpartition(END_THINK)
        if closing and self._think_tags:
            return self._think_tags[0] + thought.removeprefix(THINK) + self._think_tags[1] + channel + answer
        return channel + text

    # Text to tokens, and back

    def _tokens(self, text: str) -> list[int]:
        if mark_control_tokens(text, _NOTHING) == text:  # it has no marks, and needs no search for them
            return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return encode_marked_chat(self.tokenizer, text)

    def _following(self, text: str, first: bool) -> list[int]:
        if first and not text.startswith(" "):
            text = self._space + text
        if self._adds_space:
            for earlier in [self._asked] * first + ["\n", "|"]:
                known, joined = self._tokens(earlier), self._tokens(earlier + text)
                if joined[: len(known)] == known:
                    return joined[len(known) :]
        return self._tokens(text)

    def _decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are kept, since some tokenizers count `</think>` among them."""
        text = self.tokenizer.decode([*self._newline, *tokens], clean_up_tokenization_spaces=False)
        return text.partition("\n")[2] if self._newline else text

    def _without_template(self, messages: Sequence[Message]) -> list[int]:
        """Each part is encoded by itself, which is what saved adapters were trained on."""
        endings = {"system": self._tokens("\n\n"), "user": self._tokens("\n"), "assistant": [self.end]}
        tokens = self._tokens(self.tokenizer.bos_token or "")
        for message in messages:
            if message["role"] not in endings:
                raise UsageError(f"A model with no chat template takes no message from '{message['role']}'.")
            tokens += self._tokens(message["content"]) + endings[message["role"]]
        return tokens

    def _call_tokens(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """The tokens of the last message, which calls tools, as the template writes them."""
        assert self._tool_use
        written = self._last_turn(messages, tools)
        stop = next((place for place, token in enumerate(written) if token in self.stops), len(written))
        return [*written[:stop], self._tool_use.end]

    def _last_turn(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """All that the template writes after the prompt for the assistant's reply, which is the second message."""
        asked = self._render(messages[:1], tools, generation=True)
        prompt = self._tokens(asked + self._prefill(asked, tools))
        whole = self._tokens(self._render(messages, tools, generation=False))
        return whole[len(commonprefix([prompt, whole])) :]  # type: ignore[type-var]

    # Finding out the template's habits

    def _probe(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Empty if the template refuses."""
        with suppress(UsageError):
            return self._template and self._render(messages, tools, generation=False)
        return ""

    def _end_of_turn(self) -> int:
        """The first control token after an answer. In GLM's templates, that is the one that opens the next message."""
        for messages in ([_USER, _ASSISTANT], [_USER, _ASSISTANT, _USER]):
            after = self._probe(messages).partition(_ASSISTANT["content"])[2].lstrip()
            if ends := [token for token, text in self._markup.items() if after.startswith(text)]:
                return max(ends, key=lambda token: len(self._markup[token]))
        if self.tokenizer.eos_token_id is None:
            raise UsageError("The model's tokenizer has no end-of-sequence token, so its replies could never end.")
        return self.tokenizer.eos_token_id

    @cached_property
    def _tool_use(self) -> _ToolUse | None:
        """None, unless the template shows a tool and its result, and writes a call that we read back unchanged."""
        exchange = [_USER, Reply("", [_CALL]).message, _RESULT]
        for needs_ids, call_format in product((False, True), FORMATS.values()):
            messages = with_ids(exchange) if needs_ids else exchange
            shown = self._probe(messages, [_TOOL])
            if "Purpose?" in shown and _RESULT["content"] in shown:
                turn = self._last_turn(messages, [_TOOL])
                for place in (place for place, token in enumerate(turn) if token in self._markup):
                    if read_calls(self._decode(turn[:place]), call_format, [_TOOL])[1] == [_CALL]:
                        return _ToolUse(call_format, needs_ids, turn[place])
        return None


_NOTHING = re.compile("(?!)")


def _with_fixed_date(template: str) -> str:
    return _STRFTIME_NOW.sub(lambda call: call[1] + TODAY.strftime(call[2]) + call[1], template)


def _with_content(message: Message) -> Message:
    return message if message.get("content") is not None else message | {"content": ""}


def _closing(opening: str) -> str:
    return f"\n{END_THINK}\n\n" if opening.endswith("\n") else END_THINK


def _thought_apart(message: Message) -> Message:
    if message["role"] != "assistant" or END_THINK not in message["content"]:
        return message
    thought, _, answer = message["content"].rpartition(END_THINK)
    return message | {"reasoning_content": thought.removeprefix(THINK).strip("\n"), "content": answer.lstrip("\n")}
