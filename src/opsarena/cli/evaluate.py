"""Compare saved policies and baselines on the same test episodes.

  opsarena-evaluate run=RUN [run_dir=OUT]     a run folder, or an MLflow run id
  opsarena-evaluate run=SWEEP                 a folder of runs: each config, across its seeds
  opsarena-evaluate run=[A,B] env.task=hard   several runs, paired; here on another task
  opsarena-evaluate env=cloud                 the baselines alone

The first run gives the environment and the settings. Change them with env=..., env.KEY=VALUE,
eval.KEY=VALUE and algo.cost_limits.NAME=LIMIT; eval.baselines.NAME=module:function adds your own rule.
logger=none skips MLflow. trust_code=true lets a run import the code that its config names.
"""

import logging
import re
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from opsarena.cli.composing import composed
from opsarena.cli.exits import exit_status
from opsarena.cli.overrides import apply_overrides, parse_overrides, take_trust
from opsarena.errors import UsageError, unknown
from opsarena.training.config import RunConfig, parse_config, read_config
from opsarena.training.folder import RunFolder, require_unused
from opsarena.training.mlflow_store import download_run
from opsarena.training.sweep import jobs_of
from opsarena.training.trust import require_trust

log = logging.getLogger(__name__)

SECTIONS = ("env", "eval", "logger", "trainer", "run_dir", "algo.cost_limits")
GROUPS = ("env", "logger", "trainer")


def main() -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(__doc__)
        return
    with exit_status(), ExitStack() as stack:
        overrides = parse_overrides(sys.argv[1:])
        named = overrides.pop("run", [])
        paths = [_find(str(name), stack) for name in (named if isinstance(named, list) else [named])]
        if any(map(_holds_runs, paths)):
            runs = [
                run for path in paths for run in (_finished_jobs(path) if _holds_runs(path) else [RunFolder.open(path)])
            ]
            _rank(runs, [_config([run], dict(overrides)) for run in runs])
        else:
            runs = list(map(RunFolder.open, paths))
            _evaluate(_config(runs, overrides), runs)


def _find(name: str, stack: ExitStack) -> Path:
    path = Path(name).expanduser()
    if not path.exists() and re.fullmatch("[0-9a-f]{32}", name):
        return download_run(name, Path(stack.enter_context(TemporaryDirectory()), name))
    return path


def _holds_runs(path: Path) -> bool:
    return not RunFolder(path).config.exists() and bool(jobs_of(path))


def _finished_jobs(sweep: Path) -> list[RunFolder]:
    jobs = jobs_of(sweep)
    if unfinished := [job.path.name for job in jobs if not job.final.exists()]:
        if len(unfinished) == len(jobs):
            raise UsageError(f"No run in {sweep} has finished. Run the sweep again with run_dir={sweep}.")
        log.warning("These runs of %s have not finished, and are left out: %s.", sweep, ", ".join(unfinished))
    return [job for job in jobs if job.final.exists()]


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


def _rank(runs: list[RunFolder], configs: list[RunConfig]) -> None:
    from opsarena.envs.factory import with_files_read
    from opsarena.training.devices import device_of, use_threads
    from opsarena.training.leaderboard import Entrant, run_leaderboard
    from opsarena.training.testing import show
    from opsarena.training.tracking import tracking

    entrants, ours = [], configs[0]
    for run, config in zip(runs, configs, strict=True):
        saved = parse_config(read_config(run.config))
        entrants.append(Entrant(run, replace(saved, env=with_files_read(config.env), eval=config.eval)))
    use_threads(ours.trainer)
    folder = RunFolder.create(ours.run_dir, "sweep-evaluate")
    with tracking(ours.logger, folder, {"runs": [str(run.path) for run in runs]}) as tracker:
        result = run_leaderboard(entrants, folder, device_of(ours.trainer))
        tracker.upload(folder.path / "result.json", folder.path / "episodes.csv")
    show(result, folder, tracker)
