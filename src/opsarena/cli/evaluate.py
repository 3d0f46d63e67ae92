"""Compare saved policies and baselines on the same test episodes.

  opsarena-evaluate run=RUN [run_dir=OUT]     a run folder, an MLflow run id or hf://OWNER/NAME
  opsarena-evaluate run=SWEEP                 a folder of runs: each config, across its seeds
  opsarena-evaluate run=[A,B] env.task=hard   several runs, paired; here on another task
  opsarena-evaluate env=cloud                 the baselines alone
  opsarena-evaluate run=MODEL.zip [vec_normalize=FILE.pkl] env=gym env.id=ID trust_code=true
                                              a model that Stable-Baselines3 saved

The first run gives the environment and the settings. Change them with env=..., env.KEY=VALUE,
eval.KEY=VALUE and algo.cost_limits.NAME=LIMIT. eval.baselines.NAME=module:function adds your own rule, and
eval.endpoints.NAME.url=URL eval.endpoints.NAME.model=MODEL a model behind an OpenAI-compatible endpoint.
On a text task, eval.samples=N adds pass@k. logger=none skips MLflow.
trust_code=true lets a run import the code, and call the servers, that its config names.
"""

import logging
import re
import sys
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from opsarena.cli.composing import composed
from opsarena.cli.exits import exit_status
from opsarena.cli.options import asked_for_help
from opsarena.cli.overrides import apply_overrides, parse_overrides, take_trust
from opsarena.errors import UsageError, unknown
from opsarena.folder import RunFolder, require_unused
from opsarena.policies.hub import located
from opsarena.tracking.mlflow_store import download_run
from opsarena.training.config import RunConfig, parse_config, read_config
from opsarena.training.outside_code import require_trust
from opsarena.training.sweep import jobs_of

if TYPE_CHECKING:
    from opsarena.policies.networks.sb3_zip import SB3Zip

log = logging.getLogger(__name__)

SECTIONS = ("env", "eval", "logger", "trainer", "run_dir", "algo.cost_limits")
GROUPS = ("env", "logger", "trainer")
# The keys that have no default. Each is composed with a stand-in, which the user's own value then replaces.
NEEDED = {
    **{f"env={name}": {"env.id": "later"} for name in ("gym", "pettingzoo", "textarena", "gem", "reasoning_gym")},
    "env=openenv": {"env.url": "later"},
    "env=prompts": {"env.data": "later", "env.rewards": "[later]"},
}


def main() -> None:
    if asked_for_help(__doc__):
        return
    with exit_status(), ExitStack() as stack:
        overrides = parse_overrides(sys.argv[1:])
        paths = [_find(str(name), stack) for name in _listed(overrides.pop("run", []))]
        normalisers = _listed(overrides.pop("vec_normalize", []))
        if any(map(_holds_runs, paths)) and not normalisers:
            _rank(paths, overrides)
        else:
            runs = _opened(paths, normalisers, overrides.get("trust_code") is True)
            ours = [run for run in runs if isinstance(run, RunFolder)]
            _evaluate(_config(ours, overrides, baselines_alone=not runs), runs)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _opened(paths: list[Path], normalisers: list[str | None], trust: bool) -> list["RunFolder | SB3Zip"]:
    zips = [path for path in paths if path.suffix.lower() == ".zip" and not path.is_dir()]
    if normalisers and len(normalisers) != len(zips):
        raise UsageError(f"vec_normalize needs a file, or null, for each zip in run=, and there are {len(zips)}.")
    if not zips:
        return list(map(RunFolder.open, paths))
    if not trust:
        raise UsageError(f"{zips[0]} holds pickles, which run code as they load. If you trust it, add trust_code=true.")
    from opsarena.policies.networks.sb3_zip import SB3Zip

    files = (Path(str(name)).expanduser() if name else None for name in normalisers)
    return [SB3Zip(path, next(files, None)) if path in zips else RunFolder.open(path) for path in paths]


def _find(name: str, stack: ExitStack) -> Path:
    path = located(name)
    if not path.exists() and re.fullmatch("[0-9a-f]{32}", name):
        return download_run(name, Path(stack.enter_context(TemporaryDirectory()), name))
    return path


def _holds_runs(path: Path) -> bool:
    return not RunFolder(path).config.exists() and bool(jobs_of(path))


def _finished_jobs(sweep: Path, left_out: dict[str, str]) -> list[RunFolder]:
    jobs = jobs_of(sweep)
    if unfinished := [job.path.name for job in jobs if not job.final.exists()]:
        if len(unfinished) == len(jobs):
            raise UsageError(f"No run in {sweep} has finished. Run the sweep again with run_dir={sweep}.")
        log.warning("These runs of %s have not finished, and are left out: %s.", sweep, ", ".join(unfinished))
        left_out |= {f"{sweep.name}/{job}": "it has not finished" for job in unfinished}
    return [job for job in jobs if job.final.exists()]


@cache
def _defaults(*words: str) -> dict[str, Any]:
    """Composed once, and not for each run of a sweep."""
    return composed(words)


def _config(runs: list[RunFolder], overrides: dict[str, Any], baselines_alone: bool = False) -> RunConfig:
    trust, given = take_trust(overrides), list(overrides)
    for key in given:
        if not any(key == section or key.startswith(f"{section}.") for section in SECTIONS):
            raise unknown("key", key, ["run", "vec_normalize", "trust_code", *SECTIONS])
    if not runs and "env" not in given:
        raise UsageError("Say what to evaluate: run=RUN, or env=NAME for the baselines alone. A zip needs both.")
    groups = [f"{group}={overrides.pop(group)}" for group in GROUPS if group in overrides]
    # Where to log and what to compute on are this machine's business, whatever the run had.
    needed = next((NEEDED[word] for word in groups if word in NEEDED), {})
    if missing := [key for key in needed if key not in given]:
        raise UsageError(f"{missing[0]} needs a value: pass {missing[0]}=...")
    data = deepcopy(_defaults(*groups, *(f"{key}={stand_in}" for key, stand_in in needed.items())))
    if runs:
        saved = asdict(parse_config(read_config(runs[0].config)))  # with the keys added since it was written
        data |= {key: saved[key] for key in ("algo", "model", "eval", *["env"] * ("env" not in given))}
        data["eval"]["episodes"] = data["eval"]["episodes"] or _defaults()["eval"]["episodes"]
    else:
        data["eval"]["planner"] = baselines_alone and "task" in data["env"]
    apply_overrides(data, overrides)
    config = parse_config(data)
    if not config.eval.episodes:
        raise UsageError("eval.episodes=0 leaves nothing to evaluate.")
    if not trust:
        require_trust(config.env, config.eval, given)
    require_unused(config.run_dir)
    return config


def _evaluate(config: RunConfig, runs: list["RunFolder | SB3Zip"]) -> None:
    from opsarena.envs.factory import with_files_read
    from opsarena.training.devices import device_of, use_threads
    from opsarena.training.testing import Comparison, open_evaluator, run_test, show
    from opsarena.training.tracking import require_logger, tracking

    use_threads(config.trainer)
    require_logger(config.logger)
    device = device_of(config.trainer)
    comparison = Comparison(with_files_read(config.env), config.eval, config.algo.cost_limits, runs)
    open_evaluator(comparison, device).close()  # a mistake should leave no folder behind
    folder = RunFolder.create(config.run_dir, f"{config.env.name}-evaluate")
    parameters = {
        "runs": [str(run.path) for run in runs],
        "env": asdict(comparison.env),
        "eval": asdict(config.eval),
    }
    with tracking(config.logger, folder, parameters) as tracker:
        result = run_test(comparison, folder, tracker, device)
    show(result, folder, tracker)


def _rank(paths: list[Path], overrides: dict[str, Any]) -> None:
    from opsarena.envs.factory import with_files_read
    from opsarena.training.devices import device_of, use_threads
    from opsarena.training.leaderboard import Entrant, playing_on, run_leaderboard
    from opsarena.training.testing import open_evaluator, show
    from opsarena.training.tracking import require_logger, tracking

    entrants = []
    left_out: dict[str, str] = {}
    for path in paths:
        for run in _finished_jobs(path, left_out) if _holds_runs(path) else [RunFolder.open(path)]:
            ours, saved = _config([run], dict(overrides)), parse_config(read_config(run.config))
            entrants.append(Entrant(run, replace(saved, env=with_files_read(ours.env), eval=ours.eval)))
    use_threads(ours.trainer)
    require_logger(ours.logger)
    device = device_of(ours.trainer)
    for entrant in entrants:  # a mistake should leave no folder behind
        open_evaluator(entrant.comparison, device).close()
    folder = RunFolder.create(ours.run_dir, "sweep-evaluate")
    with tracking(ours.logger, folder, {"runs": [str(entrant.folder.path) for entrant in entrants]}) as tracker:
        result = run_leaderboard(entrants, folder, playing_on(device), left_out)
        tracker.upload(*folder.findings)
    show(result, folder, tracker)


if __name__ == "__main__":
    main()
