import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common.buffers import RolloutBuffer

from opsarena.algos.advantages import centred, generalised_advantages

STEPS, LANES, GAMMA = 40, 5, 0.9


@pytest.fixture
def batch():
    rng = np.random.default_rng(0)
    done = rng.random((STEPS, LANES)) < 0.15
    truncated = done & (rng.random((STEPS, LANES)) < 0.5)
    return {
        "rewards": rng.normal(size=(STEPS, LANES, 1)),
        "values": rng.normal(size=(STEPS + 1, LANES, 1)),
        "acted": np.ones((STEPS + 1, LANES), dtype=bool),
        "done": done,
        "bootstraps": rng.normal(size=(STEPS, LANES, 1)) * truncated[..., None],
    }


def test_gae_agrees_with_stable_baselines(batch):
    buffer = RolloutBuffer(STEPS, Box(0, 1), Discrete(2), "cpu", gae_lambda=0.8, gamma=GAMMA, n_envs=LANES)
    buffer.rewards[:] = (batch["rewards"] + GAMMA * batch["bootstraps"])[..., 0]  # its way with truncations
    buffer.values[:] = batch["values"][:-1, :, 0]
    buffer.episode_starts[1:] = batch["done"][:-1]
    buffer.compute_returns_and_advantage(torch.tensor(batch["values"][-1]), batch["done"][-1])
    ours = generalised_advantages(**batch, gamma=GAMMA, lam=0.8)
    np.testing.assert_allclose(ours[..., 0], buffer.advantages, atol=1e-5)


def test_lambda_one_gives_the_discounted_return(batch):
    batch["done"][:], batch["bootstraps"][:] = False, 0
    batch["done"][-1] = True
    returns = (GAMMA ** np.arange(STEPS)[:, None, None] * batch["rewards"]).sum(axis=0)
    ours = generalised_advantages(**batch, gamma=GAMMA, lam=1.0)
    np.testing.assert_allclose(ours[0] + batch["values"][0], returns)


def test_waiting_is_the_same_as_not_being_there(batch):
    """Each step is split in two, with the agent waiting through the second half, in which any ending falls."""
    split = {name: np.repeat(array, 2, axis=0) for name, array in batch.items()}
    split["rewards"] /= 2
    split["values"], split["acted"] = split["values"][:-1], split["acted"][:-1]
    split["acted"][1::2], split["values"][1::2], split["done"][::2] = False, 99.0, False
    whole, halves = (generalised_advantages(**each, gamma=GAMMA, lam=0.8) for each in (batch, split))
    np.testing.assert_allclose(halves[::2], whole)


def test_a_decision_with_no_known_outcome_is_only_a_bootstrap(batch):
    batch["acted"][-1], batch["done"][-2:] = False, False
    shorter = {name: array[:-1] for name, array in batch.items()}
    ours = generalised_advantages(**batch, gamma=GAMMA, lam=0.8)
    assert not ours[-1].any()
    np.testing.assert_allclose(ours[:-1], generalised_advantages(**shorter, gamma=GAMMA, lam=0.8))


def test_weighted_groups_match_repeated_samples():
    weighted = centred(torch.tensor([[1.0, 5.0]]), torch.tensor([[0.75, 0.25]]))
    repeated = centred(torch.tensor([[1.0, 1.0, 1.0, 5.0]]), torch.full((1, 4), 0.25))
    assert weighted[0].tolist() == repeated[0][:, 2:].tolist() == [[-1.0, 3.0]]
    assert weighted[1].item() == repeated[1].item() == 3.0
