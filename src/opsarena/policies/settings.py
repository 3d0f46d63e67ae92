"""The `model` section of a config."""

from dataclasses import field
from typing import Annotated, Any, ClassVar

from pydantic import Field

from opsarena.parts import Part, parsed
from opsarena.settings import Count, Natural, Positive, one_of, settings


@settings
class NetworkSettings(Part):
    built_in: ClassVar = {
        "mlp": "opsarena.policies.networks.mlp.Mlp",
        "lstm": "opsarena.policies.networks.lstm.Lstm",
        "set": "opsarena.policies.networks.set.SetNetwork",
    }

    kind: str | None = None  # None follows `_target_`
    hidden: Annotated[list[Count], Field(min_length=1)] = field(default_factory=lambda: [64, 64])
    activation: Annotated[str, one_of("tanh", "relu")] = "tanh"
    memory: Count = 64  # the LSTM's width
    normalise_observations: bool = True
    initial_std: Positive = 0.6  # of continuous actions, where their bounds are -1 and 1
    share_parameters: bool = True  # among agents
    central_critic: bool = False  # it sees every agent's observation

    def __post_init__(self) -> None:
        self.kind = self.named(self.kind)


@settings
class LoraSettings:
    rank: Count = 16
    alpha: Positive = 32.0
    targets: list[str] | None = None  # None adapts every linear layer


@settings
class LanguageSettings(Part):
    built_in: ClassVar = {"language": "opsarena.policies.llm.policy.LanguagePolicy"}

    kind: Annotated[str, one_of("language")] = "language"
    name: str  # a Hugging Face id or a folder
    lora: LoraSettings | None = field(default_factory=LoraSettings)  # None tunes every weight, in float32
    share_parameters: bool = True  # among agents; otherwise each has its own adapter
    dtype: Annotated[str, one_of("auto", "float32", "bfloat16")] = "auto"  # of the frozen weights
    four_bit: bool = False
    checkpointing: bool = False  # recompute activations, to save memory
    pack_tokens: Count | None = None  # the most in one pass, unless one prompt needs more; None suits the device
    cache_tokens: Count | None = None  # the most whose keys and values the sampler holds; None suits the device
    # These two are for environments that take arrays.
    history: Natural = 0  # past turns in each prompt
    decoding: Annotated[str, one_of("constrained", "free")] = "constrained"
    # These four are for replies that are written, and not picked from a list.
    max_new_tokens: Count = 60
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0  # among the top k
    reasoning: bool = False  # ask the model to think before it answers

    def __post_init__(self) -> None:
        self.named(self.kind)
        if self.lora is None and (self.four_bit or not self.share_parameters):
            raise ValueError("model.four_bit and model.share_parameters=false need adapters, so not model.lora=null")
        if self.top_p < 1 and not self.top_k:
            raise ValueError("model.top_p needs model.top_k too, such as 50, since the kept tokens are stored")


@settings
class SamplerSettings(Part):
    """What writes a language model's replies in training."""

    built_in: ClassVar = {"local": "opsarena.policies.llm.sampler.LocalSampler"}

    def __post_init__(self) -> None:
        self.named(None)


ModelSettings = NetworkSettings | LanguageSettings


def parse_model(data: dict[str, Any]) -> ModelSettings:
    kind: Any = LanguageSettings if data.get("kind") == "language" else NetworkSettings
    return parsed(kind, "model", data)
