"""Time and memory for made-up traces and case logs of several sizes.

python -m benchmarks.own_data [ROWS ...]
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from opsarena.envs.seeds import TEST
from opsarena.evaluation.episodes import play
from opsarena.simulators.settings import SimulatorSettings

OPENING = pd.Timestamp("2023-01-01", tz="Europe/Amsterdam")
READINGS, EVENTS, DAYS = 4000, 5, 730  # of each machine; of each case; of a log


def traces(rows, rng):
    machine, reading = np.divmod(np.arange(rows), READINGS)
    cpu = rng.uniform(2, 80, machine.max() + 1)[machine] * rng.uniform(0.8, 1.2, rows)
    return {"timestamp": OPENING + pd.to_timedelta(5 * reading, "min"), "host": machine, "cpu": cpu.round(2)}


def cases(rows, rng):
    case, event = np.divmod(np.arange(rows), EVENTS)
    arrived = OPENING + pd.to_timedelta(rng.integers(DAYS * 86400, size=case.max() + 1)[case], "s")
    return {
        "case:concept:name": case,
        "case:service": case % 7,
        "case:deadline": arrived + pd.Timedelta(days=30),
        "concept:name": event,
        "time:timestamp": arrived + pd.to_timedelta(event * rng.integers(4 * 86400, size=rows), "s"),
    }


def write(table, rows, path):
    pd.DataFrame(table(rows, np.random.default_rng(0))).sample(frac=1, random_state=0).to_csv(path, index=False)


def measure(keys):
    """The seconds to be ready to train, and for the heuristic to play the test; the peak memory in MB."""
    began = time.process_time()
    settings = SimulatorSettings(**keys).self_contained()
    env, ready = settings.make(500), time.process_time()
    play(env, env.baselines()["heuristic"], settings.held_out_seeds(TEST, 0, 500))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{env.windows.groups[-1]} | {ready - began:.1f} | {time.process_time() - ready:.1f} | {memory:,.0f}"


def alone(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(function, arguments)


if __name__ == "__main__":
    print("| data | rows | groups | read and tune, s | one test, s | peak MB |\n|---|---|---|---|---|---|")
    for name, table in (("cloud", traces), ("gov", cases)):
        for rows in map(int, sys.argv[1:] or [100_000, 1_000_000]):
            with tempfile.TemporaryDirectory() as folder:
                alone(write, table, rows, path := str(Path(folder, "data.csv")))
                print(f"| {table.__name__} | {rows:,} | {alone(measure, {'name': name, table.__name__: path})} |")
