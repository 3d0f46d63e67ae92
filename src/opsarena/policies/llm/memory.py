"""How much memory training a language model may use, and takes: worked out before any weight is loaded."""

from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from opsarena.errors import UsageError
from opsarena.policies.llm.learner import CHUNK_LOGITS
from opsarena.policies.settings import LanguageSettings

GB = 2**30
FOUR_BIT_BYTES = 0.5 + 4 / 64  # and a float32 scale for each block of 64
TRAINED_BYTES = 4 * 4  # in float32: the weight, its gradient and Adam's two moments
LIBRARIES = 1.0 * GB
PACK_TOKENS = {"cpu": 640, "cuda": 1024}
CACHE_BYTES = {"cpu": 1 * GB, "cuda": 2 * GB}

# `estimate` for some presets in `conf/model/` with its frozen weights in float32, in GB and rounded up.
PRESETS = {"llama3_8b": 11, "gemma_2b": 6, "smollm2_360m": 5, "smollm2_135m": 3}


def pack_tokens(settings: LanguageSettings, device: torch.device) -> int:
    return settings.pack_tokens or PACK_TOKENS[device.type]


def cache_tokens(settings: LanguageSettings, config: Any, dtype: torch.dtype, device: torch.device) -> int:
    """It does not depend on what is free, since how replies are batched decides which are drawn."""
    return settings.cache_tokens or CACHE_BYTES[device.type] // _cached_bytes(config, dtype)


def _cached_bytes(config: Any, dtype: torch.dtype) -> int:
    """Of one token's keys and values."""
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", 1)
    width = getattr(text, "head_dim", None) or text.hidden_size // heads
    return 2 * text.num_hidden_layers * (getattr(text, "num_key_value_heads", None) or heads) * width * dtype.itemsize


def estimate(
    config: Any, settings: LanguageSettings, dtype: torch.dtype, device: torch.device, adapters: int, writes: bool
) -> float:
    """Bytes: the weights, the optimiser's state, and the more of the learner's activations and the sampler's cache."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    layers = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    shapes = [layer.weight.shape for layer in layers]
    total, linear = model.num_parameters(), sum(shape.numel() for shape in shapes)
    widths = sum(map(sum, shapes))  # of all their inputs and outputs
    four_bit = settings.four_bit or hasattr(config, "quantization_config")
    if settings.lora is None:
        weights = total * (TRAINED_BYTES + 4.0)  # with a frozen copy
    else:
        weights = (total - linear) * dtype.itemsize + linear * (FOUR_BIT_BYTES if four_bit else dtype.itemsize)
        weights += adapters * settings.lora.rank * widths * TRAINED_BYTES
    text = config.get_text_config()
    # The adapters work in float32. A layer that is being replayed also needs room for its gradients.
    per_token = 4 * widths
    if settings.checkpointing:
        per_token = 2 * per_token / text.num_hidden_layers + dtype.itemsize * text.hidden_size * text.num_hidden_layers
    tokens = pack_tokens(settings, device)
    logits = writes * 4 * 4 * min(tokens * text.vocab_size, CHUNK_LOGITS)  # and the steps from them to the entropy
    cache = (1 + writes) * cache_tokens(settings, config, dtype, device) * _cached_bytes(config, dtype)
    unpacked = four_bit * 2 * 4 * max(shape.numel() for shape in shapes)
    return LIBRARIES + weights + unpacked + max(tokens * per_token + logits, cache)


def available(device: torch.device) -> int:
    """Bytes that are free, counting what PyTorch holds but does not use."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def require_memory(name: str, needed: float, device: torch.device) -> None:
    if needed <= (free := available(device)):
        return
    fitting = next((preset for preset, size in PRESETS.items() if size * GB <= free and size * GB < needed), None)
    raise UsageError(
        f"{name} needs about {needed / GB:.1f} GB, and {device} has {free / GB:.1f} GB free. "
        f"Use model={fitting or 'mlp'}, which fits, or save memory with model.four_bit, model.checkpointing "
        "and model.pack_tokens."
    )
