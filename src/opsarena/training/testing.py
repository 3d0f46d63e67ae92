"""Put saved policies and baselines through the same test episodes. Training and `evaluate.py` both end here."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from opsarena.envs.factory import make_env
from opsarena.envs.limits import limits_of
from opsarena.envs.seeds import TEST
from opsarena.envs.settings import EnvSettings, ForeignSettings
from opsarena.envs.tally import Episodes
from opsarena.errors import UsageError
from opsarena.evaluation.results import Result, compare, write_results
from opsarena.evaluation.settings import EvalSettings
from opsarena.policies.store import read_notes, require_fit
from opsarena.report.table import comparison_table, leaderboard_tables
from opsarena.report.transcript import transcript
from opsarena.training.config import flatten
from opsarena.training.folder import RunFolder
from opsarena.training.judge import Judge
from opsarena.training.tracking import Tracker

SAMPLES = "samples.txt"
WIDTH_OF_A_LOG = 160


@dataclass(frozen=True)
class Comparison:
    """The first of `runs` is `trained`; any others go by their folders' names."""

    env: EnvSettings
    eval: EvalSettings
    cost_limits: Mapping[str, float | None]
    runs: Sequence[RunFolder]

    def policies(self) -> dict[str, Path]:
        """The policy folders to be tested, by their names in the table."""
        folders = [run.best if self.eval.checkpoint == "best" else run.final for run in self.runs]
        for run, folder in zip(self.runs, folders, strict=True):
            if not folder.is_dir():
                remedy = (
                    "eval.checkpoint=final" if folder == run.best else f"eval.checkpoint=best, or resume={run.path}"
                )
                raise UsageError(f"{run.path} has no {folder.name}/. Try {remedy}.")
        names = [f"run {number}: {run.path.name}" for number, run in enumerate(self.runs[1:], start=2)]
        if not folders:
            return {}
        warm_start = self.runs[0].warm_start
        return {
            "trained": folders[0],
            **dict(zip(names, folders[1:], strict=True)),
            **({"warm_start": warm_start} if warm_start.is_dir() else {}),
            "untrained": self.runs[0].untrained,
        }


def env_label(env: EnvSettings) -> str:
    return env.id if isinstance(env, ForeignSettings) else f"{env.name} {env.task}"


def open_judge(comparison: Comparison, device: torch.device) -> Judge:
    """Raises if any part of the comparison cannot be played."""
    judge = Judge(comparison.env, comparison.eval, TEST, comparison.eval.episodes, device)
    for folder in comparison.policies().values():
        require_fit(folder, judge.env.spaces)
    return judge


def run_test(comparison: Comparison, out: RunFolder, tracker: Tracker, device: torch.device) -> Result:
    with closing(open_judge(comparison, device)) as judge:
        folders = comparison.policies()
        played = {
            name: _play_saved(judge, folder, out.path / SAMPLES if name == "trained" else None)
            for name, folder in folders.items()
        }
        played |= {name: judge.play(player) for name, player in judge.baselines.items()}
    notes = read_notes(folders["trained"]) if folders else {}
    about = {
        "env": env_label(comparison.env),
        "env_version": judge.env.version,
        **{key: notes.get(key) for key in ("env_steps", "fork_steps", "train_seconds")},
        "episodes": comparison.eval.episodes,
        "mode": comparison.eval.mode,
        "checkpoint": comparison.eval.checkpoint if folders else None,
        "opponent": comparison.eval.opponent if judge.opponent else None,
        "cost_limits": limits_of(judge.env, comparison.cost_limits) or None,
        "heuristic_used_as": notes.get("heuristic_used_as") or None,
    }
    result = {key: value for key, value in about.items() if value is not None} | compare(played)
    write_results(out.path, result, played)
    tracker.log(_test_metrics(result), notes.get("env_steps", 0))
    tracker.upload(*(out.path / name for name in ("result.json", "episodes.csv", SAMPLES)), out.metrics)
    return result


def _play_saved(judge: Judge, folder: Path, samples: Path | None) -> Episodes:
    """One policy is in memory at a time."""
    policy: Any = judge.load(folder)
    if samples and policy.blueprint.model.kind == "language":
        with closing(make_env(judge.env_settings, 1)) as env:
            samples.write_text(transcript(env, policy, int(judge.seeds[0]), judge.settings.mode), encoding="utf-8")
    return judge.play_policy(policy)


def _test_metrics(result: Result) -> dict[str, float]:
    """All of `trained`'s figures, each lead with its bounds, and the others' headline means."""
    policies, measure = result["policies"], result["measure"]
    chosen = {**policies.get("trained", {}), "versus": result.get("versus", {})}
    chosen["baselines"] = {name: policy[measure]["mean"] for name, policy in policies.items() if name != "trained"}
    return {f"test/{name.removesuffix('/mean')}": value for name, value in flatten(chosen, "/")}


def show(result: Result | None, folder: RunFolder, tracker: Tracker) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = WIDTH_OF_A_LOG
    if result:
        console.print(*(leaderboard_tables(result) if "tasks" in result else [comparison_table(result)]))
    for line in filter(None, [f"Saved in {folder.path}", tracker.hint()]):
        console.print(line, markup=False, soft_wrap=True)
