"""Load a pretrained model."""

from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from opsarena.errors import UsageError
from opsarena.policies.llm.memory import estimate, require_memory
from opsarena.policies.settings import LanguageSettings


def load_model(settings: LanguageSettings, device: torch.device, adapters: int, writes: bool) -> tuple[Any, Any]:
    """The model and its tokenizer. Code and pickles that come with a model are never run."""
    transformers.logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(settings.name, trust_remote_code=False)
        dtype = frozen_dtype(settings, device)
        needed = estimate(config, settings, dtype, device, adapters, writes)
        require_memory(settings.name, needed, device)
        model = _load_weights(settings, config, dtype, device)
        tokenizer = AutoTokenizer.from_pretrained(settings.name, trust_remote_code=False)
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        raise _unavailable(settings.name, error) from error
    _make_repeatable(model)
    return model, tokenizer


def _load_weights(settings: LanguageSettings, config: Any, dtype: torch.dtype, device: torch.device) -> Any:
    if hasattr(config, "quantization_config") and settings.lora is None:
        raise UsageError(f"{settings.name} is quantised, so it can be tuned only through model.lora.")
    options: dict[str, Any] = {}
    if getattr(config, "activation_function", None) == "gelu_new":  # GPT-2's: the same function, in one kernel
        options["activation_function"] = "gelu_pytorch_tanh"
    if device.type == "cpu" and dtype == torch.bfloat16:  # where the fused kernel is the slower one
        options["attn_implementation"] = "eager"
    if settings.four_bit and not hasattr(config, "quantization_config"):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = AutoModelForCausalLM.from_pretrained(
        settings.name,
        dtype=dtype,
        device_map={"": device},
        use_safetensors=True,
        trust_remote_code=False,
        **options,
    )
    for module in model.modules():
        if hasattr(module, "compute_dtype"):  # a checkpoint that came in 4 bits names its own
            module.compute_dtype = dtype
        if hasattr(module, "support_avx512bf16_for_cpu"):  # that path repacks the weights and loses gradients
            module.support_avx512bf16_for_cpu = False
    return model


def frozen_dtype(settings: LanguageSettings, device: torch.device) -> torch.dtype:
    """Left to us, it is bfloat16 if the hardware has that. Emulating it is very slow."""
    if settings.lora is None:  # nothing is frozen
        return torch.float32
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def _make_repeatable(model: torch.nn.Module) -> None:
    """Turn dropout off: the loss must see the same probabilities as sampling did."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if "dropout" in name and isinstance(value, float):
                setattr(module, name, 0.0)


def _unavailable(name: str, error: BaseException) -> UsageError:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, GatedRepoError):
        cause = cause.__cause__ or cause.__context__
    if cause is not None:
        return UsageError(
            f"The model {name} is gated. Accept its terms at https://huggingface.co/{name}, then run "
            "`hf auth login` or set HF_TOKEN."
        )
    reason = str(error).splitlines()[0].rstrip(".")
    if Path(name).is_dir():
        return UsageError(f"{name} does not hold a causal language model in safetensors, with its tokenizer: {reason}.")
    return UsageError(
        f"Cannot load the model {name}: {reason}.\nCheck the name and the connection (a private model needs "
        "`hf auth login`), or download it elsewhere and pass model.name=FOLDER."
    )
