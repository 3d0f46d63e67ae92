import torch

from opsarena.training.checkpoint import read_checkpoint
from support.runs import QUIET, finish, mean, result_of, start, toy


def test_both_algorithms_learn_on_two_ranks_in_one_sweep(tmp_path):
    words = f"{toy('Match')} model=mlp algo.learning_rate=0.01 algo.rollout_steps=8 total_steps=2000"
    finish(start(f"-m algo=ppo,grpo trainer=ddp_cpu {words} {QUIET} run_dir=sweep"))
    for job in ("sweep/0", "sweep/1"):
        assert mean(result_of(job)) == 1
        first, second = read_checkpoint(tmp_path / job / "checkpoints/last.ckpt")["algorithm"]["ranks"]
        assert set(first["arena"]["env"]["seeds"]).isdisjoint(second["arena"]["env"]["seeds"])


def test_a_language_model_trains_on_two_ranks(tiny_model):
    words = f"algo=grpo model.name={tiny_model()} algo.envs=3 model.pack_tokens=200 total_steps=18"
    finish(start(f"{words} trainer=ddp_cpu {QUIET} eval.episodes=0 run_dir=run"))
    state = torch.load("run/checkpoints/last.ckpt", weights_only=True)["algorithm"]
    assert state["progress"]["counters"]["iterations"] == 3
    assert all(weight.any() for weight in state["policy"].values())


def test_two_ranks_have_one_processs_gradients_and_statistics():
    assert finish(start("", script="tests/support/two_ranks.py")).count("agreed") == 2
