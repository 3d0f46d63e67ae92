"""Compare saved policies and baselines on the same test episodes.

  opsarena-evaluate run=RUN [run_dir=OUT]     a run folder, a folder of runs, or an MLflow run id
  opsarena-evaluate run=[A,B] env.task=hard   several runs, paired; here on another task
  opsarena-evaluate env=cloud                 the baselines alone

The first run gives the environment and the settings. Change them with env=..., env.KEY=VALUE,
eval.KEY=VALUE and algo.cost_limits.NAME=LIMIT; eval.baselines.NAME=module:function adds your own rule.
logger=none skips MLflow. trust_code=true lets a run import the code that its config names.
"""

import re
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from opsarena.cli.composing import composed
from opsarena.cli.exits import exit_status
from opsarena.cli.overrides import apply_overrides, parse_overrides, take_trust
from opsarena.errors import UsageError, unknown
from opsarena.training.config import RunConfig, parse_config, read_config
from opsarena.training.folder import RunFolder, require_unused
from opsarena.training.trust import require_trust

SECTIONS = ("env", "eval", "logger", "trainer", "run_dir", "algo.cost_limits")
GROUPS = ("env", "logger", "trainer")


def main() -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(__doc__)
        return
    with exit_status(), ExitStack() as stack:
        overrides = parse_overrides(sys.argv[1:])
        named = overrides.pop("run", [])
        runs = [run for name in (named if isinstance(named, list) else [named]) for run in _find(str(name), stack)]
        _evaluate(_config(runs, overrides), runs)


def _find(name: str, stack: ExitStack) -> list[RunFolder]:
    path = Path(name).expanduser()
    if not path.exists() and re.fullmatch("[0-9a-f]{32}", name):
        from opsarena.training.tracking import download_run

        path = download_run(name, Path(stack.enter_context(TemporaryDirectory()), name))
    jobs = sorted((config.parent for config in path.glob("*/config.yaml")), key=lambda job: job.name.zfill(9))
    return [RunFolder.open(job) for job in jobs or [path]]


def _config(runs: list[RunFolder], overrides: dict[str, Any]) -> RunConfig:
    trust, given = take_trust(overrides), list(overrides)
    for key in given:
        if not any(key == section or key.startswith(f"{section}.") for section in SECTIONS):
            raise unknown("key", key, ["run", "trust_code", *SECTIONS])
    if not runs and "env" not in given:
        raise UsageError("Say what to evaluate: run=RUN, or env=NAME for the baselines alone.")
    groups = [f"{group}={overrides.pop(group)}" for group in GROUPS if group in overrides]
    # Where to log and what to compute on are this machine's business, whatever the run had.
    data = composed([*groups, *["env.id=unset"] * any(word in ("env=gym", "env=pettingzoo") for word in groups)])
    if runs:
        saved = read_config(runs[0].config)
        data |= {key: saved.get(key) for key in ("algo", "model", "eval", *["env"] * ("env" not in given))}
        data["eval"]["episodes"] = data["eval"]["episodes"] or composed([])["eval"]["episodes"]
    else:
        data["eval"]["planner"] = "task" in data["env"]
    apply_overrides(data, overrides)
    config = parse_config(data)
    if getattr(config.env, "id", None) == "unset":
        raise UsageError("env.id needs a value: pass env.id=...")
    if not config.eval.episodes:
        raise UsageError("eval.episodes=0 leaves nothing to evaluate.")
    if not trust:
        require_trust(config.env, config.eval, given)
    require_unused(config.run_dir)
    return config


def _evaluate(config: RunConfig, runs: list[RunFolder]) -> None:
    from opsarena.envs.factory import with_files_read
    from opsarena.training.devices import device_of, use_threads
    from opsarena.training.testing import Comparison, open_judge, run_test, show
    from opsarena.training.tracking import tracking

    use_threads(config.trainer)
    device = device_of(config.trainer)
    comparison = Comparison(with_files_read(config.env), config.eval, config.algo.cost_limits, runs)
    open_judge(comparison, device).close()  # a mistake should leave no folder behind
    folder = RunFolder.create(config.run_dir, f"{config.env.name}-evaluate")
    parameters = {
        "runs": [str(run.path) for run in runs],
        "env": asdict(comparison.env),
        "eval": asdict(config.eval),
    }
    with tracking(config.logger, folder, parameters) as tracker:
        result = run_test(comparison, folder, tracker, device)
    show(result, folder, tracker)
