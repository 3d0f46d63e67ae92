import signal
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from opsarena.training.monitor import Monitor
from support.runs import QUIET, finish, refusal, result_of, same_weights, start, toy, train

EVERY_ITERATION = "trainer.checkpoint_seconds=1e-9"


def crash(words, after):
    """Train into `run`, and die in iteration `after + 1`."""
    update = Monitor.update

    def dying(monitor):
        if monitor.progress.iterations > after:
            raise ConnectionAbortedError
        update(monitor)

    with patch.object(Monitor, "update", dying), pytest.raises(ConnectionAbortedError):
        train(f"{words} {EVERY_ITERATION}")


def await_checkpoint(process):
    while not Path("run/checkpoints/last.ckpt").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


@pytest.mark.parametrize(
    "words",
    [
        "env.task=hard model=lstm algo.envs=8 algo.rollout_steps=20 total_steps=1280",
        "env=gov algo=ppo_lag algo.envs=4 algo.rollout_steps=70 total_steps=2000",
        "env=gym env.id=Taxi-v4 algo.envs=4 algo.epochs=2 algo.rollout_steps=70 total_steps=2000",
        "env=sensors algo=grpo model=mlp algo.envs=2 algo.kl_penalty=0.1 total_steps=56",
        "algo=grpo model.name=TINY algo.envs=2 total_steps=12 eval.episodes=0",
    ],
)
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(tiny_model, words):
    words = words.replace("TINY", tiny_model())
    unbroken = train(words, "unbroken")
    crash(words, after=3)
    resumed = train("resume=run")
    assert same_weights("run/policy", "unbroken/policy")
    if unbroken:
        assert same_weights("run/best", "unbroken/best")
        assert resumed["policies"] == unbroken["policies"]


def test_two_ranks_save_on_a_signal_and_resume_exactly():
    words = f"{QUIET} trainer=ddp_cpu model=lstm algo.envs=8 algo.minibatches=2 total_steps=30000"
    finish(start(f"{words} run_dir=unbroken"))
    process = start(f"{words} run_dir=run")
    await_checkpoint(process)
    process.send_signal(signal.SIGTERM)
    assert "resume=" in finish(process, status=143)
    assert not Path("run/policy").exists()
    finish(start("resume=run"))
    assert same_weights("run/policy", "unbroken/policy")


def test_ctrl_c_saves_and_a_second_trainer_is_kept_out():
    process = start(f"{QUIET} algo.envs=8 total_steps=1000000000 run_dir=run")
    await_checkpoint(process)
    assert "Another process" in refusal(train, "resume=run")
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(process, status=130)


def test_a_finished_run_can_be_extended_but_not_changed():
    first = train("algo.envs=2 total_steps=64")
    assert train("resume=run")["policies"] == first["policies"]
    assert train("resume=run total_steps=192")["env_steps"] == 192
    assert "cannot change" in refusal(train, "resume=run algo.envs=4")
    assert "is in use" in refusal(train, "debug=smoke")
    assert result_of("run")["env_steps"] == 192


def test_episodes_that_cannot_be_replayed_start_again_with_a_warning(capsys):
    crash(f"{toy('Unseeded')} algo.envs=2 algo.rollout_steps=5 total_steps=40", after=1)
    assert "trust_code=true" in refusal(train, "resume=run")
    assert train("resume=run trust_code=true")["env_steps"] == 40
    assert "start again" in capsys.readouterr().err


def test_a_damaged_checkpoint_is_refused():
    train("debug=smoke")
    path = Path("run/checkpoints/last.ckpt")
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 200] = b"x" * 200
    path.write_bytes(data)
    assert "damaged" in refusal(train, "resume=run total_steps=500")
