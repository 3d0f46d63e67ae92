"""`train.py` and `opsarena-train`. The heavy imports wait until the config is known to be sound."""

import os
import sys
from copy import deepcopy
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from opsarena.algos.settings import SB3Settings
from opsarena.cli.composing import CONF, composed, for_hydra, group_list, readable_errors, resolved
from opsarena.cli.exits import exit_status
from opsarena.cli.overrides import apply_overrides, parse_overrides, take_trust
from opsarena.errors import UsageError
from opsarena.folder import RunFolder
from opsarena.tracking.mlflow_store import finish_parent
from opsarena.training import sweep
from opsarena.training.config import RunConfig, parse_config, read_config
from opsarena.training.outside_code import require_trust

HELP = """Train a policy, then compare it with baselines on the same test episodes.

  opsarena-train [GROUP=CHOICE ...] [KEY=VALUE ...]
  opsarena-train resume=RUN_DIR [total_steps=MORE]
  opsarena-train -m algo=ppo,grpo model=mlp seed=0,1,2

Groups:
{groups}

To see every key and its default for your choices, add: --cfg job --resolve"""
CHANGEABLE_ON_RESUME = ("total_steps", "max_minutes", "eval.", "trainer.", "logger.", "hub.", "env.workers", "env.url")
# Optuna's plugin would minimise, and its trials must come in the same order for a sweep to be resumed.
OPTUNA = ("hydra.sweeper.direction=maximize", "hydra.sweeper.sampler.seed=0")


def main() -> None:
    arguments = sys.argv[1:]
    with exit_status():
        if {"-h", "--help"} & set(arguments):  # Hydra's own help takes seconds to compose
            print(HELP.format(groups=group_list()))
        elif any(word.startswith("resume=") for word in arguments):
            _resume(arguments)
        elif {"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments):
            _sweep(arguments)
        elif any(word.startswith("-") or "hydra" in word for word in arguments):
            _run_hydra(arguments)
        else:  # Hydra's own entry point would compose the config twice
            _train(parse_config(composed(arguments)))


def _train(config: RunConfig, folder: RunFolder | None = None) -> None:
    from opsarena.training.run import train

    train(config, folder)


def _run_hydra(arguments: list[str]) -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves its errors to us
    sys.argv[1:] = for_hydra(arguments)
    with readable_errors():
        _job()


@hydra.main(config_path=CONF, config_name="train", version_base="1.3")
def _job(chosen: DictConfig) -> float | None:
    def make_config() -> RunConfig:
        with readable_errors():
            return parse_config(resolved(chosen))

    with exit_status():  # again, since Hydra adds to any error, and a launcher may have brought us to another process
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            return sweep.run_job(make_config, RunFolder(Path(HydraConfig.get().runtime.output_dir)))
        _train(make_config())
    return None


def _sweep(arguments: list[str]) -> None:
    flags = [word for word in arguments if word in ("-m", "--multirun")]
    words = [word for word in arguments if word not in flags]
    if "hydra/sweeper=optuna" in words:
        words = [*OPTUNA, *words]
    places = [word for word in words if word.startswith(("run_dir=", "hydra.sweep.dir="))]
    if not places:
        places = [f"run_dir=runs/{datetime.now():%Y%m%d-%H%M%S}-sweep-{os.getpid()}"]
        words = places + words
    [place] = parse_overrides(places[-1:]).values()
    folder = RunFolder(Path(str(place)))
    sweep.require_sweep_folder(folder.path)
    status = "KILLED"
    try:
        _run_hydra(flags + words)
        failures = sweep.failures(folder.path)
        if sweep.jobs_of(folder.path):  # and Hydra was not merely asked for its config
            sweep.summarise(folder)
        status = "FAILED" if failures else "FINISHED"
    finally:
        finish_parent(folder, status)
    for job, reason in failures.items():
        print(f"Job {job} failed: {reason}", file=sys.stderr)
    if failures:
        sys.exit(f"Run the command again with run_dir={folder.path} to retry those jobs alone.")
    print(f"The leaderboard is in {folder.report}")


def _resume(arguments: list[str]) -> None:
    overrides = parse_overrides(arguments)
    folder, trust = RunFolder.open(str(overrides.pop("resume"))), take_trust(overrides)
    saved = parse_config(read_config(folder.config))
    data = asdict(saved)  # with the keys that have been added since it was written
    for key, value in overrides.items():
        changed = deepcopy(data)
        apply_overrides(changed, {key: value})
        if changed != data and not key.startswith(CHANGEABLE_ON_RESUME):
            raise UsageError(f"{key} cannot change on resuming. Start a new run with init_from={folder.path}.")
        data = changed
    config = parse_config(data)
    extended = (config.total_steps, config.max_minutes) != (saved.total_steps, saved.max_minutes)
    if extended and folder.final.exists() and not folder.checkpoint.exists():
        reason = f"algo={config.algo.name} keeps none" if isinstance(config.algo, SB3Settings) else "it is missing"
        raise UsageError(f"Extending a run needs its checkpoint, and {reason}. Start a new run.")
    if not trust:
        require_trust(config.env, config.eval, overrides, getattr(config.algo, "teacher", ""))
    _train(config, folder)


if __name__ == "__main__":
    main()
