"""What supervised fine-tuning learns from: a teacher's play, or a file of chats."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from opsarena.envs.baselines import random
from opsarena.envs.batch import BatchEnv, Player
from opsarena.errors import UsageError
from opsarena.files import read_text
from opsarena.rollouts.arena import Arena

if TYPE_CHECKING:
    from opsarena.policies.llm.policy import LanguagePolicy

ROLES = ("system", "user", "assistant")

Messages = list[dict[str, str]]


class Example(NamedTuple):
    agent: int
    prompt: tuple[int, ...]
    reply: tuple[int, ...]


def demonstrated(
    env: BatchEnv, policy: "LanguagePolicy", teacher: Player, count: int, noise: float, seed: int
) -> list[Example]:
    """`count` of the teacher's decisions, drawn from whole training episodes and put in the policy's own words."""
    examples: list[Example] = []
    arena = Arena(env, policy, seed)
    actor, rng = arena.actor, arena.rng
    while len(examples) < count:
        arena.restart()
        teach, stray = teacher(env, rng), random(env, rng)
        while (observation := env.observe()).active.any():
            inputs, taught = actor.inputs(observation, observation.active), teach(observation)
            for agent, turn, action in zip(
                inputs.agent.tolist(), policy.turns(inputs), taught[observation.active], strict=True
            ):
                if np.isfinite(action).all():  # a teacher that writes freely may have made no sense
                    examples.append(Example(agent, turn.prompt, turn.grammar.reply(action)))
            played = np.where(rng.random((*observation.active.shape, 1)) < noise, stray(observation), taught)
            if policy.memory_size:
                actor.remember(
                    np.flatnonzero(observation.active),
                    policy.memory_after(inputs),
                    torch.from_numpy(played[observation.active]),
                )
            arena.step(played)
        if not examples:
            raise UsageError("algo.teacher gave no usable reply. Choose another.")
    return [examples[index] for index in rng.permutation(len(examples))[:count]]


def from_chats(path: str, policy: "LanguagePolicy") -> list[Example]:
    """Each of the assistant's messages is one example, for every adapter."""
    chat, examples = policy.prompters[0].chat, []
    for line, messages in read_chats(path):
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                try:
                    prompt = chat.prompt(messages[:index])
                    reply = (*chat.encode(message["content"]), policy.tokenizer.eos_token_id)
                    policy.require_room(len(prompt + reply))
                except UsageError as error:
                    raise UsageError(f"{path}, line {line}: {error}") from error
                examples += [Example(agent, prompt, reply) for agent in range(policy.copies)]
    return examples


def read_chats(path: str) -> list[tuple[int, Messages]]:
    """Each chat, with its line number. Keys and roles may be in any case, and other keys are ignored."""
    chats = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        try:
            if line.strip():
                chats.append((number, list(_messages(json.loads(line)))))
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {number}: not JSON ({error.msg}). Write one chat on each line.") from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {number}: {error}.") from error
    if not chats:
        raise UsageError(f"{path} has no chats.")
    return chats


def _messages(chat: Any) -> Iterator[dict[str, str]]:
    messages = _value(chat, "messages")
    if not isinstance(messages, list):
        raise ValueError('expected {"messages": [{"role": "user", "content": "..."}, ...]}')
    roles = []
    for message in messages:
        role, content = str(_value(message, "role")).strip().lower(), _value(message, "content")
        if role not in ROLES or not isinstance(content, str):
            raise ValueError(f"each message needs a role ({', '.join(ROLES)}) and text as its content")
        content.encode()  # JSON can spell half of a character
        roles.append(role)
        yield {"role": role, "content": content}
    if "assistant" not in roles or "user" not in roles[: roles.index("assistant")]:
        raise ValueError("a chat needs a message from the user and then one from the assistant")


def _value(item: Any, key: str) -> Any:
    pairs = item.items() if isinstance(item, dict) else ()
    return next((value for name, value in pairs if name.strip().lower() == key), None)
