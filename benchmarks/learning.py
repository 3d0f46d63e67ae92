"""Rerun the recipes in docs/results.md and print their rows: `python -m benchmarks.learning [RECIPE ...]`.

Each run is a real `train.py` command, timed from start to exit. Runs are kept under `--out`, and a
finished one is not run again, so several of these commands can share the work.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
RIVALS = ("untrained", "random", "blind", "heuristic")
THREE, ONE = (0, 1, 2), (0,)
TICTACTOE = "env=pettingzoo env.id=pettingzoo.classic.tictactoe_v3 eval.opponent=random eval.episodes=1000"
RECIPES = {
    "default": ("", THREE),
    **{f"{env}_ppo": (f"experiment={env}_ppo", THREE) for env in ("cloud", "gov", "civic", "delegation", "sensors")},
    "gov_ppo_lag": ("experiment=gov_ppo_lag", ONE),
    "delegation_mlp": ("experiment=delegation_ppo model=mlp", ONE),
    "cartpole": ("env=gym env.id=CartPole-v1 total_steps=200000", ONE),
    "taxi": ("env=gym env.id=Taxi-v4 total_steps=500000 eval.episodes=1000", ONE),
    "acrobot": ("env=gym env.id=Acrobot-v1", ONE),
    "pendulum": ("env=gym env.id=Pendulum-v1", ONE),
    "hidden_cartpole": ("env=gym env.id=CartPole-v1 env.wrappers=[benchmarks.hidden:NoVelocities] model=lstm", ONE),
    "spread": ("env=pettingzoo env.id=mpe2.simple_spread_v3 total_steps=100000", ONE),
    "tictactoe": (f"{TICTACTOE} total_steps=100000 algo.entropy_bonus=0.2 algo.entropy_schedule=constant", ONE),
    "grpo": ("algo=grpo", ONE),
    **{name: (f"experiment={name}", ONE) for name in ("civic_ppo_gpt2", "sensors_grpo_smollm2", "gov_sft_smollm2")},
    "gov_grpo_smollm2": ("experiment=gov_grpo_smollm2 init_from={out}/gov_sft_smollm2-0", ONE),
}


def run(words, seed, folder):
    """The run's result, and the seconds that the whole command took."""
    timing = folder / "seconds.json"
    if not timing.exists():
        shutil.rmtree(folder, ignore_errors=True)
        start = time.perf_counter()
        command = [
            sys.executable,
            "train.py",
            *words.format(out=folder.parent).split(),
            f"seed={seed}",
            f"run_dir={folder}",
        ]
        subprocess.run(command, cwd=ROOT, check=True, stdout=sys.stderr)
        timing.write_text(json.dumps(time.perf_counter() - start))
    result = folder / "result.json"
    return result.exists() and json.loads(result.read_text()), json.loads(timing.read_text())


def row(name, seed, result, seconds):
    """The recipe, its seed and minutes, the trained policy's mean, and its lead over each of `RIVALS`."""
    cells = [f"`{name}`", str(seed), f"{seconds / 60:.1f}"]
    if result:
        digits = 3 if result["measure"] == "score" else 2
        cells.append(f"{result['policies']['trained'][result['measure']]['mean']:.{digits}f}")
        leads = (result["versus"][rival] for rival in RIVALS if rival in result["versus"])
        cells += ["{mean:+.{0}f} [{low:+.{0}f}, {high:+.{0}f}]".format(digits, **lead) for lead in leads]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=", ".join(RECIPES))
    parser.add_argument("--seed", type=int, action="append", help="in place of the recipe's own seeds")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    args = parser.parse_args()
    for name in args.recipes or RECIPES:
        words, seeds = RECIPES[name]
        for seed in args.seed or seeds:
            print(row(name, seed, *run(words, seed, args.out.absolute() / f"{name}-{seed}")), flush=True)


if __name__ == "__main__":
    main()
