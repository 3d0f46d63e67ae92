"""Put saved policies and baselines through the same test episodes. Training and `evaluate.py` both end here."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console

from opsarena.envs.limits import limits_of
from opsarena.envs.seeds import TEST
from opsarena.envs.settings import EnvSettings, ForeignSettings
from opsarena.envs.tally import Episodes
from opsarena.errors import UsageError
from opsarena.evaluation.results import Result, compare, write_results
from opsarena.evaluation.settings import EvalSettings
from opsarena.policies.sb3_zip import SB3Zip
from opsarena.policies.store import read_notes, require_fit
from opsarena.report.images import draw_comparison
from opsarena.report.pages import headline, write_run_report
from opsarena.report.replay import Replay, Take, write_replay
from opsarena.report.table import comparison_table, leaderboard_tables
from opsarena.report.transcript import transcript
from opsarena.training.config import RunConfig, flatten, parse_config, read_config
from opsarena.training.folder import RunFolder
from opsarena.training.history import read_series
from opsarena.training.judge import Judge
from opsarena.training.tracking import Tracker

WIDTH_OF_A_LOG = 160


@dataclass(frozen=True)
class Comparison:
    """The first of `runs` is `trained`; any others go by their folders' or files' names."""

    env: EnvSettings
    eval: EvalSettings
    cost_limits: Mapping[str, float | None]
    runs: Sequence[RunFolder | SB3Zip]

    @property
    def subject(self) -> RunFolder | None:
        """The run that `trained` comes from, if it is one of ours."""
        return self.runs[0] if self.runs and isinstance(self.runs[0], RunFolder) else None

    def policies(self) -> dict[str, Path | SB3Zip]:
        """What is to be tested, by its name in the table."""
        policies = {
            f"run {number}: {run.path.name}" if number > 1 else "trained": self._tested(run)
            for number, run in enumerate(self.runs, start=1)
        }
        if subject := self.subject:
            policies |= {"warm_start": subject.warm_start} if subject.warm_start.is_dir() else {}
            policies["untrained"] = subject.untrained
        return policies

    def _tested(self, run: RunFolder | SB3Zip) -> Path | SB3Zip:
        if isinstance(run, SB3Zip):
            return run
        if (folder := run.policy(self.eval.checkpoint)).is_dir():
            return folder
        remedies = [f"eval.checkpoint={name}" for name in ("final", "best", "latest") if run.policy(name).is_dir()]
        remedies += [f"resume={run.path}"] * (run.checkpoint.exists() or not remedies)
        raise UsageError(f"{run.path} has no {folder.name}/. Try {', or '.join(remedies)}.")


def env_label(env: EnvSettings) -> str:
    return env.id if isinstance(env, ForeignSettings) else f"{env.name} {env.task}"


def run_label(config: RunConfig) -> str:
    model = Path(config.model.name).name if config.model.kind == "language" else config.model.kind
    return f"{config.algo.name} with {model} on {env_label(config.env)}"


def open_judge(comparison: Comparison, device: torch.device) -> Judge:
    """Raises if any part of the comparison cannot be played."""
    judge = Judge(comparison.env, comparison.eval, TEST, comparison.eval.episodes, device)
    for saved in comparison.policies().values():
        if isinstance(saved, SB3Zip):
            saved.require_fit(judge.env.spaces)
        else:
            require_fit(saved, judge.env.spaces)
    return judge


def play_saved(judge: Judge, saved: Path | SB3Zip, replay: bool = False) -> tuple[Episodes, Take | None]:
    """The policy is freed on return, so that one is in memory at a time."""
    if isinstance(saved, SB3Zip):
        player = saved.player(judge.settings.mode)
        return judge.play(player), judge.replay(player) if replay else None
    policy = judge.load(saved)
    return judge.play_policy(policy), judge.replay(policy) if replay else None


def run_test(comparison: Comparison, out: RunFolder, tracker: Tracker, device: torch.device) -> Result:
    played, subject = {}, comparison.subject
    takes: dict[str, Take] = {}
    with closing(open_judge(comparison, device)) as judge:
        for name, saved in comparison.policies().items():
            played[name], take = play_saved(judge, saved, replay=name == "trained")
            takes |= {name: take} if take else {}
        played |= {name: judge.play(player) for name, player in judge.baselines.items()}
        rival = "heuristic" if "heuristic" in judge.baselines else "random"
        takes[rival] = judge.replay(judge.baselines[rival])
    notes = read_notes(subject.policy(comparison.eval.checkpoint)) if subject else {}
    about = {
        "env": env_label(comparison.env),
        "env_version": judge.env.version,
        **{key: notes.get(key) for key in ("env_steps", "fork_steps", "train_seconds")},
        "episodes": comparison.eval.episodes,
        "mode": comparison.eval.mode,
        "checkpoint": comparison.eval.checkpoint if subject else None,
        "opponent": comparison.eval.opponent if judge.opponent else None,
        "cost_limits": limits_of(judge.env, comparison.cost_limits) or None,
        "heuristic_used_as": notes.get("heuristic_used_as") or None,
    }
    result = {key: value for key, value in about.items() if value is not None} | compare(played)
    write_results(out.path, result, played)
    tracker.log(_test_metrics(result), notes.get("env_steps", 0))
    simulator = None if isinstance(comparison.env, ForeignSettings) else comparison.env.name
    _illustrate(out, result, {"simulator": simulator, "seed": int(judge.seeds[0]), "players": takes}, subject)
    tracker.upload(*out.findings, out.metrics)
    return result


def _illustrate(out: RunFolder, result: Result, replay: Replay, subject: RunFolder | None) -> None:
    write_replay(out.path / "replay.json", replay)
    if samples := transcript(replay):
        (out.path / "samples.txt").write_text(samples, encoding="utf-8")
    draw_comparison(out.path / "comparison.png", {f"{result['env']}: test {result['measure']}": headline(result)})
    title = run_label(parse_config(read_config(subject.config))) if subject else result["env"]
    write_run_report(out.report, title, result, read_series(subject.metrics) if subject else {}, replay)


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
