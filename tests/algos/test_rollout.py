"""Before any update, recomputed log-probabilities equal the rollout's."""

import pytest
import torch

from opsarena.rollouts.groups import branch_groups, episode_groups
from opsarena.rollouts.rollout import collect, minibatches
from support.runs import stirred_arena, toy

RELAY = "env=pettingzoo env.id=support.toys:Relay"
NETWORKS = [
    "env=cloud env.task=easy model=mlp",
    "env=cloud env.task=easy model=lstm",
    "env=cloud model=set",
    "env=civic model=mlp",
    "env=delegation model=set",
    "env=sensors model=set model.central_critic=true",
    "env=sensors env.task=easy model=lstm model.share_parameters=false model.central_critic=true",
    f"{toy('Nested')} model=mlp",
    f"{toy('Recall')} model=lstm",
    "env=gym env.id=CartPole-v1 env.max_episode_steps=9 model=lstm",
    "env=gym env.id=FrozenLake-v1 env.max_episode_steps=9 model=mlp",
    f"{RELAY} model=lstm",
    f"{RELAY} model=mlp model.share_parameters=false",
    "env=pettingzoo env.id=pettingzoo.classic.tictactoe_v3 model=lstm",
]
FREE = f"{toy('Match')} env.noop_action=5 model.decoding=free model.max_new_tokens=12 algo.temperature=0.7"
DECODINGS = [
    "env=civic algo.temperature=0.7",
    "env=sensors model.share_parameters=false model.checkpointing=true",
    f"{RELAY} model.history=1 model.lora=null",
    f"{toy('Nested')} model.pack_tokens=1",
    FREE,
    f"{FREE} model.top_k=20 model.top_p=0.7 model.reasoning=true model.checkpointing=true",
]
LANGUAGE = [
    ("llama", ""),
    ("llama", "algo.temperature=0.7 model.pack_tokens=150 algo.group_size=all"),
    ("llama", "model.four_bit=true model.checkpointing=true"),
    ("gpt2", ""),
    ("gpt2", "env=gym env.id=Taxi-v4 env.max_episode_steps=3 algo.group_size=2"),
    ("gemma2", "algo.envs=1"),
    ("llama", "model.history=2 algo.rollout_steps=4 algo.group_size=2 algo.continuation=policy algo.horizon=2"),
    *(("llama", f"{words} algo.group_size=2") for words in DECODINGS),
    ("gemma2", "env=civic algo.envs=1 algo.group_size=2"),
    ("gemma2", f"{FREE} algo.envs=1 algo.group_size=2"),
]


def assert_recomputable(arena, collected):
    policy = arena.actor.policy
    for rows in filter(len, minibatches(collected.inputs, 3, arena.generator)):
        again = policy(collected.inputs.take(rows), collected.actions[rows]).distribution.log_prob(
            collected.actions[rows]
        )
        torch.testing.assert_close(again, collected.log_probs[rows], atol=2e-4, rtol=1e-5)
    assert collected.log_probs.std() > 0.01


def groups_of(config, arena):
    if config.algo.groups == "branch":
        return branch_groups(arena, config.algo)
    return episode_groups(arena, config.algo.group_size)


@pytest.mark.parametrize("words", NETWORKS)
def test_ppo_rollouts(words):
    _, arena = stirred_arena(f"{words} algo.envs=4")
    arena.restart()
    for _ in range(2):  # the second begins mid-episode, with memory
        rollout = collect(arena, 22)
        assert_recomputable(arena, rollout)
        values = arena.actor.policy(rollout.inputs).values
        torch.testing.assert_close(values, torch.from_numpy(rollout.values[rollout.at]), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("groups", ["branch", "episode"])
@pytest.mark.parametrize("words", NETWORKS)
def test_grpo_groups(words, groups):
    options = f"algo=grpo algo.groups={groups} algo.continuation=policy algo.temperature=0.7 algo.rollout_steps=6"
    config, arena = stirred_arena(f"{options} {words} algo.envs=2 algo.group_size=3")
    assert_recomputable(arena, groups_of(config, arena))


@pytest.mark.parametrize(("architecture", "words"), LANGUAGE)
def test_language_model_groups(tiny_model, architecture, words):
    model = f"model.name={tiny_model(architecture)}"
    config, arena = stirred_arena(f"algo=grpo {model} algo.envs=3 algo.rollout_steps=2 {words}")
    assert_recomputable(arena, groups_of(config, arena))


@pytest.mark.parametrize("words", ["", *DECODINGS])
def test_language_model_rollouts(tiny_model, words):
    _, arena = stirred_arena(f"model=gpt2 model.name={tiny_model()} algo.envs=2 {words}")
    arena.restart()
    rollout = collect(arena, 4)
    assert_recomputable(arena, rollout)
    policy, values = arena.actor.policy, torch.from_numpy(rollout.values[rollout.at])
    torch.testing.assert_close(policy(rollout.inputs, rollout.actions).values, values, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(policy.values(rollout.inputs), values, atol=2e-4, rtol=1e-4)


def test_a_truncation_is_bootstrapped_from_its_last_observation():
    _, arena = stirred_arena("env=gym env.id=CartPole-v1 env.max_episode_steps=3 algo.envs=1")
    arena.restart()
    twin = arena.env.fork(torch.arange(1).numpy())
    rollout = collect(arena, 4)
    for action in rollout.actions[:3]:
        twin.step(action[None].numpy())
    last = arena.actor.inputs(twin.observe(), rollout.acted[:1])
    assert rollout.done[:, 0].tolist() == [False, False, True, False]
    assert rollout.bootstraps[2, 0, 0] == pytest.approx(arena.actor.policy(last).values.item())


def test_team_spirit_shares_rewards_in_training_but_not_in_the_tally():
    rollouts, returns = [], []
    for spirit in (0.0, 0.5):
        _, arena = stirred_arena(f"{RELAY} algo.envs=1")
        arena.team_spirit = spirit
        arena.restart()
        rollouts.append(collect(arena, None).rewards[..., 0])
        returns.append(arena.finished[0]["agents/sprinter"])
    own, shared = rollouts
    assert shared == pytest.approx(0.75 * own + 0.25 * own[:, ::-1])
    assert returns[0] == returns[1]
    assert (own != shared).any()
