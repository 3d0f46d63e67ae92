"""Seconds from the command to the first step of training, against sb3-contrib: `python -m benchmarks.start_up`."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

TRAIN = str(Path(__file__).parents[1] / "train.py")
RUNS = 7
STOP = """
import os
from lightning import Callback

class Stop(Callback):
    def on_train_batch_start(self, *_):
        os._exit(0)
"""
PEER = """
import os
from sb3_contrib import MaskablePPO

MaskablePPO("MlpPolicy", "CartPole-v1").learn(1, callback=lambda *_: os._exit(0), use_masking=False)
"""
COMMANDS = {
    "opsarena": [TRAIN, "env=gym", "env.id=CartPole-v1", "logger=none", "+callbacks.stop._target_=stop.Stop"],
    "sb3-contrib": ["-c", PEER],
    "--help": [TRAIN, "--help"],
    "a mistyped key": [TRAIN, "algo.gama=1"],
}


def seconds(arguments: list[str]) -> float:
    with TemporaryDirectory() as folder:
        Path(folder, "stop.py").write_text(STOP)
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0 or "Unknown key" in done.stderr, done.stderr
        return time.perf_counter() - start


if __name__ == "__main__":
    _, *rounds = ([seconds(arguments) for arguments in COMMANDS.values()] for _ in range(1 + RUNS))  # one warms up
    for name, times in zip(COMMANDS, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
