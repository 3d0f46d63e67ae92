from pathlib import Path

import numpy as np
import pytest
import torch

from opsarena.policies.store import read_notes, read_policy
from support.runs import algorithm_in, refusal, stirred_collector, toy, train

BRANCHES = "algo=grpo model=mlp algo.groups=branch algo.group_size=all algo.rollout_steps=1"


def groups_of(words):
    config, collector = stirred_collector(f"{BRANCHES} {words}")
    algorithm = algorithm_in(config, collector)
    collector.expert = algorithm.expert
    return algorithm.collect()


def test_a_trained_network_plays_a_branch_on_or_its_critic_scores_the_rest():
    teaching = "algo.learning_rate=0.01 algo.entropy_bonus=0.2 algo.gamma=1 algo.rollout_steps=16 algo.minibatches=2"
    train(f"{toy('Patience')} {teaching} total_steps=5000 eval.episodes=0", "teacher")
    words = f"{toy('Patience')} algo.envs=1 algo.gamma=1 algo.continuation=teacher"
    assert groups_of(f"{words} algo.horizon=4").returns.tolist() == [[1, 3]]
    assert groups_of(f"{words} algo.horizon=1").returns.tolist() == [[1, 0]]
    critic, scale = read_policy(Path("teacher/policy")).critics[0], read_notes(Path("teacher/policy"))["value_scale"]
    [returns] = groups_of(f"{words} algo.horizon=1 algo.bootstrap=true").returns.tolist()
    assert returns == pytest.approx([1, critic(torch.eye(5))[1].item() * scale])
    assert returns[1] == pytest.approx(3, abs=0.3)


def test_a_scored_branch_is_played_to_its_end_and_earns_the_score_alone():
    words = f"{toy('Graded')} algo.envs=1 env.noop_action=0 algo.continuation=noop algo.horizon=2 algo.gamma=0.5"
    assert groups_of(words).returns.tolist() == [[0, 1]]
    assert groups_of(f"{words} algo.objective=score").returns.tolist() == [pytest.approx([1, 5 / 6])]


@pytest.mark.parametrize("model", ["model=mlp", "model=smollm2_135m model.name={}"])
def test_a_greedy_roll_in_plays_the_likeliest_action(model, tiny_model):
    def played_and_likeliest(roll_in):
        words = f"{BRANCHES} {toy('Gamble')} {model.format(tiny_model())} algo.envs=64 algo.temperature=100"
        config, collector = stirred_collector(f"{words} algo.roll_in={roll_in}")
        groups = algorithm_in(config, collector).collect()
        bets = collector.finished[0]["return"] != 0
        return set(bets.tolist()), {bool(groups.weights[0].argmax())}

    assert played_and_likeliest("sample")[0] == {False, True}
    played, likeliest = played_and_likeliest("greedy")
    assert played == likeliest


def test_more_futures_give_steadier_returns():
    def returns(futures, seed):
        config, collector = stirred_collector(f"{BRANCHES} env=cloud algo.envs=4 algo.horizon=8 algo.futures={futures}")
        collector.restart()
        collector.rng = np.random.default_rng(seed)
        return algorithm_in(config, collector).collect().returns

    few, many = (float((returns(futures, 1) - returns(futures, 2)).abs().mean()) for futures in (2, 128))
    assert 0 < many < few / 3


def test_staggering_spreads_a_batch_over_the_episode():
    words = "env=cloud env.task=easy env.curriculum.enabled=false algo.envs=5 algo.continuation=heuristic"
    together, spread = (groups_of(f"{words} algo.stagger={on}").decisions.inputs.features for on in (False, True))
    assert (len(together[:, 0].unique()), len(spread[:, 0].unique())) == (1, 5)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (f"{toy('Match')} algo.futures=2", "needs a simulator"),
        ("algo.bootstrap=true", "needs a critic"),
        (f"{toy('Match')} algo.continuation=policy algo.objective=score", "ended with no score"),
        ("env=gov algo.objective=score algo.cost_penalties.sla=1", "counts nothing else"),
        ("algo.continuation=heurstic", "neither a run nor one of"),
        ("algo.continuation=policy algo.stride=2", "another algo.continuation"),
    ],
)
def test_a_continuation_that_cannot_work_is_refused(words, cause):
    assert cause in refusal(train, f"{BRANCHES} {words}")
