import io
import json

import numpy as np
import pyarrow.parquet as pq
import torch

from opsarena.evaluation.episodes import play
from opsarena.evaluation.transcripts import MOST_ITERATIONS, SAMPLED_AT_A_TIME, TrainingSample, Transcripts
from support.scoreboard import Echo, saying

RIGHT, WRONG = saying(str), saying(lambda seed: "no", "length")


def test_each_episode_has_its_own_conversation_and_totals_across_batches(tmp_path):
    env, seeds = Echo(2), np.arange(10, 15)
    transcripts = Transcripts(env)
    episodes = transcripts.play("right", env, RIGHT, seeds)
    transcripts.play("wrong", env, WRONG, seeds)
    transcripts.write(tmp_path / "file")
    rows = pq.read_table(tmp_path / "file").to_pylist()
    assert [(row["policy"], row["seed"]) for row in rows] == [(name, s) for name in ("right", "wrong") for s in seeds]
    assert [row["reward"] for row in rows[:5]] == episodes["return"].tolist()
    for row in rows:
        replies, right = 1 + row["seed"] % 3, row["policy"] == "right"
        text = str(row["seed"]) if right else "no"
        said = [message["content"] for message in json.loads(row["messages"])]
        assert said == [str(row["seed"]), *[text, "again"] * (replies - 1), text]
        assert (row["rewards/right"], row["rewards/effort"]) == (replies * right, -replies / 4)
        assert (row["reply"], row["finish_reason"]) == (text, "stop" if right else "length")


def test_against_an_opponent_the_players_seat_rotates_and_is_the_one_kept():
    env = Echo(3, ("first", "second"))
    transcripts = Transcripts(env)
    episodes = transcripts.play("right", env, RIGHT, np.arange(4), opponent=WRONG)
    assert episodes["return"].tolist() == [0.75, 1.5, 2.25, 0.75] and episodes["metrics/won"].all()
    kept = [(row["agent"], row["reply"]) for row in transcripts.rows]
    assert kept == [("first", "0"), ("second", "1"), ("first", "2"), ("second", "3")]


def iterate(sample, env, iterations):
    for iteration in iterations:
        play(env, RIGHT, 100 * iteration + np.arange(env.size), watch=lambda *step: sample.watch(env, *step))
        sample.keep(iteration)


def test_the_training_sample_is_bounded_evenly_spread_and_the_same_after_a_resume(tmp_path):
    env = Echo(12)
    whole, before, after = TrainingSample(env), TrainingSample(env), TrainingSample(env)
    iterate(whole, env, range(200))
    iterate(before, env, range(71))
    torch.save(before.state_dict(), file := io.BytesIO())
    after.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    iterate(after, env, range(71, 200))
    whole.write(tmp_path / "whole")
    after.write(tmp_path / "resumed")
    table = pq.read_table(tmp_path / "whole")
    assert table == pq.read_table(tmp_path / "resumed")
    assert table["env_steps"].to_pylist() == np.repeat(range(0, 200, 4), SAMPLED_AT_A_TIME).tolist()
    assert len(table) <= MOST_ITERATIONS * SAMPLED_AT_A_TIME
    for row in table.to_pylist():
        assert len(json.loads(row["messages"])) == 2 * (1 + int(row["reply"]) % 3)  # it had finished


def test_a_second_test_replaces_the_first_and_keeps_the_training_sample(tmp_path):
    env, path = Echo(2), tmp_path / "file"
    iterate(sample := TrainingSample(env), env, [7])
    sample.write(path)
    for name in ("old", "new"):
        transcripts = Transcripts(env)
        transcripts.play(name, env, saying(lambda seed: "half \ud83d"), np.arange(2))
        transcripts.write(path)
    rows = [(row["split"], row["policy"], row["reply"]) for row in pq.read_table(path).to_pylist()]
    assert rows == [("train", "trained", "700"), ("train", "trained", "701"), *[("test", "new", "half ?")] * 2]
