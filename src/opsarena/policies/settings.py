"""The `model` section of a config."""

from dataclasses import field
from typing import Annotated

from pydantic import Field

from opsarena.settings import Count, Positive, one_of, settings


@settings
class NetworkSettings:
    kind: Annotated[str, one_of("mlp", "lstm", "set")] = "mlp"
    hidden: Annotated[list[Count], Field(min_length=1)] = field(default_factory=lambda: [64, 64])
    activation: Annotated[str, one_of("tanh", "relu")] = "tanh"
    memory: Count = 64  # the LSTM's width
    normalise_observations: bool = True
    initial_std: Positive = 0.6  # of continuous actions, where their bounds are -1 and 1
    share_parameters: bool = True  # among agents
    central_critic: bool = False  # it sees every agent's observation


@settings
class LoraSettings:
    rank: Count = 16
    alpha: Positive = 32.0
    targets: list[str] | None = None  # None adapts every linear layer


@settings
class LanguageSettings:
    kind: Annotated[str, one_of("language")] = "language"
    name: str  # a Hugging Face id or a folder
    lora: LoraSettings = field(default_factory=LoraSettings)
    dtype: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"  # of the frozen weights
    four_bit: bool = False
    checkpointing: bool = False  # recompute activations, to save memory
    pack_tokens: Count = 1024  # the most in one forward pass, unless a single prompt needs more


ModelSettings = NetworkSettings | LanguageSettings
