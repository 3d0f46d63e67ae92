"""`train.py` and `opsarena-train`. The heavy imports wait until the config is known to be sound."""

import os
import sys
from copy import deepcopy
from dataclasses import replace

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from opsarena.cli.composing import CONF, readable_errors, resolved, with_open_keys
from opsarena.cli.exits import exit_status
from opsarena.cli.overrides import apply_overrides, parse_overrides, take_trust
from opsarena.errors import UsageError
from opsarena.training.config import parse_config, read_config
from opsarena.training.folder import JOIN_VARIABLE, RunFolder
from opsarena.training.trust import require_trust

CHANGEABLE_ON_RESUME = ("total_steps", "max_minutes", "eval.", "trainer.", "logger.", "env.workers")


def main() -> None:
    with exit_status():
        if folder := os.environ.get(JOIN_VARIABLE):
            from opsarena.training.run import join

            join(RunFolder.open(folder))
        elif any(word.startswith("resume=") for word in sys.argv[1:]):
            _resume(sys.argv[1:])
        else:
            os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves its errors to us
            sys.argv[1:] = with_open_keys(sys.argv[1:])
            with readable_errors():
                _job()


@hydra.main(config_path=CONF, config_name="train", version_base="1.3")
def _job(composed: DictConfig) -> None:
    config = parse_config(resolved(composed))
    if HydraConfig.get().mode == RunMode.MULTIRUN:
        config = replace(config, run_dir=HydraConfig.get().runtime.output_dir)
    from opsarena.training.run import train

    train(config)


def _resume(arguments: list[str]) -> None:
    overrides = parse_overrides(arguments)
    folder, trust = RunFolder.open(str(overrides.pop("resume"))), take_trust(overrides)
    data = read_config(folder.config)
    for key, value in overrides.items():
        changed = deepcopy(data)
        apply_overrides(changed, {key: value})
        if changed != data and not key.startswith(CHANGEABLE_ON_RESUME):
            raise UsageError(f"{key} cannot change on resuming. Start a new run with init_from={folder.path}.")
        data = changed
    config = parse_config(data)
    if config.algo.name.startswith(("sb3", "sft")):
        raise UsageError(f"algo={config.algo.name} keeps no checkpoint, so it cannot resume. Start a new run.")
    if not trust:
        require_trust(config.env, config.eval, overrides)
    from opsarena.training.run import train

    train(config, folder)
