"""Each algorithm learns a text task, from a model with random weights."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

from opsarena.training.checkpoint import read_checkpoint
from support.prompts import PROMPTS, named, write_prompts
from support.runs import evaluate, mean, refusal, train

PARROT = "env=gym env.id=support.talkers:Parrot env.reply.choices=[red,green,blue] algo.entropy_bonus=0.1"
QUICK = "model.lora=null model.max_new_tokens=4 algo.learning_rate=0.003 eval.every=0"


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo", ["grpo", "dapo algo.skip_cut_off=false", "dr_grpo", "gspo", "rloo", "ppo", "reinforce"]
)
def test_it_learns_to_write_what_a_reward_pays_for(tiny_model, algo):
    def digits(completions, **kwargs):
        return [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]

    write_prompts()
    words = f"model=gpt2 model.name={tiny_model()} {PROMPTS} env.rewards=[{named(digits)}] {QUICK}"
    result = train(f"algo={algo} {words} total_steps=1600")
    assert mean(result, policy="untrained") < 0.5 < 0.9 < mean(result)


@pytest.mark.slow
def test_it_learns_every_turn_of_a_conversation(tiny_model):
    result = train(f"algo=grpo model.name={tiny_model()} {PARROT} {QUICK} algo.learning_rate=0.001 total_steps=6000")
    assert mean(result, "score") == 1 and result["versus"]["untrained"]["low"] > 0


def test_the_answers_teach_and_the_run_is_evaluated_again(tiny_model):
    write_prompts([{"prompt": f"{n} {word}", "answer": word} for n in range(40) for word in ("idle", "busy")])
    words = f"model.name={tiny_model()} {PROMPTS} env.rewards=[exact_match] {QUICK}"
    result = train(f"algo=sft {words} algo.examples=64 algo.epochs=6")
    assert [mean(result, policy=name) for name in ("trained", "untrained")] == [1, 0]
    assert evaluate("run=run")["policies"] == result["policies"]


def test_a_reward_that_fails_in_training_leaves_a_run_that_can_go_on(tiny_model):
    def flaky(completions, trainer_state, **kwargs):
        assert not (broken and trainer_state.global_step == 2), "no luck"
        return [len(text) for text in completions]

    write_prompts()
    broken, words = True, f"{PROMPTS} env.rewards=[{named(flaky)}] {QUICK} trainer.checkpoint_seconds=1e-9"
    message = refusal(train, f"algo=grpo model.name={tiny_model()} {words} total_steps=128")
    assert "flaky" in message and "data.jsonl, line" in message
    assert read_checkpoint(Path("run/checkpoints/last.ckpt"))["progress"]["env_steps"] == 64
    broken = False
    assert train("resume=run trust_code=true")["env_steps"] == 128
    sample = pq.read_table("run/completions.parquet", filters=[("split", "==", "train")])
    assert set(sample["env_steps"].to_pylist()) == {32, 64, 96, 128}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("algo=ppo", "needs a language model"),
        ("algo=grpo model.history=2", "whole conversation"),
        ("algo=grpo algo.group_size=all", "must be a number"),
        ("algo=sft algo.teacher=heuristic", "no heuristic"),
        ("algo=grpo model.name=TINY model.reasoning=true env.reply.choices=[1,2]", "no room for a thought"),
    ],
)
def test_what_cannot_work_on_text_is_refused(tiny_model, words, said):
    write_prompts()
    assert said in refusal(train, f"{words.replace('TINY', tiny_model())} {PROMPTS}")
    assert not Path("run").exists()
