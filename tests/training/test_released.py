"""Runs that earlier releases wrote. Add a folder for each new format, and never change the old ones."""

import json
import shutil
from pathlib import Path

import pytest

from support.runs import evaluate, mean, result_of, same_weights, train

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
