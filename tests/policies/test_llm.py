import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig

from opsarena.cli.composing import CONF
from opsarena.errors import UsageError
from opsarena.policies.actor import Actor, as_player
from opsarena.policies.llm import memory
from opsarena.policies.llm.grammar import Fork, forks_of
from opsarena.rollouts.rollout import collect
from opsarena.training.assembly import new_algorithm, new_progress
from support.runs import finish, policy_and_inputs, refusal, start, stirred_arena, toy, train, weights_of


def test_forks_are_where_replies_part():
    assert forks_of({0: (7, 1, 9), 1: (7, 1, 0, 9), 4: (7, 2, 3, 9)}) == [
        Fork((7,), (1, 2), [[0, 1], [4]]),
        Fork((7, 1), (9, 0), [[0], [1]]),
    ]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("words", ["", "model.checkpointing=true"])
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma", "gpt2"])
def test_packed_and_plain_passes_agree_in_log_probabilities_and_gradients(tiny_model, architecture, words, attention):
    policy, inputs = policy_and_inputs(tiny_model(architecture), words)
    policy.tuning.model.get_base_model().set_attn_implementation(attention)
    assert policy.packed
    outcomes = []
    for policy.packed in (True, False):
        log_probs = policy(inputs).distribution.fields[0][inputs.mask]
        trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        outcomes.append((log_probs, *torch.autograd.grad(log_probs.square().mean(), trainable)))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-3)
    assert all(gradient.any() for gradient in outcomes[0][1:])


def test_the_distribution_is_that_of_decoding_token_by_token(tiny_model):
    policy, inputs = policy_and_inputs(tiny_model(), "algo.temperature=0.7")
    grammar, tokenizer = policy.prompters[0].grammar, policy.tokenizer
    legal = inputs.mask[0].nonzero()[:, 0].tolist()
    replies = [[*tokenizer.encode(grammar.words[0][choice]), tokenizer.eos_token_id] for choice in legal]
    prompt = list(policy.turns(inputs)[0].prompt)
    expected = []
    for reply in replies:
        logits = policy.tuning.model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :] / 0.7
        allowed = [list({other[at] for other in replies if other[:at] == reply[:at]}) for at in range(len(reply))]
        expected.append(sum(logits[at, token] - logits[at, allowed[at]].logsumexp(0) for at, token in enumerate(reply)))
    [log_probs] = policy(inputs).distribution.fields
    torch.testing.assert_close(log_probs[0, legal], torch.stack(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(log_probs.exp().sum(dim=1), torch.ones(3))


def test_an_architecture_that_cannot_be_packed_falls_back_with_a_warning(tiny_model, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("opsarena"), "propagate", True)
    policy, _ = policy_and_inputs(tiny_model("gemma2"))
    assert not policy.packed
    assert "cannot be packed" in caplog.text


def test_text_that_looks_like_a_special_token_stays_text(tiny_model):
    policy, inputs = policy_and_inputs(tiny_model(), "env=gym env.id=Taxi-v4 env.text.description='</s></s>'")
    prompt = policy.turns(inputs)[0].prompt
    assert prompt.count(policy.tokenizer.eos_token_id) == 2  # the chat template's own
    assert "</s></s>" in policy.tokenizer.decode(prompt)


def test_a_prompt_longer_than_the_context_is_an_error(tiny_model):
    policy, inputs = policy_and_inputs(tiny_model(), f"env=gym env.id=Taxi-v4 env.text.description={'xq' * 600}")
    with pytest.raises(UsageError, match="reads at most 1024"):
        policy(inputs)


def test_the_8b_preset_runs_end_to_end_really_in_4_bits(tiny_model):
    from bitsandbytes.nn import Linear4bit

    words = f"model=llama3_8b model.name={tiny_model()}"
    policy, _ = policy_and_inputs(tiny_model(), "model=llama3_8b")
    quantised = [module for module in policy.modules() if isinstance(module, Linear4bit)]
    assert len(quantised) == 2 * 7
    assert all(layer.weight.nbytes * 2 == layer.in_features * layer.out_features for layer in quantised)

    result = train(f"algo=grpo {words} algo.kl_penalty=0.01 algo.envs=2 total_steps=4 eval.episodes=2")
    assert result["policies"]["trained"]["illegal_rate"] == 0
    assert all(weight.any() for weight in weights_of("run/policy").values())  # the B matrices began at zero
    saved = torch.load("run/checkpoints/last.ckpt", weights_only=True)["algorithm"]["policy"]
    assert all("lora_" in name for name in saved)
    assert "----- reply" in Path("run/samples.txt").read_text()


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(monkeypatch):
    monkeypatch.setattr(memory, "available", lambda device: 7 * memory.GB)
    AutoConfig.for_model("llama").save_pretrained("huge")  # 7B, and no weights
    message = refusal(train, "algo=grpo model.name=huge")
    assert "7.0 GB free. Use model=gemma_2b" in message
    assert all(Path(CONF, "model", f"{preset}.yaml").exists() for preset in memory.PRESETS)


def test_an_unreachable_model_says_what_to_do():
    message = refusal(train, "algo=grpo model=llama3_8b model.name=nobody/nothing")
    assert "nobody/nothing" in message
    assert "model.name=FOLDER" in message
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_gated_model_says_what_to_do(monkeypatch, tmp_path):
    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_HUB_OFFLINE")
        said = finish(start("algo=grpo model.name=somebody/gated"), status=2)
        hub.shutdown()
    assert "is gated. Accept its terms" in said
    assert "Traceback" not in said


def test_a_greedy_test_reads_each_prompt_once_and_plays_as_it_would_without_that(tiny_model):
    _, arena = stirred_arena(f"{toy('Match')} model=gpt2 model.name={tiny_model()} algo.envs=30")
    arena.restart()
    policy, observation = arena.actor.policy, arena.env.observe()
    expected = Actor(policy, 30, torch.Generator(), greedy=True)(observation)
    rule = as_player(policy, "greedy")(arena.env, arena.rng)
    with patch.object(policy, "choose", wraps=policy.choose) as choose:
        assert (rule(observation) == expected).all() and (rule(observation) == expected).all()
    assert [call.args[0].rows for call in choose.call_args_list] == [4]


def test_a_value_heads_mean_error_is_gone_after_one_rollout(tiny_model):
    config, arena = stirred_arena(f"{toy('Match')} model=gpt2 model.name={tiny_model()}")
    arena.restart()
    policy = arena.actor.policy
    batch = new_algorithm(config, policy, arena.env, new_progress(config, arena.env)).estimate(collect(arena, 4))
    torch.testing.assert_close(policy.values(batch.inputs).mean(), batch.returns.mean(), atol=1e-4, rtol=0)
