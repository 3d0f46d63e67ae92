"""For a task on a user's own records: the test in the user's units, a verdict, and the changes to make now."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from opsarena.envs.episode_stats import Episodes
from opsarena.evaluation.evaluator import Evaluator
from opsarena.evaluation.results import Result, inert
from opsarena.evaluation.statistics import Interval, interval
from opsarena.files import replacing
from opsarena.policies.networks.sb3_zip import SB3Zip
from opsarena.policies.players import as_player
from opsarena.types import Floats

if TYPE_CHECKING:
    from opsarena.simulators.recorded.base import Recorded

ROWS = {"noop": "doing nothing", "heuristic": "the heuristic", "trained": "the policy", "recorded": "what happened"}
PLANS = {"trained": "plan.csv", "heuristic": "plan_heuristic.csv"}
MOST_SHOWN = 50  # of a plan's changes, in `result.json` and the report


def run_backtest(
    evaluator: Evaluator, played: Mapping[str, Episodes], trained: Path | SB3Zip | None, out: Path
) -> dict[str, Any] | None:
    """The `backtest` of a result, or None unless the task is recorded. It writes any plans to `out`."""
    if not (blocks := evaluator.env_settings.blocks(evaluator.seeds)):
        return None
    env = cast("Recorded", evaluator.env)
    starts, firsts, window = np.unique(
        env.windows.locate(evaluator.seeds).start, return_index=True, return_inverse=True
    )
    columns = {"return": "return"} | {grade: f"metrics/{grade}" for grade in env.units}
    totals: dict[str, Any] = {  # over the groups, in each window
        name: {grade: np.bincount(window, played[name][column]) for grade, column in columns.items()}
        for name in ROWS
        if name in played
    }

    def differences(ours: Mapping[str, Floats], theirs: Mapping[str, Floats]) -> dict[str, Interval]:
        return {grade: interval(ours[grade] - theirs[grade], blocks["block"][firsts]) for grade in columns}

    pairs = [("heuristic", "noop"), ("trained", "noop"), ("trained", "heuristic")]
    versus = {f"{one} - {other}": differences(totals[one], totals[other]) for one, other in pairs if one in totals}
    means = {name: {grade: float(values.mean()) for grade, values in own.items()} for name, own in totals.items()}
    means |= {"recorded": recorded} if (recorded := env.as_recorded(starts)) else {}
    choice, verdict = _verdict({pair: each["return"] for pair, each in versus.items()})
    return {
        "choice": choice,
        "verdict": verdict,
        "caption": f"Totals for {env.window}: the mean of {len(starts)} windows of the test period, with 95% intervals "
        f"from {len(np.unique(blocks['block']))} blocks of time.",
        "means": means,
        "differences": versus,
        "table": _table(env.units, means, versus),
        "plans": _plans(evaluator, env, trained, out) if env.plan_columns else {},
        **vars(env.account),
    }


def backtest_tables(result: Result) -> list[Table | Text]:
    """For the terminal."""
    if not (backtest := result.get("backtest")):
        return []
    headings, *rows = backtest["table"]
    table = Table(*headings, title=f"Backtest. {backtest['caption']}", box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(Text, row))
    lines = [f"Left out: {sentence}" for sentence in backtest["left_out"]]
    lines += [f"{plan['file']} lists {plan['changes']} change(s) to make now." for plan in backtest["plans"].values()]
    return [table, Text(backtest["verdict"], "bold"), Text("\n".join([*lines, "report.html says what was assumed."]))]


def _table(
    units: Sequence[str], means: Mapping[str, Mapping[str, float]], versus: Mapping[str, Mapping[str, Interval]]
) -> list[list[str]]:
    """Headings, and then rows. A column has the decimals that give its largest mean four digits, and at most three."""
    sizes = {grade: max(1, *(abs(own[grade]) for own in means.values())) for grade in units}
    forms = {grade: f",.{max(0, 3 - int(np.log10(size)))}f" for grade, size in sizes.items()}
    rows = [[ROWS[name], *(f"{own[grade]:{forms[grade]}}" for grade in units)] for name, own in means.items()]
    for pair, own in versus.items():
        cells = ["{mean:+{0}} [{low:{0}}, {high:{0}}]".format(forms[grade], **own[grade]) for grade in units]
        rows.append([" minus ".join(ROWS[name] for name in pair.split(" - ")), *cells])
    return [["", *(grade.replace("_", " ") for grade in units)], *rows]


def _verdict(leads: Mapping[str, Interval]) -> tuple[str, str]:
    """By return. The heuristic is simpler, so it stands until the test shows that the policy is better."""
    lead, choice = leads.get("trained - heuristic"), "heuristic"
    if not lead:
        why = "it did better than doing nothing"
    elif lead["low"] > 0:
        choice, why = "trained", "it beats the heuristic"
    elif leads["heuristic - noop"]["mean"] <= 0 < leads["trained - noop"]["low"]:
        choice, why = "trained", "it beats doing nothing, and the heuristic does not"
    else:
        why = "it beats the policy" if lead["high"] < 0 else "it is simpler, and the policy is not shown to beat it"
    if (gain := leads[f"{choice} - noop"])["mean"] <= 0:
        return "noop", "Doing nothing is the better choice: no change has shown that it pays."
    doubt = " Its gain over doing nothing could be chance; a longer history would tell." * (gain["low"] <= 0)
    return choice, f"{ROWS[choice].capitalize()} is the better choice: {why}.{doubt}"


def _plans(evaluator: Evaluator, env: "Recorded", trained: Path | SB3Zip | None, out: Path) -> dict[str, Any]:
    players, mode = {"heuristic": evaluator.baselines["heuristic"]}, evaluator.settings.mode
    if trained:
        ours = trained.player(mode) if isinstance(trained, SB3Zip) else as_player(evaluator.load(trained), mode)
        players = {"trained": ours} | players
    plans = {}
    for name, player in players.items():
        changes = env.plan(player)
        with replacing(out / PLANS[name]) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(env.plan_columns)
            writer.writerows([inert(cell) if isinstance(cell, str) else cell for cell in row] for row in changes)
        shown = [dict(zip(env.plan_columns, row, strict=True)) for row in changes[:MOST_SHOWN]]
        plans[name] = {"file": PLANS[name], "changes": len(changes), "first": shown}
    return plans
