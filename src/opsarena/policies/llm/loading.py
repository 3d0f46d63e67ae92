"""Load a pretrained model, freeze it, and give it LoRA adapters."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from opsarena.errors import UsageError
from opsarena.policies.settings import LanguageSettings


def load_model(settings: LanguageSettings, device: torch.device) -> tuple[Any, Any]:
    """The PEFT model and its tokenizer. Code and pickles that come with a model are never run."""
    transformers.logging.disable_progress_bar()
    # PEFT imports bitsandbytes, which then warns that it lacks an inference kernel that we turn off anyway.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    from peft import LoraConfig, get_peft_model

    try:
        base = _load_base(settings, device)
        tokenizer = AutoTokenizer.from_pretrained(settings.name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise _unavailable(settings.name, error) from error
    _make_repeatable(base)
    if settings.checkpointing:
        base.activation_checkpointing_enable({"use_reentrant": False})
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora.rank,
        lora_alpha=settings.lora.alpha,
        target_modules=settings.lora.targets or "all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in base.modules()),
    )
    try:
        model = get_peft_model(base, lora)
    except ValueError as error:
        raise UsageError(f"model.lora.targets={settings.lora.targets}: {error}") from error
    return model.train(), tokenizer  # activation checkpointing works only in training mode


def _load_base(settings: LanguageSettings, device: torch.device) -> Any:
    config = AutoConfig.from_pretrained(settings.name, trust_remote_code=False)
    dtype = _dtype(settings.dtype, config.dtype, device)
    options = {}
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


def _dtype(asked: str, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    """Left to us, 16-bit weights stay in 16 bits if the hardware has bfloat16. Emulating it is very slow."""
    if asked != "auto":
        return getattr(torch, asked)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native and stored in (torch.bfloat16, torch.float16) else torch.float32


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
