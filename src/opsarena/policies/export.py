"""A saved policy in forms that do not need opsarena."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch

from opsarena.errors import UsageError
from opsarena.files import replacing
from opsarena.imports import require_extra
from opsarena.policies.hub import hub_errors
from opsarena.policies.networks.policy import NetworkPolicy
from opsarena.policies.portable import PortableNetwork
from opsarena.policies.store import read_policy, read_spec


def write_onnx(folder: Path, out: Path, agent: str | None) -> None:
    if (spec := read_spec(folder)).model.kind == "language":
        raise UsageError("format=onnx is for networks. For a language model, use format=merged.")
    if spec.spaces and spec.spaces.texts:
        raise UsageError("format=onnx cannot take a policy that reads text. Use load_policy, or MLflow's model.")
    require_extra("onnx", "onnxscript")
    policy = read_policy(folder)
    assert isinstance(policy, NetworkPolicy)
    network = PortableNetwork(policy, spec.agent_index(agent)).eval().requires_grad_(False)
    inputs = network.blanks(rows=2)
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            network,
            kwargs={"inputs": inputs},
            input_names=list(inputs),
            output_names=list(network(inputs)),
            dynamic_shapes={"inputs": {name: {0: "batch"} for name in inputs}},
            verbose=False,
        )
    with replacing(out) as draft:
        program.save(draft, external_data=False)


def write_merged(folder: Path, out: Path, agent: str | None, base: str | None, dtype: str) -> None:
    """Rounding to 4 bits would lose most of an adapter, so it is always merged into float32 weights."""
    spec: Any = read_spec(folder)
    if spec.model.kind != "language":
        raise UsageError("format=merged is for language models. For a network, use format=onnx.")
    from transformers import AutoConfig

    name, index = base or spec.model.name, 0 if spec.model.share_parameters else spec.agent_index(agent)
    with hub_errors(f"Cannot read the model {name}"):
        quantised = getattr(AutoConfig.from_pretrained(name, trust_remote_code=False), "quantization_config", None)
    if quantised:
        raise UsageError(f"{name} is stored quantised. Name the same model at full precision, with base=MODEL.")
    policy: Any = read_policy(folder, name=name, four_bit=False, dtype="float32", checkpointing=False)
    with replacing(out) as draft:
        policy.tuning.merged(index).to(getattr(torch, dtype)).save_pretrained(draft)
        policy.tokenizer.save_pretrained(draft)
