"""Two free-text iterations of `algo=grpo model=llama3_8b`, in 4 bits, on random weights of its real dimensions.

`python -m benchmarks.large_model` writes 6 GB to a temporary folder, and prints the run's peak memory beside
the estimate. The prompts and replies are short, since on a CPU each pass unpacks every weight.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.runners import random_llama, text
from opsarena.folder import RunFolder
from opsarena.memory import GB
from opsarena.policies.llm.memory import Footprint, Workload
from opsarena.training.checkpoint import read_checkpoint
from opsarena.training.config import parse_config, read_config

WORDS = (
    "model=llama3_8b model.checkpointing=true algo.envs=1 algo.kl_penalty=0 total_steps=16 eval.episodes=0 logger=none"
)

if __name__ == "__main__":
    with TemporaryDirectory() as model, TemporaryDirectory() as place:
        config, run = random_llama.write_model(Path(model), random_llama.REAL, four_bit=True), RunFolder(Path(place))
        words = f"{text.task_for(model, prompt_words=12, reply_tokens=3)} {WORDS} run_dir={place}".split()
        start = time.perf_counter()
        subprocess.run([sys.executable, Path(__file__).parents[1] / "train.py", *words], check=True)
        minutes, state = (time.perf_counter() - start) / 60, read_checkpoint(run.checkpoint)
        assert state["progress"]["iterations"] == 2
        assert all(".lora_" in name and weight.any() for name, weight in state["state_dict"].items())
        settings = parse_config(read_config(run.config)).model
        sizes = {
            "peak": 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss,
            "estimate": Footprint(config, settings, Workload()).peak(settings),
            "checkpoint": run.checkpoint.stat().st_size,
        }
        print(f"{minutes:.1f} minutes", *(f"{name} {size / GB:.1f} GB" for name, size in sizes.items()), sep="; ")
