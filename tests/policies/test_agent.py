import csv
import json
from pathlib import Path

import gymnasium
import pytest

from opsarena import UsageError, load_policy
from support import toys
from support.runs import toy, train


@pytest.mark.parametrize(
    ("words", "make"),
    [
        ("env=cloud model=lstm", lambda: gymnasium.make("opsarena/Cloud-v1")),
        ("env=civic", lambda: gymnasium.make("opsarena/Civic-v1", task="stabilize_economy")),
        (toy("Nested"), toys.Nested),
        (f"{toy('Match')} env.kwargs.convention=observation", lambda: toys.Match("observation")),
        ("algo=grpo model.name=TINY", lambda: gymnasium.make("opsarena/Cloud-v1", task="easy")),
    ],
)
def test_a_loaded_policy_replays_the_runs_episodes_in_a_users_loop(tiny_model, words, make):
    train(f"{words.replace('TINY', tiny_model())} algo.envs=4 total_steps=8 eval.episodes=3 eval.every=0")
    rows = [
        row for row in csv.DictReader(Path("run/episodes.csv").read_text().splitlines()) if row["policy"] == "trained"
    ]
    agent, env = load_policy("run"), make()
    assert len(rows) == 3
    for row in rows:
        agent.reset()
        (observation, info), total, over = env.reset(seed=int(row["seed"])), 0.0, False
        while not over:
            observation, reward, over, _, info = env.step(agent.act(observation, info))
            total += reward
        assert total == pytest.approx(float(row["return"]), abs=1e-3)


def test_each_agent_acts_in_its_own_space():
    train("env=pettingzoo env.id=support.toys:Relay debug=smoke")
    agent, env = load_policy("run/best", mode="sample"), toys.Relay()
    observations, _ = env.reset(seed=0)
    assert all(agent.act(seen, agent=name) in env.action_space(name) for name, seen in observations.items())
    with pytest.raises(UsageError, match="agent=NAME"):
        agent.act(observations["stayer"])


def test_a_damaged_or_newer_policy_is_refused():
    train(f"{toy('Match')} debug=smoke")
    assert load_policy("run").act(5, mask=[0, 0, 1, 0, 0]) == 7
    Path("run/best/weights.safetensors").write_bytes(b"nonsense")
    with pytest.raises(UsageError, match="damaged"):
        load_policy("run/best")
    manifest = Path("run/policy/policy.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(UsageError, match="Upgrade opsarena"):
        load_policy("run")
    with pytest.raises(UsageError, match="no saved policy"):
        load_policy("elsewhere")


def test_a_batch_acts_as_its_rows_would_alone_each_with_its_own_memory():
    train("model=lstm algo.envs=4 algo.learning_rate=0.01 total_steps=256 eval.episodes=0")
    envs, together = gymnasium.make_vec("opsarena/Cloud-v1", 3, scenario={"steps": 6}), load_policy("run")
    alone, (observations, info) = [load_policy("run") for _ in range(3)], envs.reset(seed=0)
    for step in range(12):
        actions = together.act_batch(observations, info)
        assert actions.tolist() == [
            each.act(*row[:1], mask=row[1]) for each, *row in zip(alone, observations, info["action_mask"], strict=True)
        ]
        observations, _, _, _, info = envs.step(actions)
        if step % 4 == 3:
            together.reset([False, True, False]), alone[1].reset()
    with pytest.raises(UsageError, match="remembers 3 episode"):
        together.act(observations[0])
    with pytest.raises(UsageError, match="3 observations and 2 masks"):
        together.act_batch(observations, mask=info["action_mask"][:2])
