import numpy as np
import pytest
import torch

from opsarena.algos.progress import Progress
from opsarena.algos.sb3 import CollectorVecEnv, build_trainer, export
from opsarena.algos.schedule import Budget
from opsarena.policies.networks.actor import Actor
from support.runs import mean, stirred_collector, toy, train

SHORT = "algo.rollout_steps=16 algo.epochs=4 algo.minibatches=2 algo.learning_rate=0.01"


@pytest.mark.parametrize(
    "words",
    [
        "algo=sb3_maskable env=cloud",
        "algo=sb3_maskable env=delegation",
        "algo=sb3_recurrent env=cloud",
        "algo=sb3_recurrent env=gym env.id=Pendulum-v1",
    ],
)
def test_the_exported_policy_acts_as_the_original_does(words):
    config, collector = stirred_collector(f"{words} algo.envs=4")
    policy, env = collector.policy, CollectorVecEnv(collector, collector.policy)
    peer = build_trainer(config.algo, env, Progress(Budget(config.total_steps)), seed=0)
    with torch.no_grad():
        for parameter in peer.policy.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    export(peer.policy, policy)
    ours, seen, memory = Actor(policy, 4, None), env.reset(), None
    for _ in range(6):
        masks = {"action_masks": env.env_method("action_masks")} if "maskable" in words else {}
        actions, memory = peer.predict(seen, memory, deterministic=True, **masks)
        expected = ours(collector.env.observe())
        env.step_async(actions)
        np.testing.assert_allclose(expected, env._actions, atol=1e-4)
        seen, _, done, _ = env.step_wait()
        if done.any():
            break


def test_maskable_ppo_learns_within_the_masks():
    result = train(f"algo=sb3_maskable {toy('Match')} total_steps=2500 {SHORT}")
    assert (mean(result), result["env_steps"]) == (1, 2560)


def test_recurrent_ppos_masked_choices_count_as_illegal():
    result = train(f"algo=sb3_recurrent {toy('Match')} total_steps=1500 {SHORT}")
    assert result["policies"]["trained"]["illegal_rate"] == 1  # with no no-op to stand in, it pays 5
