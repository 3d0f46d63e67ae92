"""A run's whole config, and its form on disk: plain data, with no interpolation."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, field
from pathlib import Path
from typing import Annotated, Any

import yaml

from opsarena.algos.settings import (
    AlgoSettings,
    GRPOSettings,
    LagrangianSettings,
    PPOSettings,
    ReinforceSettings,
    SB3Settings,
    SFTSettings,
)
from opsarena.envs.settings import AdapterSettings, EnvSettings, RemoteSettings, SimulatorSettings
from opsarena.envs.text.settings import GameSettings, PromptsSettings
from opsarena.errors import UsageError, checking, require_format, unknown
from opsarena.evaluation.settings import EvalSettings
from opsarena.files import read_yaml, replacing
from opsarena.policies.settings import LanguageSettings, NetworkSettings
from opsarena.settings import Count, Natural, Positive, one_of, settings

FORMAT = 1

ALGORITHMS: dict[str, type[AlgoSettings]] = {
    "ppo": PPOSettings,
    "ppo_lag": LagrangianSettings,
    "grpo": GRPOSettings,
    "reinforce": ReinforceSettings,
    "sft": SFTSettings,
    "sb3_maskable": SB3Settings,
    "sb3_recurrent": SB3Settings,
}
FOREIGN: dict[str, type[EnvSettings]] = {
    "gym": AdapterSettings,
    "pettingzoo": AdapterSettings,
    "openenv": RemoteSettings,
    "prompts": PromptsSettings,
    "textarena": GameSettings,
    "gem": GameSettings,
    "reasoning_gym": GameSettings,
}


@settings
class TrainerSettings:
    accelerator: Annotated[str, one_of("auto", "cpu", "gpu")] = "auto"
    devices: Count | None = 1  # on each node; None takes every GPU
    num_nodes: Count = 1
    precision: Annotated[str, one_of("32-true", "bf16-mixed", "16-mixed")] = "32-true"
    threads: Count | None = None  # PyTorch's, in each process; None shares out the cores
    checkpoint_seconds: Positive = 60.0
    keep_checkpoints: Natural = 0  # how many numbered ones to keep, beside the last
    detect_anomaly: bool = False


@settings
class LoggerSettings:
    name: Annotated[str, one_of("mlflow", "wandb", "tensorboard", "csv", "none")] = "mlflow"
    experiment: str = "opsarena"  # or the project, in Weights & Biases
    run_name: str | None = None  # None takes the run folder's name


@settings
class HubSettings:
    repo: str | None = None  # OWNER/NAME, to push the run to when it ends
    checkpoints: bool = False  # push the policy at each checkpoint too
    private: bool = True  # if the repository has to be made

    def __post_init__(self) -> None:
        if self.checkpoints and not self.repo:
            raise ValueError("hub.checkpoints needs hub.repo=OWNER/NAME")


@settings
class RunConfig:
    # The class of these three depends on the choice made; see `parse_config`.
    env: Any
    algo: Any
    model: Any
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    logger: LoggerSettings = field(default_factory=LoggerSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    hub: HubSettings = field(default_factory=HubSettings)
    seed: Natural = 0
    total_steps: Count | None = None
    max_minutes: Positive | None = None
    run_dir: str | None = None
    init_from: str | None = None


def parse_env(data: dict[str, Any]) -> EnvSettings:
    with checking("env"):
        return FOREIGN.get(str(data.get("name")), SimulatorSettings)(**data)


def parse_config(data: dict[str, Any]) -> RunConfig:
    for section in ("env", "algo", "model"):
        if not isinstance(data.get(section), dict):
            raise UsageError(f"The config has no '{section}' section.")
    if (name := data["algo"].get("name")) not in ALGORITHMS:
        raise unknown("algo.name", str(name), ALGORITHMS)
    with checking("algo"):
        algo = ALGORITHMS[name](**data["algo"])
    with checking("model"):
        model = (LanguageSettings if data["model"].get("kind") == "language" else NetworkSettings)(**data["model"])
    with checking(""):
        return RunConfig(**{**data, "env": parse_env(data["env"]), "algo": algo, "model": model})


def write_config(config: RunConfig, path: Path) -> None:
    with replacing(path) as draft:
        text = yaml.safe_dump({"format": FORMAT, **asdict(config)}, sort_keys=False, allow_unicode=True)
        draft.write_text(text, encoding="utf-8")


def read_config(path: Path) -> dict[str, Any]:
    """As data, for the caller to change before `parse_config`. Hydra never sees it."""
    data = read_yaml(path)
    require_format(path, data.pop("format", None), FORMAT)
    return data


def flatten(data: Mapping[str, Any], separator: str = ".", prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from flatten(value, separator, f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value
