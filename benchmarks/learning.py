"""Rerun the recipes in docs/results.md: `python -m benchmarks.learning [TABLE or RECIPE ...] [--write]`.

A recipe is a real `train.py` sweep over its seeds. Sweeps are kept under `--out` and go on where they stopped, so
several of these commands can share the work. The tables show whatever has finished there, with its number of seeds.
"""

import argparse
import re
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.recipes import RECIPES, TABLES, TASKS
from benchmarks.text_results import text_table
from opsarena.evaluation import across_seeds
from opsarena.evaluation.results import measure_of, read_episodes
from opsarena.policies.store import read_notes
from opsarena.report.table import spread

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "docs" / "results.md"
RIVALS = ("untrained", "random", "blind", "heuristic")


def seconds_of(run):
    return read_notes(run / "policy")["train_seconds"]


class Runs:
    """A recipe's tested runs. `played[policy]` is [seeds, episodes], in score or else in return."""

    def __init__(self, sweep):
        folders = sorted(path.parent for path in sweep.glob("*/episodes.csv"))
        tests = list(map(read_episodes, folders))
        self.seeds = len(folders)
        self.played = {
            name: np.stack([test[name][measure_of(*test.values())] for test in tests]) for name in (tests or [{}])[0]
        }
        self.seconds = [sum(map(seconds_of, (folder, *folder.glob("stages/*")))) for folder in folders]

    @property
    def minutes(self):
        return f"{statistics.median(self.seconds) / 60:.1f}"

    def mean(self, policy="trained"):
        return spread(across_seeds.mean([self.played[policy]]))

    def lead(self, rival):
        """Over [seeds, episodes] of the same test episodes."""
        return spread(across_seeds.mean([self.played["trained"] - rival]), "+")

    def summary(self):
        """With how it fares against the heuristic, on its own test episodes."""
        if not self.seeds:
            return ""
        lead = across_seeds.mean([self.played["trained"] - self.played["heuristic"]])
        verdict = "**wins**" if lead["low"] > 0 else "loses" if lead["high"] < 0 else "level"
        return f"{self.mean()}<br>{self.minutes} min x {self.seeds}, {verdict}"


def leads_table(names, out):
    finished = {name: runs for name in names if (runs := Runs(out / name)).seeds}
    rivals = [rival for rival in RIVALS if any(rival in runs.played for runs in finished.values())]
    yield ["recipe", "seeds", "minutes", "result", *(f"lead over `{rival}`" for rival in rivals)]
    for name, runs in finished.items():
        yield [f"`{name}`", runs.seeds, runs.minutes, runs.mean(), *(runs.lead(runs.played[each]) for each in rivals)]


def language_table(names, out):
    rivals = "warm_start", "noop", "blind", "heuristic"
    leads = (f"lead over `{rival}`" for rival in rivals)
    yield ["recipe", "minutes", "episodes", "score of each seed", *leads, "from `blind` to `heuristic`"]
    for name in names:
        if (runs := Runs(out / name)).seeds:
            trained, blind, heuristic = (runs.played[each] for each in ("trained", "blind", "heuristic"))
            scores = ", ".join(f"{score:.3f}" for score in trained.mean(axis=1))
            leads = (runs.lead(runs.played[rival]) if rival in runs.played else "" for rival in rivals)
            way = (trained - blind).mean() / (heuristic - blind).mean()
            yield [f"`{name}`", runs.minutes, trained.shape[1], scores, *leads, f"{way:.0%}"]


def parity_table(names, out):
    yield ["simulator", "seeds", "ours", "sb3-contrib", "our lead"]
    for env in ("cloud", "gov"):
        ours, theirs = Runs(out / f"{env}_by_ppo"), Runs(out / f"{env}_by_sb3_maskable")
        if ours.seeds == theirs.seeds > 0:
            yield [f"`{env}`", ours.seeds, ours.mean(), theirs.mean(), ours.lead(theirs.played["trained"])]


def policies_table(names, out):
    yield ["task", "random", "heuristic", "planner", "MLP", "LSTM", "language model"]
    for env, task in TASKS.items():
        if (rules := Runs(out / f"{env}_rules")).seeds:
            planner = rules.mean("planner") if "planner" in rules.played else f"{rules.mean('oracle')}<br>an oracle"
            learners = (f"{env}_default_mlp", f"{env}_default_lstm", f"{env}_language")
            trained = [Runs(out / name).summary() for name in learners]
            yield [f"`{env}` `{task}`", rules.mean("random"), rules.mean("heuristic"), planner, *trained]


def markdown(table, out):
    special = {"parity": parity_table, "policies": policies_table, "language": language_table, "text": text_table}
    header, *rows = special.get(table, leads_table)(TABLES[table], out)
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if rows else None


def run(name, most_seeds, out):
    words, seeds = RECIPES[name]
    seeds = ",".join(map(str, range(min(seeds, most_seeds))))
    command = ["train.py", "-m", *words.format(out=out).split(), f"seed={seeds}", f"run_dir={out / name}"]
    subprocess.run([sys.executable, *command], cwd=ROOT, check=True, stdout=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*TABLES, *RECIPES]))
    parser.add_argument("--seeds", type=int, default=5, help="at most; 0 runs nothing")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--write", action="store_true", help="replace these recipes' tables in docs/results.md")
    args = parser.parse_args()
    out, chosen = args.out.absolute(), [each for name in args.names or TABLES for each in TABLES.get(name, [name])]
    if unknown := [name for name in chosen if name not in RECIPES]:
        parser.error(f"there is no table or recipe {unknown[0]}")
    for name in chosen if args.seeds else ():
        run(name, args.seeds, out)
    for table, recipes in TABLES.items():
        if recipes.keys() & set(chosen) and (text := markdown(table, out)):
            print(text, end="\n\n")
            if args.write:
                marked = re.compile(f"(?<=<!-- {table} -->\n)(\\|.*\n)*")
                RESULTS.write_text(marked.sub(f"{text}\n", RESULTS.read_text()))


if __name__ == "__main__":
    main()
