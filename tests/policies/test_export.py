"""A policy that has left gives the actions that `load_policy` gives."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import Request, urlopen

import gymnasium
import mlflow
import numpy as np
import onnxruntime
import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from opsarena import load_policy
from opsarena.cli import export as export_command
from opsarena.envs.sensors import parallel_env
from opsarena.envs.spaces import leaf_values
from opsarena.policies.portable import named_leaves
from opsarena.policies.store import read_policy
from opsarena.tracking.mlflow_store import connect
from support import toys
from support.prompts import PROMPTS, write_prompts
from support.runs import ROOT, call, refusal, run_id_of, toy, train

BRIEF = "algo.envs=4 algo.learning_rate=0.01 total_steps=256 eval.episodes=0"


def export(words):
    call(export_command, *words.split())


def cloud():
    return gymnasium.make("opsarena/Cloud-v1")


def onnx_function(words=""):
    export(f"run=run format=onnx out=policy.onnx {words}")
    session = onnxruntime.InferenceSession("policy.onnx")
    names, wanted = ([each.name for each in ends] for ends in (session.get_outputs(), session.get_inputs()))
    return lambda inputs: dict(zip(names, session.run(None, {name: inputs[name] for name in wanted}), strict=True))


def inputs_of(space, observation, mask, memory):
    leaves = zip(named_leaves(space, "observation"), leaf_values(space, observation), strict=True)
    inputs = {
        name: np.array([value], np.float32 if leaf.__class__ is gymnasium.spaces.Box else int)
        for (name, leaf), value in leaves
    }
    return inputs | ({} if mask is None else {"action_mask": np.array([mask], bool)}) | memory


def require_same_episode(function, env, memory_size=0, choices=0):
    policy, (observation, info), over = load_policy("run", trust_code=True), env.reset(seed=3), False
    memory, played = {"memory": np.zeros((1, memory_size), np.float32)} if memory_size else {}, set()
    while not over:
        mask = info.get("action_mask", np.ones(choices) if choices else None)
        outputs, action = (
            function(inputs_of(env.observation_space, observation, mask, memory)),
            policy.act(observation, info),
        )
        for (name, _), part in zip(
            named_leaves(env.action_space, "action"), leaf_values(env.action_space, action), strict=True
        ):
            np.testing.assert_allclose(outputs[name][0], part, atol=1e-5)
        memory = memory and {"memory": np.array(outputs["next_memory"], np.float32)}
        observation, _, ended, cut, info = env.step(action)
        over, played = ended or cut, played | {str(action)}
    return len(played)


@pytest.mark.parametrize(
    ("words", "make", "memory"),
    [
        ("model=lstm", cloud, 128),
        ("env=civic", lambda: gymnasium.make("opsarena/Civic-v1", task="stabilize_economy"), 0),
        pytest.param("model=set", cloud, 0, marks=[pytest.mark.slow, pytest.mark.thorough]),
        pytest.param("algo=sb3_recurrent", cloud, 128, marks=[pytest.mark.slow, pytest.mark.thorough]),
        pytest.param("model._target_=examples.gru.Gru", cloud, 64, marks=[pytest.mark.slow, pytest.mark.thorough]),
        pytest.param(
            "env=gym env.id=Pendulum-v1",
            lambda: gymnasium.make("Pendulum-v1"),
            0,
            marks=[pytest.mark.slow, pytest.mark.thorough],
        ),
    ],
)
def test_onnxruntime_plays_a_whole_episode_alike(words, make, memory, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    train(f"{words} {BRIEF}")
    assert require_same_episode(onnx_function("trust_code=true"), make(), memory) > 1


def test_nested_spaces_have_a_tensor_for_each_part():
    train(f"{toy('Nested')} {BRIEF}")
    choices = sum(read_policy(Path("run/policy")).env_spec.choices)
    assert require_same_episode(onnx_function(), toys.Nested(), choices=choices)


@pytest.mark.slow
@pytest.mark.thorough
def test_one_agent_of_a_team_is_exported():
    train(f"env=sensors {BRIEF}")
    env, policy = parallel_env(), load_policy("run")
    observations, infos = env.reset(seed=1)
    name = env.agents[-1]
    assert "agent=NAME" in refusal(export, "run=run format=onnx out=policy.onnx")
    function = onnx_function(f"agent={name}")
    while env.agents:
        actions = {agent: policy.act(observations[agent], infos[agent], agent=agent) for agent in env.agents}
        mask = np.concatenate([np.ravel(infos[name]["action_mask"])])
        assert (
            function(inputs_of(env.observation_space(name), observations[name], mask, {}))["action"][0].tolist()
            == actions[name].tolist()
        )
        observations, _, _, _, infos = env.step(actions)


@pytest.mark.parametrize(
    ("words", "memory"), [("model=lstm", 128), ("algo=grpo model.name=TINY env.task=medium total_steps=4", 0)]
)
def test_the_logged_model_plays_a_whole_episode_alike(tiny_model, words, memory, monkeypatch):
    train(f"{BRIEF} {words.replace('TINY', tiny_model())} logger=mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", connect()[1])
    model = mlflow.pyfunc.load_model(f"runs:/{run_id_of('run')}/model")
    assert model.metadata.signature.inputs.input_names()[:2] == ["observation", "action_mask"]
    assert require_same_episode(model.predict, cloud(), memory) > 1


@pytest.mark.slow
def test_mlflows_server_plays_a_whole_episode_alike(monkeypatch):
    train(f"model=lstm {BRIEF} logger=mlflow")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", connect()[1])
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    command = (
        f"mlflow models serve -m runs:/{run_id_of('run')}/model --env-manager local --host 127.0.0.1 --port {port}"
    )

    def served(inputs):
        body = json.dumps({"inputs": {name: array.tolist() for name, array in inputs.items()}}).encode()
        with urlopen(
            Request(f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"})
        ) as reply:
            return json.load(reply)["predictions"]

    with subprocess.Popen(command.split()) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if server.poll() is not None or probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            assert require_same_episode(served, cloud(), 128) > 1
        finally:
            for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                process.kill()


@pytest.mark.parametrize("lora", ["", "model.lora=null"])
def test_a_merged_model_is_an_ordinary_one_with_the_same_logits(tiny_model, lora):
    write_prompts()
    train(f"algo=grpo model.name={tiny_model()} model.max_new_tokens=6 {PROMPTS} {lora} {BRIEF}")
    assert "use format=merged" in refusal(export, "run=run format=onnx out=merged")
    export("run=run format=merged out=merged")
    assert "exists already" in refusal(export, "run=run format=merged out=merged")
    assert not list(Path("merged").glob("adapter*"))
    tokenizer, (merged, base) = (
        AutoTokenizer.from_pretrained("merged"),
        map(AutoModelForCausalLM.from_pretrained, ("merged", tiny_model())),
    )
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "1 + 2?"}], add_generation_prompt=True, return_tensors="pt"
    )
    untrained = base(**prompt).logits
    tuned = (
        AutoModelForCausalLM.from_pretrained("run/policy") if lora else PeftModel.from_pretrained(base, "run/policy")
    )
    torch.testing.assert_close(merged(**prompt).logits, tuned(**prompt).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(merged(**prompt).logits, untrained, atol=0.01)
