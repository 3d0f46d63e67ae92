import signal
import socket
from pathlib import Path

import psutil
import pytest
import torch

from opsarena.training.checkpoint import read_checkpoint
from support.runs import QUIET, await_checkpoint, finish, mean, result_of, same_weights, start, toy, train


@pytest.mark.slow
def test_both_algorithms_learn_on_two_ranks_in_one_sweep(tmp_path):
    words = f"{toy('Match')} model=mlp algo.learning_rate=0.01 algo.rollout_steps=8 total_steps=2000"
    train(f"-m algo=ppo,grpo trainer=ddp_cpu {words}", "sweep")
    for job, has_a_critic in [("sweep/0", True), ("sweep/1", False)]:
        assert mean(result_of(job)) == 1
        first, second = read_checkpoint(tmp_path / job / "checkpoints/last.ckpt")["ranks"]
        assert set(first["collector"]["env"]["seeds"]).isdisjoint(second["collector"]["env"]["seeds"])
        assert ("scaler" in first, "scaler" in second) == (has_a_critic, has_a_critic)  # both ran this job's algorithm


@pytest.mark.slow
def test_a_language_model_trains_on_two_ranks_in_mixed_precision(tiny_model):
    words = f"algo=grpo model.name={tiny_model()} model.dtype=float32 algo.envs=3 model.pack_tokens=200 total_steps=18"
    train(f"{words} trainer=ddp_cpu trainer.precision=bf16-mixed eval.episodes=0")
    state = torch.load("run/checkpoints/last.ckpt", weights_only=True)
    assert state["progress"]["iterations"] == 3
    assert all(weight.any() for weight in state["state_dict"].values())


def test_two_ranks_have_one_processs_gradients_and_statistics(tiny_model):
    assert finish(start(tiny_model(), script="tests/support/two_ranks.py")).count("agreed") == 2


@pytest.mark.slow
def test_two_ranks_resume_exactly_after_any_signal_and_so_do_two_nodes():
    words = f"{QUIET} model=lstm algo=ppo_lag env=gov algo.envs=4 algo.minibatches=2 total_steps=20000"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1])}
    nodes = [start(f"{words} trainer.num_nodes=2 run_dir=nodes", NODE_RANK=rank, **address) for rank in "01"]
    assert ["Saved in" in finish(node) for node in nodes] == [True, False]

    command = f"{words} trainer=ddp_cpu run_dir=run"
    for rank, number in [(0, signal.SIGTERM), (1, signal.SIGTERM), (0, signal.SIGKILL)]:
        process = start(f"{command} trainer.checkpoint_seconds=1e-9")
        await_checkpoint(process)
        both = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        both[rank].send_signal(number)
        said = finish(process, status=143 if number == signal.SIGTERM else -number)
        assert number == signal.SIGKILL or ("resume=" in said and "Traceback" not in said)
        assert not Path("run/policy").exists()
        command = "resume=run"
    train("resume=run")
    assert same_weights("run/policy", "nodes/policy")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("trainer", ["gpu", "ddp"])
@pytest.mark.parametrize("model", ["model=lstm", "model=gpt2 model.name={}", "model=llama3_8b model.name={}"])
def test_it_learns_on_gpus(tiny_model, model, trainer, precision):
    words = f"{toy('Match')} algo=grpo {model.format(tiny_model())} algo.groups=branch algo.group_size=all"
    options = f"algo.learning_rate=0.003 algo.entropy_bonus=0.5 total_steps={1200 * torch.cuda.device_count()}"
    assert mean(train(f"{words} {options} trainer={trainer} trainer.precision={precision}")) == 1
