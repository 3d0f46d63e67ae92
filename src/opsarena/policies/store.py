"""Build a policy, save it as JSON and safetensors, and load it again."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError

from opsarena.envs.settings import EnvSettings
from opsarena.envs.space_json import spaces_from_json, spaces_to_json
from opsarena.envs.spaces import Spaces
from opsarena.envs.text.batch import AnyBatch, TextBatch
from opsarena.errors import UsageError, require_format
from opsarena.files import read_text, replacing
from opsarena.policies.base import Policy, PolicySpec
from opsarena.policies.hub import SCHEME, located
from opsarena.policies.networks.policy import NetworkPolicy
from opsarena.policies.settings import ModelSettings, NetworkSettings

FORMAT = 1
MANIFEST = "policy.json"


def build_policy(spec: PolicySpec, device: torch.device | str = "cpu", seed: int = 0) -> Policy:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if isinstance(spec.model, NetworkSettings):
            return NetworkPolicy(spec).to(device)
        from opsarena.policies.llm.policy import LanguagePolicy  # transformers takes seconds to import

        return LanguagePolicy(spec, torch.device(device))


def save_policy(policy: Policy, folder: Path, **notes: Any) -> None:
    """`notes` say where the policy came from; they play no part in how it acts."""
    spec = policy.spec
    manifest = {
        "format": FORMAT,
        "notes": notes,
        "model": asdict(spec.model),
        "env": asdict(spec.env),
        "values": spec.values,
        "temperature": spec.temperature,
        "masked": spec.masked,
        "agents": spec.agents,
        "spaces": spec.spaces and spaces_to_json(spec.spaces),
    }
    with replacing(folder) as draft:
        draft.mkdir()
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
        policy.write_weights(draft)


def policy_folder(name: str) -> Path:
    """`name` is a policy's own folder, or a run's, whose final policy is meant; here or on the Hub."""
    run = located(name)
    for folder in (run, run / "policy"):
        if (folder / MANIFEST).is_file():
            return folder
    other = "latest" if name.startswith(SCHEME) else "best"
    raise UsageError(f"There is no saved policy in {name}. Name a finished run, or a folder such as RUN/{other}.")


def read_spec(folder: Path) -> PolicySpec:
    path = folder / MANIFEST
    try:
        manifest = json.loads(read_text(path))
        require_format(path, manifest["format"], FORMAT)
        spaces = manifest["spaces"] and spaces_from_json(manifest["spaces"])
        return PolicySpec(
            model=TypeAdapter(ModelSettings).validate_python(manifest["model"]),
            env=TypeAdapter(EnvSettings).validate_python(manifest["env"]),
            spaces=spaces,
            agents=spaces.spec.agents if spaces else tuple(map(str, manifest["agents"])),
            values=int(manifest["values"]),
            temperature=float(manifest["temperature"]),
            masked=bool(manifest["masked"]),
        )
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from error


def read_notes(folder: Path) -> dict[str, Any]:
    return json.loads(read_text(folder / MANIFEST))["notes"]


def read_policy(folder: Path, device: torch.device | str = "cpu", env: EnvSettings | None = None) -> Policy:
    """`env`, if given, is where the policy is to play, and replaces the one that it was trained in."""
    spec = read_spec(folder)
    policy = build_policy(replace(spec, env=env or spec.env), device)
    weights = saved_weights(policy, folder)
    try:
        policy.load_weights(weights)
    except ValueError as error:
        raise _damaged(folder, error) from error
    return policy


def saved_weights(policy: Policy, folder: Path) -> dict[str, torch.Tensor]:
    try:
        return policy.read_weights(folder)
    except (OSError, SafetensorError, ValueError) as error:
        raise _damaged(folder, error) from error


def require_fit(folder: Path, env: AnyBatch) -> None:
    """Refuse a saved policy that was made for other observations, actions or agents."""

    def shape(spaces: Spaces) -> str:
        env_spec = spaces.spec
        return (
            f"{len(env_spec.agents)} agent(s), {env_spec.features} features, "
            f"choices {list(env_spec.choices)} and {len(env_spec.low)} continuous actions"
        )

    saved = read_spec(folder)
    if saved.spaces and not isinstance(env, TextBatch):
        if shape(saved.spaces) != shape(env.spaces):
            raise UsageError(
                f"The policy in {folder} is for {shape(saved.spaces)}, but this environment has {shape(env.spaces)}."
            )
    elif saved.model.kind != "language":
        raise UsageError(f"The policy in {folder} is a network, and a text task needs a language model.")
    elif not saved.model.share_parameters and len(saved.agents) != len(env.agents):
        raise UsageError(
            f"The policy in {folder} has an adapter for each of {len(saved.agents)} agent(s), and this environment "
            f"has {len(env.agents)}."
        )


def _damaged(path: Path, error: Exception) -> UsageError:
    return UsageError(f"{path} is damaged ({str(error).splitlines()[0]}). Restore it from a copy.")
