import numpy as np
import pytest
import torch

from opsarena.policies.reflex import Reflex
from opsarena.types import Observation
from support.runs import stirred_arena, toy

DRAWS = 4000


@pytest.mark.parametrize(
    "words",
    [
        "env=cloud algo.temperature=0.5",
        "env=civic algo.temperature=2",
        "env=sensors model.share_parameters=false",
        "env=gym env.id=Taxi-v4",
        toy("Nested"),
    ],
)
def test_it_samples_from_the_policys_own_distribution(words):
    _, arena = stirred_arena(f"{words} algo.envs=1")
    arena.restart()
    policy, observation = arena.policy, arena.env.observe()
    inputs = arena.actor.inputs(observation, observation.active)
    if policy.normaliser:
        policy.normaliser.mean += 0.5
        policy.normaliser.variance *= 0.3
    many = Observation(*(np.repeat(array, DRAWS, axis=0) for array in observation[:3]))
    with torch.no_grad():
        expected = policy(inputs).distribution
        actions = torch.from_numpy(Reflex(policy, many, np.random.default_rng(0))(many)[:, observation.active[0]])

    for field, log_probs in enumerate(expected.fields):
        shares = torch.nn.functional.one_hot(actions[..., field].long(), log_probs.shape[1]).float().mean(dim=0)
        chances = log_probs.exp()
        assert ((shares - chances).abs() <= 5 * (chances / DRAWS).sqrt() + (chances > 0) / DRAWS).all()
    if policy.layout.low:
        noise = (actions[..., len(expected.fields) :] - expected.mean) / expected.log_std.exp()
        assert noise.mean(dim=0).abs().max() < 0.08
        assert (noise.std(dim=0) - 1).abs().max() < 0.06
