"""Two iterations of `algo=grpo model=llama3_8b` on random weights of Llama-3-8B's real dimensions.

`python -m benchmarks.large_model` writes 6 GB to a temporary folder, and prints the run's peak memory beside
the estimate. As in the preset, the weights are stored in 4 bits. SmolLM2 lends its tokenizer.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from bitsandbytes.functional import quantize_4bit
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, LlamaConfig

from opsarena.cli.composing import composed
from opsarena.policies.llm.loading import frozen_dtype
from opsarena.policies.llm.memory import GB, estimate
from opsarena.training.config import parse_config

DIMENSIONS = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


def random_tensors(name, shape):
    """A weight's tensors in the checkpoint, by the ending that they add to its name."""
    weight = (torch.ones(shape) if "norm" in name else 0.02 * torch.randn(shape)).bfloat16()
    if "_proj" not in name:
        return {"": weight}
    packed, state = quantize_4bit(weight, quant_type="nf4")
    return {"": packed, **{f".{key}": tensor for key, tensor in state.as_dict(packed=True).items()}}


def write_model(folder):
    """Weights of one shape share their values, which saves minutes and changes no size."""
    config = LlamaConfig(**DIMENSIONS, dtype="bfloat16")
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in AutoModelForCausalLM.from_config(config).state_dict().items()}
    made, files = {}, {}
    for number, (name, shape) in enumerate(shapes.items()):
        made[shape] = made.get(shape) or random_tensors(name, shape)
        tensors = {name + ending: tensor for ending, tensor in made[shape].items()}
        save_file(tensors, folder / f"{number}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.quantization_config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict()
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    return config


if __name__ == "__main__":
    with TemporaryDirectory() as model, TemporaryDirectory() as run:
        config = write_model(Path(model))
        words = f"algo=grpo model=llama3_8b model.name={model} eval.episodes=0 total_steps=12 run_dir={run}".split()
        start = time.perf_counter()
        subprocess.run([sys.executable, Path(__file__).parents[1] / "train.py", *words], check=True)
        minutes, peak = (
            (time.perf_counter() - start) / 60,
            1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
        )
        checkpoint = Path(run, "checkpoints/last.ckpt")
        state = torch.load(checkpoint, weights_only=True)
        assert state["progress"]["iterations"] == 2
        assert all(".lora_" in name and weight.any() for name, weight in state["policy"].items())
        settings, cpu = parse_config(composed(words)).model, torch.device("cpu")
        needed = estimate(config, settings, frozen_dtype(settings, cpu), cpu, adapters=1, writes=False)
        sizes = {"peak": peak, "estimate": needed, "checkpoint": checkpoint.stat().st_size}
        print(f"{minutes:.1f} minutes", *(f"{name} {size / GB:.1f} GB" for name, size in sizes.items()), sep="; ")
