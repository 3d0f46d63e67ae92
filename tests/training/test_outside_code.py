import inspect
import re

import pytest

from opsarena.errors import UsageError
from opsarena.evaluation.settings import EvalSettings
from opsarena.training.config import parse_env
from opsarena.training.outside_code import RUNS_REPLIES, require_trust

PROMPTS = {"name": "prompts", "data": "a.jsonl", "rewards": ["exact_match"]}
SERVER = {"url": "http://127.0.0.1:1/v1", "model": "m"}


@pytest.mark.parametrize(
    ("env", "evaluation", "teacher", "keys"),
    [
        (PROMPTS, {}, "answers", []),
        (PROMPTS, {}, "hf://owner/name", []),
        (PROMPTS, {}, "mine:teach", ["algo.teacher"]),
        (PROMPTS | {"rewards": ["length", "mine:reward"]}, {}, "", ["env.rewards"]),
        (PROMPTS | {"tools": ["os:system"]}, {}, "", ["env.tools"]),
        (PROMPTS | {"data": "http://127.0.0.1:1/a.jsonl"}, {}, "", ["env.data"]),
        (PROMPTS | {"judge": SERVER}, {}, "", ["env.judge.url"]),
        (PROMPTS | {"judge": SERVER | {"key_variable": "OTHER"}}, {}, "", ["env.judge.url", "env.judge.key_variable"]),
        (PROMPTS, {"endpoints": {"a": SERVER, "b": SERVER}}, "", ["eval.endpoints.a.url", "eval.endpoints.b.url"]),
        ({"name": "cloud", "task": "easy", "parser": "mine:parse"}, {}, "", ["env.parser"]),
        ({"name": "gym", "id": "Taxi-v4", "parser": "mine:parse"}, {}, "", ["env.parser"]),
        ({"name": "textarena", "id": "Nim-v0", "opponent": "random"}, {}, "", []),
        ({"name": "textarena", "id": "Nim-v0", "opponent": "mine:play"}, {}, "", ["env.opponent"]),
        ({"name": "textarena", "id": "mine:Game"}, {}, "", ["env.id"]),
        ({"name": "gem", "id": "game:GuessTheNumber-v0-easy"}, {}, "", []),
        ({"name": "gem", "id": "code:Taco8k"}, {}, "", ["env.id"]),
        ({"name": "reasoning_gym", "id": "chain_sum"}, {}, "", []),
        ({"name": "reasoning_gym", "id": "countdown"}, {}, "", ["env.id"]),
    ],
)
def test_each_key_that_names_code_or_a_server_must_be_given_again(env, evaluation, teacher, keys):
    env, evaluation = parse_env(env), EvalSettings(**evaluation)
    require_trust(env, evaluation, keys, teacher)
    for key in keys:
        others = [*(other for other in keys if other != key), "env.judge.model", "eval.endpoints.a.model"]
        with pytest.raises(UsageError, match=f"{key}="):
            require_trust(env, evaluation, others, teacher)


def test_a_name_with_a_dot_does_not_pass_for_part_of_another():
    with pytest.raises(UsageError, match="planted"):
        require_trust(parse_env(PROMPTS), EvalSettings(baselines={"mine.too": "planted:rule"}), ["eval.baselines.mine"])


def test_the_reasoning_gym_tasks_that_run_a_reply_are_all_listed():
    from reasoning_gym.factory import DATASETS

    runs_it = re.compile(r"\b(eval|exec|parse_expr|sympify)\(answer")
    found = {name for name, (task, _) in DATASETS.items() if runs_it.search(inspect.getsource(task.score_answer))}
    assert found == set(RUNS_REPLIES) - {"composite"}  # which can hold any of the others
