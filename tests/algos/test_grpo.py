from copy import deepcopy
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from opsarena import load_policy
from opsarena.algos.grpo import GRPO
from opsarena.policies.store import read_policy
from opsarena.rollouts.groups import Groups, branch_groups, episode_groups
from opsarena.training.assembly import new_progress
from support.runs import mean, stirred_arena, toy, train, weights_of

NETWORK = "algo=grpo model=mlp algo.learning_rate=0.01"


@pytest.mark.parametrize(
    "groups", ["algo.groups=episode", "algo.groups=branch", "algo.groups=branch algo.group_size=all"]
)
@pytest.mark.slow
def test_it_learns_the_best_legal_action(groups):
    assert mean(train(f"{NETWORK} {toy('Match')} {groups} total_steps=800")) == 1


@pytest.mark.parametrize("groups", ["episode", "branch"])
@pytest.mark.slow
def test_it_waits_for_a_later_reward(groups):
    words = (
        f"algo.groups={groups} algo.entropy_bonus=0.5 algo.envs=8 total_steps={4000 if groups == 'episode' else 1200}"
    )
    assert mean(train(f"{NETWORK} {toy('Patience')} {words}")) == 3


@pytest.mark.parametrize(("scale", "action"), [("batch", 0), ("none", 0), ("group", 1)])
def test_only_scaling_by_group_takes_a_bet_with_a_rare_catastrophe(scale, action):
    train(f"{NETWORK} {toy('Gamble')} algo.scale={scale} algo.envs=64 algo.epochs=1 total_steps=8000 eval.episodes=0")
    assert load_policy("run").act(0) == action


def test_a_branch_is_scored_by_its_discounted_return_under_the_continuation():
    words = "algo.group_size=all algo.continuation=noop env.noop_action=1 algo.gamma=0.5 algo.rollout_steps=1"
    config, arena = stirred_arena(f"{NETWORK} {toy('Patience')} algo.groups=branch algo.envs=1 {words}")
    groups = branch_groups(arena, config.algo)
    assert groups.returns.tolist() == [[1.0, 3 * 0.5**3]]
    assert (arena.steps, arena.fork_steps) == (1, 1 + 4)


def test_an_episode_group_shares_its_seed_and_each_agent_has_its_own_return():
    _, arena = stirred_arena(f"{NETWORK} env=pettingzoo env.id=support.toys:Relay algo.envs=2 algo.group_size=3")
    groups = episode_groups(arena, 3)
    [episodes] = arena.finished
    first = groups.inputs.features[:12].view(2, 3, -1)
    assert (first == first[:, :1]).all()
    assert (first[0] != first[1]).any()
    expected = np.stack([episodes["agents/sprinter"], episodes["agents/stayer"]], axis=1).ravel()
    np.testing.assert_allclose(groups.returns.flatten()[groups.members[:12, 0]], expected, atol=1e-6)


def test_reusing_the_rollouts_graph_changes_nothing(tiny_model):
    words = f"algo=grpo model.name={tiny_model()} algo.envs=4 total_steps=4 eval.episodes=0"
    train(words, "reused")
    train(f"{words} model.pack_tokens=1", "recomputed")
    for name, weight in weights_of("reused/policy").items():
        torch.testing.assert_close(weight, weights_of("recomputed/policy")[name], atol=2e-5, rtol=0)
    assert any(weight.any() for name, weight in weights_of("reused/policy").items() if "lora_B" in name)


def test_a_language_model_learns_to_read_its_prompt(tiny_model):
    words = "algo.groups=branch algo.group_size=all algo.learning_rate=0.003 algo.entropy_bonus=0.5"
    result = train(f"algo=grpo model.name={tiny_model()} {toy('Match')} {words} total_steps=600")
    assert mean(result) == 1


@pytest.mark.parametrize("model", ["mlp", "language"])
@pytest.mark.slow
def test_the_kl_penalty_holds_the_policy_near_its_base(tiny_model, model):
    choice = "model=mlp" if model == "mlp" else f"model.name={tiny_model()}"
    words = f"algo=grpo {choice} {toy('Match')} algo.groups=branch algo.learning_rate=0.003 algo.entropy_bonus=0"
    _, arena = stirred_arena(words)
    arena.restart()
    inputs = arena.actor.inputs(arena.env.observe(), arena.env.observe().active)
    drift = {}
    for penalty in (0, 20):
        train(f"{words} algo.kl_penalty={penalty} total_steps=240 eval.episodes=0", f"kl{penalty}")
        trained, base = (
            read_policy(Path(f"kl{penalty}", name))(inputs).distribution for name in ("policy", "untrained")
        )
        drift[penalty] = trained.kl(base).mean().item()
    assert drift[20] < drift[0] / 10


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_the_loss_agrees_with_trls_on_its_own_batch(tiny_model, ratio):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    options = (
        f"scale=group kl_estimator=sampled kl_penalty=0.5 clip_high=0.28 temperature=0.7 ratio={ratio} entropy_bonus=0"
    )
    words = (
        f"algo=grpo model.name={tiny_model()} model.decoding=free model.max_new_tokens=10 algo.envs=1 algo.group_size=4"
    )
    config, arena = stirred_arena(" algo.".join([words, *options.split()]))
    arena.restart()
    policy, inputs = arena.actor.policy, arena.actor.inputs(arena.env.observe(), arena.env.observe().active)
    rewards = [1.0, 0.0, 0.5, -2.0]
    settings = {"loss_type": "grpo", "scale_rewards": "group", "beta": 0.5, "epsilon_high": 0.28, "temperature": 0.7}
    sizes = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 10}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "use_bias_correction_kl": False}
    theirs = GRPOConfig("unused", importance_sampling_level=ratio, **settings, **sizes, **plain)
    model = deepcopy(policy.tuning.model)
    peer = GRPOTrainer(
        model, lambda **_: rewards, theirs, Dataset.from_list([{"prompt": "x"}]), processing_class=policy.tokenizer
    )
    peer.current_gradient_accumulation_steps = 1
    if "ref" in model.peft_config:  # it would pull towards the adapter as it is now, and not towards the base
        model.delete_adapter("ref")
    batch = peer._generate_and_score_completions([{"prompt": "idle fox"}] * 4)
    batch["completion_mask"][1, 4:] = 0
    with torch.no_grad():  # as if an older policy had played, so that clipping bites
        tokens = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
        now = peer._get_per_token_logps_and_entropies(model, tokens, torch.ones_like(tokens), 10)[0]
        batch["old_per_token_logps"] = now + 0.4 * torch.randn_like(now) + torch.tensor([[-0.4], [0], [0], [0.4]])
    expected = peer._compute_loss(model, batch)

    present = batch["completion_mask"].bool()
    actions = torch.cat([torch.zeros(4, 1), torch.where(present, batch["completion_ids"], -1)], dim=1)[None]
    old = (batch["old_per_token_logps"] * present)[None]
    groups = Groups(inputs, actions, old, torch.arange(4)[None], torch.tensor([rewards]), torch.full((1, 4), 0.25))
    grpo = GRPO(config.algo, policy, arena.env, new_progress(config, arena.env), seed=0)
    turn = policy.turns(inputs)[0]._replace(prompt=tuple(batch["prompt_ids"][0].tolist()))
    with patch.object(policy, "turns", lambda _: [turn]):
        loss = grpo.loss(grpo.estimate(groups), policy(inputs, actions).distribution)

    assert grpo.means.result()["update/clipped"] > 0.1
    assert grpo.means.result()["update/reference_kl"] > 0.01
    assert loss.item() == pytest.approx(expected.item(), rel=1e-3)
    gradients = [
        torch.autograd.grad(value, [weight for name, weight in each.named_parameters() if "lora_" in name])
        for value, each in [(loss, policy), (expected, model)]
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)


def test_groups_that_stay_tied_get_a_warning(capsys):
    words = f"{NETWORK} {toy('Unseeded')} algo.envs=1 algo.group_size=2 algo.epochs=1 total_steps=500 eval.episodes=0"
    train(words)
    assert capsys.readouterr().err.count("groups are tied") == 1
