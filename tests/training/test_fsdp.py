import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from opsarena.training.checkpoint import read_checkpoint
from support.prompts import SUMS, write_prompts
from support.runs import (
    EVERY_ITERATION,
    QUIET,
    await_checkpoint,
    evaluate,
    finish,
    refusal,
    result_of,
    same_weights,
    start,
    train,
    weights_of,
)

TEXT = "env=prompts env.data=data.jsonl env.rewards=[support.prompts:letters]"
TEXT += " model.max_new_tokens=6 algo.learning_rate=0.003"


@pytest.mark.slow
def test_two_shards_have_one_processs_gradients_and_each_half_of_the_weights(tiny_model):
    assert finish(start(tiny_model(), script="tests/support/two_shards.py")).count("agreed") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["algo=grpo algo.envs=1 algo.group_size=4 model.lora=null algo.kl_penalty=0.01", "model=gpt2 algo.envs=4"]
)
def test_shards_train_as_replicas_do_and_resume_exactly_after_a_kill(tiny_model, case):
    write_prompts(SUMS)
    words = f"{QUIET} {case} model.name={tiny_model()} model.dtype=float32 {TEXT} total_steps=64 eval.every=32"
    finish(start(f"{words} trainer=fsdp_cpu run_dir=unbroken"))
    process = start(f"{words} trainer=fsdp_cpu run_dir=run {EVERY_ITERATION} trainer.keep_checkpoints=2")
    await_checkpoint(process, 3)
    process.kill()
    finish(process, status=-signal.SIGKILL)
    assert not Path("run/policy").exists()
    finish(start("resume=run trust_code=true"))
    assert same_weights("run/policy", "unbroken/policy") and same_weights("run/best", "unbroken/best")
    assert not same_weights("run/policy", "run/untrained")

    named = {read_checkpoint(path)["shards"] for path in Path("run/checkpoints").glob("*.ckpt")}
    assert named == {path.name for path in Path("run/checkpoints/shards").iterdir()} and len(named) == 2
    whole = sum(weight.numel() for weight in weights_of("run/policy").values())
    for shard in map(read_checkpoint, Path("run/checkpoints/shards", min(named)).iterdir()):
        moments = [state["exp_avg"] for state in shard["optimizer_states"][0]["state"].values()]
        for tensors in (shard["state_dict"].values(), moments):
            assert sum(map(torch.numel, tensors)) / whole == pytest.approx(0.5, abs=0.02)

    assert (
        evaluate("run=run trust_code=true")["policies"] == result_of("run")["policies"]
    )  # one process plays what two shared
    if "lora=null" in case:
        tuned = AutoModelForCausalLM.from_pretrained("run/policy")
        torch.testing.assert_close(dict(tuned.named_parameters()), weights_of("run/policy"), atol=0, rtol=0)
        finish(start(f"{words} trainer=ddp_cpu run_dir=replicas eval.episodes=0"))
        torch.testing.assert_close(weights_of("run/policy"), weights_of("replicas/policy"), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "language models"),
        ("algo=grpo model.four_bit=true", "4 bits"),
        ("algo=grpo trainer.precision=16-mixed", "bf16"),
    ],
)
def test_what_cannot_be_sharded_is_refused(words, cause):
    assert cause in refusal(train, f"trainer=fsdp_cpu {words}")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("words", ["", "model.lora=null"])
def test_it_trains_sharded_on_gpus(tiny_model, words):
    write_prompts(SUMS)
    train(f"algo=grpo model.name={tiny_model()} {TEXT} {words} algo.envs=2 total_steps=200 trainer=fsdp")
    assert not same_weights("run/policy", "run/untrained")
