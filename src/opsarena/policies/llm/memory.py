"""How much memory a language model takes: worked out from its config, before any weight is loaded."""

from copy import deepcopy
from typing import Any, NamedTuple

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from opsarena.errors import UsageError
from opsarena.memory import GB
from opsarena.policies.llm.targets import LINEAR, lora_config
from opsarena.policies.settings import LanguageSettings

CHUNK_LOGITS = 2**25  # the most that the loss holds at once
FOUR_BIT_BYTES = 0.5 + 4 / 64  # and a float32 scale for each block of 64
TRAINED_BYTES = 4 * 4  # in float32: the weight, its gradient and Adam's two moments
LIBRARIES = 1.0 * GB


class Workload(NamedTuple):
    adapters: int = 1
    writes: bool = True  # and does not only pick from lists
    trains: bool = True
    reference: bool = False  # it keeps one, for a KL penalty
    shards: int = 1


def skeleton(config: Any) -> Any:
    """The model without its weights."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(deepcopy(config), trust_remote_code=False)


class Footprint:
    def __init__(self, config: Any, settings: LanguageSettings, workload: Workload) -> None:
        model, self.text, self.workload = skeleton(config), config.get_text_config(), workload
        shapes = [layer.weight.shape for layer in model.base_model.modules() if isinstance(layer, LINEAR)]
        experts = [
            weight.shape[1:] for name, weight in model.named_parameters() if "experts" in name and weight.ndim == 3
        ]
        self.total, self.linear = model.num_parameters(), sum(shape.numel() for shape in shapes)
        self.largest = max(shape.numel() for shape in shapes)
        # Of the inputs and outputs of all the linear maps that a token passes through.
        self.widths = sum(map(sum, shapes)) + getattr(self.text, "num_experts_per_tok", 1) * sum(map(sum, experts))
        self.adapted = 0
        if settings.lora:
            try:
                with torch.device("meta"):
                    adapted = get_peft_model(model, lora_config(model, settings.lora))
            except ValueError as error:
                raise UsageError(f"model.lora.targets={settings.lora.targets}: {error}") from error
            self.adapted, _ = adapted.get_nb_trainable_parameters()

    def cached_bytes(self, settings: LanguageSettings) -> int:
        """Of one token's keys and values."""
        text, heads = self.text, getattr(self.text, "num_attention_heads", 1)
        width = getattr(text, "head_dim", None) or text.hidden_size // heads
        keys = text.num_hidden_layers * (getattr(text, "num_key_value_heads", None) or heads) * width
        return 2 * keys * getattr(torch, settings.dtype).itemsize

    def peak(self, settings: LanguageSettings) -> float:
        """In bytes, on each rank, for settings that leave nothing open. Sampling and learning take turns."""
        assert settings.pack_tokens and settings.cache_tokens
        work, itemsize, layers = self.workload, getattr(torch, settings.dtype).itemsize, self.text.num_hidden_layers
        whole = (self.total - self.linear) * itemsize + self.linear * (
            FOUR_BIT_BYTES if settings.four_bit else itemsize
        )
        trained = work.adapters * self.adapted if settings.lora else self.total
        held = whole * bool(settings.lora) + trained * (TRAINED_BYTES + 4 * work.reference if work.trains else 4)

        per_token = 4 * self.widths
        if settings.checkpointing or not work.trains:  # one layer's, with room for its gradients; and each one's input
            per_token = 2 * per_token / layers + work.trains * itemsize * self.text.hidden_size * layers
        logits = work.writes * 4 * 4 * min(settings.pack_tokens * self.text.vocab_size, CHUNK_LOGITS)
        learning = settings.pack_tokens * per_token + logits  # the logits, and the steps from them to the entropy
        sampling = (1 + work.writes) * settings.cache_tokens * self.cached_bytes(settings) + whole * (work.shards > 1)
        unpacked = bool(settings.four_bit) * 2 * 4 * self.largest
        return LIBRARIES + held / work.shards + unpacked + max(learning, sampling)
