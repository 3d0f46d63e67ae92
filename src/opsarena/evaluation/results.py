"""From the episodes of several players to `result.json` and `episodes.csv`."""

import csv
import json
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from opsarena.envs.episode_stats import Episodes, join
from opsarena.evaluation.statistics import interval
from opsarena.files import replacing

FORMAT = 1

Result = dict[str, Any]


def measure_of(*played: Episodes) -> str:
    """What policies are compared by: the score, if every episode has one, or else the return."""
    return "score" if all(np.isfinite(episodes.get("score", np.nan)).all() for episodes in played) else "return"


def known_means(episodes: Episodes) -> dict[str, float]:
    """Each column's mean over the episodes that have a value in it."""
    known = {name: column[np.isfinite(column)] for name, column in episodes.items()}
    return {name: float(column.mean()) for name, column in known.items() if len(column)}


def compare(played: Mapping[str, Episodes]) -> Result:
    """The `policies` and `versus` of a result. All have played the same episodes, in the same order."""
    measure = measure_of(*played.values())
    costs = dict.fromkeys(name for episodes in played.values() for name in _group(episodes, "costs"))
    result: Result = {"measure": measure, "policies": {}}
    for name, episodes in played.items():
        spent = dict.fromkeys(costs, np.zeros(len(episodes["return"]))) | _group(episodes, "costs")
        groups = {
            "costs": {key: interval(column) for key, column in spent.items()},
            "agents": {key: interval(column) for key, column in _group(episodes, "agents").items()},
            "rewards": {key: float(column.mean()) for key, column in _group(episodes, "rewards").items()},
        }
        result["policies"][name] = {
            **{key: interval(episodes[key]) for key in dict.fromkeys(["return", measure])},
            "illegal_rate": float(episodes["illegal"].sum() / max(1, episodes["decisions"].sum())),
            "length": float(episodes["length"].mean()),
            "metrics": known_means(_group(episodes, "metrics")),
            **{key: group for key, group in groups.items() if group},
        }
    if "trained" in played:
        ours = played["trained"][measure]
        result["versus"] = {name: interval(ours - played[name][measure]) for name in played if name != "trained"}
    return result


def write_results(folder: Path, result: Result, played: Mapping[str, Episodes]) -> None:
    table = join(list(played.values()))
    names = [name for name, episodes in played.items() for _ in episodes["return"]]
    with replacing(folder / "episodes.csv") as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["policy", *table])
        for name, *values in zip(names, *table.values(), strict=True):
            writer.writerow([_inert(name), *("" if np.isnan(value) else f"{value:.10g}" for value in values)])
    with replacing(folder / "result.json") as draft:
        draft.write_text(json.dumps({"format": FORMAT, **result}, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_episodes(folder: Path) -> dict[str, Episodes]:
    """What `write_results` was given as `played`."""
    with (folder / "episodes.csv").open(newline="", encoding="utf-8") as file:
        (_, *columns), *rows = csv.reader(file)
    played = {}
    for name, own in groupby(rows, key=lambda row: row[0]):
        table = np.array([[float(cell or "nan") for cell in row[1:]] for row in own])
        played[name.removeprefix("'")] = dict(zip(columns, table.T, strict=True))
    return played


def _group(episodes: Episodes, group: str) -> Episodes:
    prefix = f"{group}/"
    return {name.removeprefix(prefix): column for name, column in episodes.items() if name.startswith(prefix)}


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
