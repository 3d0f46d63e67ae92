"""What supervised fine-tuning learns from: a teacher's play, or a file of chats."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from opsarena.algos.learner import Setup
from opsarena.envs.players import user_player
from opsarena.envs.text.batch import TextBatch
from opsarena.envs.text.types import Message, Reply, Tool, Turn
from opsarena.envs.text.view import TextViewBatch
from opsarena.errors import UsageError
from opsarena.files import read_text
from opsarena.policies.llm.samples import Completion, Request, Sample, Samples
from opsarena.policies.players import as_player
from opsarena.policies.store import policy_folder, read_policy, require_fit
from opsarena.rollouts.collector import RolloutCollector, collector_for
from opsarena.rollouts.forks import continuations

if TYPE_CHECKING:
    from opsarena.policies.llm.policy import LanguagePolicy

ROLES = ("system", "user", "assistant", "tool")


def examples_for(setup: Setup) -> Samples:
    settings, env, policy = setup.settings, setup.env, cast("LanguagePolicy", setup.policy)
    if settings.chat_file:
        opening = next(iter(env.openings()), None) if isinstance(env, TextBatch) else None
        return from_chats(settings.chat_file, policy, opening.tools if opening else ())
    teacher: Any
    if settings.run:
        require_fit(source := policy_folder(settings.run), env)
        teacher = as_player(read_policy(source, policy.device, policy.spec.env), "greedy")
    else:
        teacher = user_player(env, settings.function) if settings.function else env.teachers()[settings.teacher]
    return demonstrated(collector_for(env, policy, setup.seed), policy, teacher, settings.examples, settings.noise)


def demonstrated(
    collector: RolloutCollector, policy: "LanguagePolicy", teacher: Any, count: int, noise: float
) -> Samples:
    """`count` of a player's decisions, drawn from whole training episodes and put in the policy's own words.

    `noise` applies where the environment has a random player.
    """
    env, rng, examples = collector.env, collector.rng, list[Sample]()
    players = [teacher, continuations(env).get("random", teacher) if noise else teacher]
    if isinstance(env, TextViewBatch):
        players = list(map(env.voiced, players))
    while len(examples) < count:
        collector.restart()
        teach, stray = (player(env, rng) for player in players)
        while (observation := env.observe()).active.any():
            played = taught = teach(observation)
            for row, agent in np.argwhere(observation.active).tolist():
                reply = taught[row, agent]
                if (reply.text or reply.tool_calls) and reply.finish_reason != "length":
                    examples.append(_example(policy, observation.turns[row, agent], reply, agent))
            if players[1] is not players[0]:
                played = np.where(rng.random(taught.shape) < noise, stray(observation), taught)
            collector.step(played)
        if not examples:
            raise UsageError("algo.teacher gave no usable reply. Choose another.")
    return Samples([examples[index] for index in rng.permutation(len(examples))[:count]], np.arange(count))


def _example(policy: "LanguagePolicy", turn: Turn, reply: Reply, agent: int) -> Sample:
    if reply.choices is None or turn.constraint is None:
        return _written(policy, turn, reply.message, agent)
    request = policy.request(turn, agent)
    assert request.trie
    return _sample(request, request.trie.reply(reply.choices))


def _written(policy: "LanguagePolicy", turn: Turn, message: Message, agent: int) -> Sample:
    try:
        prompt, reply = policy.chat.target([*turn.messages, message], turn.tools)
        policy.require_room(len(prompt + reply))
    except UsageError as error:
        raise UsageError(f"{turn.origin}: {error}" if turn.origin else str(error)) from error
    return _sample(Request(agent, turn, tuple(prompt)), reply)


def _sample(request: Request, reply: Sequence[int]) -> Sample:
    """A reply is learnt token by token over the whole vocabulary, whatever its constraint."""
    return Sample(request, Completion(tuple(reply), [0.0] * len(reply)))


def from_chats(path: str, policy: "LanguagePolicy", tools: Sequence[Tool]) -> Samples:
    """Each of the assistant's messages is one example, for every adapter. `tools` are for chats that list none."""
    examples = [
        _written(policy, Turn(messages[:index], own_tools or tools, origin=f"{path}, line {line}"), message, agent)
        for line, messages, own_tools in read_chats(path)
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
        for agent in range(policy.copies)
    ]
    return Samples(examples, np.arange(len(examples)))


def read_chats(path: str) -> list[tuple[int, list[Message], list[Tool]]]:
    """Each chat's line number, messages and tools. Keys and roles may be in any case, and other keys are ignored."""
    chats = []
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        try:
            if line.strip():
                chat = json.loads(line)
                json.dumps(chat, ensure_ascii=False).encode()  # JSON can spell half of a character
                chats.append((number, list(_messages(chat)), [_function(tool) for tool in _list(chat, "tools")]))
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {number}: not JSON ({error.msg}). Write one chat on each line.") from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {number}: {error}.") from error
    if not chats:
        raise UsageError(f"{path} has no chats.")
    return chats


def _messages(chat: Any) -> Iterator[Message]:
    messages = _value(chat, "messages")
    if not isinstance(messages, list):
        raise ValueError('expected {"messages": [{"role": "user", "content": "..."}, ...]}')
    roles = []
    for message in messages:
        role, content = str(_value(message, "role")).strip().lower(), _value(message, "content")
        calls = [_call(call) for call in _list(message, "tool_calls")]
        if role not in ROLES or not (isinstance(content, str) or (calls and content is None)):
            raise ValueError(f"each message needs a role ({', '.join(ROLES)}) and text as its content")
        roles.append(role)
        name = _value(message, "name") if role == "tool" else None
        yield {"role": role, "content": content or ""} | {
            key: value for key, value in [("name", name), ("tool_calls", calls)] if value
        }
    if "assistant" not in roles or "user" not in roles[: roles.index("assistant")]:
        raise ValueError("a chat needs a message from the user and then one from the assistant")


def _function(item: Any) -> dict[str, Any]:
    """A tool, or a call of one, with or without the wrapping that the OpenAI API gives it."""
    function = _value(item, "function") or item
    if not isinstance(_value(function, "name"), str):
        raise ValueError("each tool and each tool call needs a name")
    return {"type": "function", "function": {key.strip().lower(): value for key, value in function.items()}}


def _call(item: Any) -> dict[str, Any]:
    """Its name and arguments alone, in that order, since some templates print whatever a call holds."""
    function = _function(item)["function"]
    arguments = json.loads(given) if isinstance(given := function.get("arguments", {}), str) else given
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's arguments must be an object")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _list(item: Any, key: str) -> list[Any]:
    if not isinstance(values := _value(item, key) or [], list):
        raise ValueError(f"{key} must be a list")
    return values


def _value(item: Any, key: str) -> Any:
    pairs = item.items() if isinstance(item, dict) else ()
    return next((value for name, value in pairs if name.strip().lower() == key), None)
