"""Runs that earlier releases wrote. Add a folder for each new format, and never change the old ones."""

import json
import shutil
from pathlib import Path

import pytest

from opsarena.training.checkpoint import read_checkpoint
from support.runs import evaluate, mean, result_of, same_weights, stirred_collector, train

RUNS = sorted(Path(__file__).parents[1].glob("released/*/*/"))


@pytest.mark.parametrize("source", RUNS, ids=lambda run: f"{run.parent.name}-{run.name}")
def test_a_released_run_is_evaluated_and_resumed(source, tiny_model):
    shutil.copytree(source, "run")
    Path("base").symlink_to(tiny_model())  # the name of a language model's base, which is rebuilt and so may differ
    saved, again = result_of("run"), evaluate("run=run")
    assert list(again["policies"]) == list(saved["policies"])
    kind = json.loads(Path("run/policy/policy.json").read_text())["model"]["kind"]
    for policy in saved["policies"].keys() - ({"trained", "untrained"} if kind == "language" else set()):
        assert mean(again, policy=policy) == pytest.approx(mean(saved, policy=policy), rel=1e-4)
    assert train(f"resume=run total_steps={2 * saved['env_steps']}")["env_steps"] == 2 * saved["env_steps"]
    assert not same_weights("run/policy", source / "policy")


def test_past_turns_that_were_saved_as_numbers_are_in_the_next_prompt(tiny_model):
    source = next(run for run in RUNS if run.name == "history")
    _, collector = stirred_collector(
        f"algo=grpo model.name={tiny_model()} algo.envs=2 env.scenario.steps=6 model.history=2"
    )
    collector.load_state_dict(read_checkpoint(source / "checkpoints/last.ckpt")["algorithm"]["ranks"][0]["arena"])
    lines = collector.env.observe().turns[0, 0].messages[1]["content"].splitlines()
    assert [line for line in lines if line in ("Earlier:", "Now:")] == ["Earlier:", "Earlier:", "Now:"]
    assert lines[lines.index("Now:") - 5 : lines.index("Now:")] == [
        "idle needed tiny fox",
        "quiet exposed huge owl",
        "busy critical tiny bear",
        "idle huge wolf",
        "You replied: fox upsize",
    ]
