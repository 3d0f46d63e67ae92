from pathlib import Path

import pytest

from opsarena.training.folder import RunFolder
from opsarena.training.tracking import connect
from support.runs import evaluate, mean, refusal, toy, train


def test_a_run_in_mlflow_from_start_to_resume_to_evaluation():
    words = "env.task=hard algo.envs=8 total_steps=2048 eval.every=512 logger=mlflow"
    result = train(words)
    assert Path("mlflow.db").exists()
    (client, _), run_id = connect(), RunFolder.open("run").read_run_id()
    run = client.get_run(run_id)

    def history(name):
        return {point.step: point.value for point in client.get_metric_history(run_id, name)}

    assert run.info.status == "FINISHED"
    assert run.data.params["algo.envs"] == "8"
    assert run.data.tags["version.torch"]
    assert run.data.metrics["test/score"] == mean(result, "score")
    assert run.data.metrics["test/versus/random/low"] == result["versus"]["random"]["low"]
    assert (
        list(history("validation/score"))
        == list(history("validation/baselines/heuristic"))
        == [0, 512, 1024, 1536, 2048]
    )
    assert sorted(set(history("curriculum/level").values())) == [0, 1, 2]
    assert (min(history("train/length").values()), max(history("train/length").values())) == (15, 60)
    names = {artifact.path for artifact in client.list_artifacts(run_id)}
    assert names == {
        "config.yaml",
        "policy",
        "best",
        "untrained",
        "result.json",
        "episodes.csv",
        "learning_curve.png",
    }

    assert evaluate(f"run={run_id}") == result
    assert "has no run" in refusal(evaluate, f"run={'a' * 32}")
    train("resume=run total_steps=2560")
    assert max(history("validation/score")) == 2560
    assert client.get_run(run_id).data.tags["resumed_with.total_steps"] == "2560"

    with pytest.warns():
        refusal(
            lambda words: train(words, "bad"),
            f"{toy('Faulty')} env.kwargs.fault=reward logger=mlflow eval.episodes=0",
        )
    assert client.get_run(RunFolder.open("bad").read_run_id()).info.status == "FAILED"
