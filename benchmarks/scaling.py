"""The cost of an iteration at ten times the work: `python -m benchmarks.scaling [KEY ...]`. Use an idle machine."""

import os
import statistics
import sys
from contextlib import nullcontext

os.environ.setdefault("OMP_NUM_THREADS", "1")

from benchmarks.runners import text
from benchmarks.runners.ours import config_for, steps_per_second
from opsarena.cli.process import start_quickly

RUNS = 3
CASES = [
    ("algo=ppo algo.target_kl=null", "algo.envs", 256),
    ("algo=ppo env=gym env.id=CartPole-v1 algo.target_kl=null", "algo.envs", 16),
    ("algo=grpo model=mlp", "algo.group_size", 8),
    ("algo=grpo", "algo.group_size", 8),
    ("algo=grpo", "algo.envs", 3),
    ("text", "model.max_new_tokens", 19),  # the task of `text_long_reply`
]


def seconds_an_iteration(words):
    """Of the second iteration, as the first also sets things up."""
    algo = config_for(words, "cpu", 0).algo
    steps = algo.envs * (algo.group_size if "env=prompts" in words else algo.rollout_steps)
    rates = [steps_per_second(f"{words} total_steps={steps + 1}", "cpu", seed, warm_up=False) for seed in range(RUNS)]
    return steps / statistics.median(rates)


if __name__ == "__main__":
    start_quickly()
    print("| run | key | seconds an iteration | at ten times | ratio |\n" + "|---" * 5 + "|")
    for name, key, size in (case for case in CASES if case[1] in sys.argv[1:] or not sys.argv[1:]):
        with text.task(60, size) if name == "text" else nullcontext(name) as words:
            small, large = (seconds_an_iteration(f"{words} {key}={size * scale}") for scale in (1, 10))
        print(f"| `{name}` | `{key}={size}` | {small:.2f} | {large:.2f} | {large / small:.1f} |", flush=True)
