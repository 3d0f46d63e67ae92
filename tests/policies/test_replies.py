"""Replies with many fields, and replies in free text."""

import json
import string
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from opsarena import load_policy
from opsarena.policies.llm.parser import parse
from opsarena.rollouts.groups import branch_groups
from opsarena.rollouts.rollout import collect
from support.runs import mean, policy_and_inputs, refusal, stirred_arena, toy, train

FREE = "model.decoding=free model.max_new_tokens=6"
SIMULATORS = ["env=cloud", "env=gov", "env=civic", "env=delegation", "env=sensors"]


@torch.no_grad()
def test_many_field_replies_are_sampled_with_probabilities_that_sum_to_one(tiny_model):
    policy, inputs = policy_and_inputs(tiny_model(), f"{toy('Nested')} env.text.points=2")
    inputs = inputs.take(slice(1))
    every = torch.tensor([[list(action) for action in product([0, 1], [0, 1], [0, 1], [10.0, 20.0])]])
    probabilities = policy(inputs, every).distribution.log_prob(every).exp().flatten()
    assert probabilities.sum().item() == pytest.approx(1, abs=1e-4)
    samples, output = policy.choose(inputs, 2000, torch.Generator().manual_seed(0))
    frequencies = (samples[0, :, None] == every).all(dim=2).float().mean(dim=0)
    torch.testing.assert_close(frequencies, probabilities, atol=0.035, rtol=0)
    entropy = torch.special.entr(probabilities).sum()
    assert output.distribution.entropy().item() == pytest.approx(entropy.item(), abs=0.05)


@torch.no_grad()
def test_civics_reply_is_the_json_object_of_its_action(tiny_model):
    policy, inputs = policy_and_inputs(tiny_model(), "env=civic")
    actions = policy.choose(inputs, 1, torch.Generator())[0][:, 0]
    for action, (_, reply) in zip(actions.numpy(), policy.transcript(inputs, actions), strict=True):
        said, played = json.loads(reply), policy.blueprint.spaces.decode(0, action)
        assert ["none", "agriculture", "industry", "technology"][played.pop("subsidy_policy")] == said.pop(
            "subsidy_policy"
        )
        assert said == pytest.approx({name: value.item() for name, value in played.items()})


@pytest.mark.parametrize("words", [*SIMULATORS, toy("Nested"), "env=pettingzoo env.id=support.toys:Relay"])
def test_any_legal_reply_parses_back_to_its_action_among_any_other_text(tiny_model, words):
    _, arena = stirred_arena(f"algo=grpo model.name={tiny_model()} algo.envs=2 {words}")
    arena.restart()
    rng, rollout = np.random.default_rng(0), collect(arena, 4)
    assert not arena.tally.totals["illegal"].any()
    for turn in arena.actor.policy.turns(rollout.inputs):
        grammar = turn.grammar
        for _ in range(20):
            action, other = (
                [grammar.values[field][rng.choice(legal)] for field, legal in enumerate(turn.legal)] for _ in "ab"
            )
            noise = "".join(rng.choice(list(string.printable + "é漢"), rng.integers(60)))
            said = f"<think>{noise}{grammar.text(other)}</think>Well, **{grammar.text(action).upper()}**. Thanks!"
            np.testing.assert_allclose(parse(said, grammar, turn.legal), action, atol=1e-6)
            assert parse(noise, grammar, turn.legal).shape == (len(action),)


@pytest.mark.parametrize(
    ("words", "said", "expected"),
    [
        ("env=cloud", "Not fox delete. I'd say: Owl, stop", [7]),
        ("env=cloud", "fox", [np.nan]),
        ("env=gym env.id=Taxi-v4", "Action: 3, since 2 is worse", [3]),
        ("env=gym env.id=Taxi-v4", "3", [3]),
        ("env=gym env.id=Taxi-v4", "Action: 31", [np.nan]),
        ("env=gym env.id=Pendulum-v1", "-0.25", [-0.25]),
        (
            "env=civic",
            "police budget=7 Tax Rate .25 industry healthcare_budget: 0 education-budget 1e-1",
            [2, 0.25, 0, 0.1, 1],
        ),
        ("env=civic", '{"subsidy_policy": "none", "tax_rate": 0.3}', [np.nan] * 5),
    ],
)
def test_the_parser_is_tolerant_but_never_guesses(tiny_model, words, said, expected):
    policy, inputs = policy_and_inputs(tiny_model(), words)
    turn = policy.turns(inputs)[0]
    np.testing.assert_allclose(parse(said, turn.grammar, turn.legal), expected, atol=1e-6)


@torch.no_grad()
def test_free_text_is_what_transformers_would_generate(tiny_model):
    policy, inputs = policy_and_inputs(tiny_model(), f"{FREE} model.top_k=30 model.top_p=0.5 algo.temperature=0.7")
    actions, output = policy.choose(inputs, 1, None)
    for row, turn in enumerate(policy.turns(inputs)):
        options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
        theirs = policy.tuning.model.generate(torch.tensor([turn.prompt]), do_sample=False, **options)
        reply = theirs.sequences[0, len(turn.prompt) :]
        assert policy.transcript(inputs, actions[:, 0])[row][1] == policy.tokenizer.decode(reply)
        logits = TopPLogitsWarper(0.5)(None, TopKLogitsWarper(30)(None, torch.cat(theirs.logits) / 0.7))
        expected = logits.log_softmax(dim=1)[range(6), reply]
        torch.testing.assert_close(output.distribution.log_prob(actions)[row, 0], expected, atol=1e-4, rtol=0)


def test_nonsense_is_counted_penalised_in_training_only_and_played_as_the_noop(tiny_model, caplog):
    words = f"algo=grpo model.name={tiny_model()} {FREE} algo.envs=1 algo.horizon=1"
    returns = {}
    for penalty in (0, 2):
        config, arena = stirred_arena(words)
        arena.illegal_penalty = penalty
        returns[penalty] = branch_groups(arena, config.algo).returns
    torch.testing.assert_close(returns[2], returns[0] - 2)

    result = train(f"{words} total_steps=1 eval.episodes=2 eval.every=0")
    assert result["policies"]["trained"]["illegal_rate"] == 1
    assert mean(result) == mean(result, policy="noop")
    assert "illegal reply" in Path("run/samples.txt").read_text()
    with patch("opsarena.policies.agent.log") as log:
        assert load_policy("run").act(arena.env.observe().features[0, 0]) == 0
    log.warning.assert_called_once()
    assert "env.noop_action" in refusal(lambda words: train(words, "other"), f"{words} {toy('Match')}")


@pytest.mark.slow
def test_a_model_that_writes_freely_learns_to_answer(tiny_model):
    words = f"algo=grpo model.name={tiny_model()} {toy('Patience')} env.noop_action=1 env.max_episode_steps=1"
    options = "model.decoding=free model.max_new_tokens=2 model.lora=null algo.learning_rate=0.003 algo.entropy_bonus=0"
    result = train(f"{words} {options} algo.groups=episode algo.group_size=128 algo.envs=1 total_steps=4000")
    assert result["policies"]["untrained"]["illegal_rate"] == 1
    assert (result["policies"]["trained"]["illegal_rate"], mean(result)) == (0, 1)


def test_past_turns_are_in_the_prompt_until_the_episode_ends(tiny_model):
    _, arena = stirred_arena(f"model=gpt2 model.name={tiny_model()} {toy('Recall')} algo.envs=1 model.history=2")
    arena.restart()
    rollout = collect(arena, 6)
    prompts = [prompt for prompt, _ in arena.actor.policy.transcript(rollout.inputs, rollout.actions[:, 0])]
    cue = int(rollout.inputs.features[0].argmax())
    assert [prompt.count("You replied: Action: 2") for prompt in prompts] == [0, 1, 2, 2, 2, 0]
    assert [f"Observation: {cue}" in prompt for prompt in prompts[:5]] == [True, True, True, False, False]
