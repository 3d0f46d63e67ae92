"""Kill runs at random moments, and check that they resume exactly: `python -m benchmarks.kills [CASE ...]`.

Moments are drawn evenly from the time that an unbroken run takes, several for each run. A moment is so many seconds
after the run has come so far, which keeps it in its place however often the run has started again. Attempts are forked
from a process that has done the imports, to save time.
"""

import os
import random
import signal
import sys
import time
import traceback
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.pop("MLFLOW_TRACKING_URI", None)
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import psutil

from opsarena.cli import train
from opsarena.tracking.history import read_entries, read_series
from opsarena.tracking.mlflow_store import connect
from support.models import save_tiny_model
from support.prompts import PROMPTS, write_prompts
from support.runs import result_of, run_id_of, same_weights
from support.servers import wait_until

# With a checkpoint at every iteration.
EACH = "trainer.checkpoint_seconds=1e-9 eval.episodes=8 eval.validation_episodes=4 run_dir=run"
CASES = {
    "network": "eval.every=480 model=lstm algo.envs=8 algo.rollout_steps=20 total_steps=1600",
    "text": f"algo=grpo model.name=../model model.dtype=float32 model.max_new_tokens=4 {PROMPTS} "
    "env.data=../data.jsonl algo.envs=2 eval.every=64 algo.kl_penalty=0.1 total_steps=128 logger=csv",
    "ranks": "trainer=ddp_cpu env=gov algo=ppo_lag algo.envs=4 eval.every=1024 total_steps=2560 logger=csv",
}
KILLS_A_RUN = 9
HELD_FOR_A_WRITE = 0.4  # the fraction of kills that wait for the next, which is too brief to be met often by chance
MOMENTS = ("start-up", "training", "a write", "the test")
LONGEST_ATTEMPT = 600  # seconds


def start(words: str) -> psutil.Process:
    """The command, or else what goes on from the folder that it has left."""
    words = "resume=run trust_code=true" if Path("run/config.yaml").exists() else words
    sys.stdout.flush()
    if pid := os.fork():
        return psutil.Process(pid)
    status = 1
    try:
        with Path("output.txt").open("a") as output:
            os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
        sys.argv[1:] = words.split()
        train.main()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def progress() -> tuple[int, ...]:
    """How far the run has come, by its files."""
    files = [Path("run", name).exists() for name in ("config.yaml", "policy", "result.json")]
    return sum(files), max((entry.step for entry in read_entries(Path("run/metrics.jsonl"))[0]), default=-1)


def watch(process: psutil.Process) -> Iterator[tuple[int, ...]]:
    """Its progress, every few milliseconds until it ends."""
    deadline = time.monotonic() + LONGEST_ATTEMPT
    while not is_over(process):
        assert time.monotonic() < deadline, f"an attempt hangs: see {Path('output.txt').absolute()}"
        yield progress()
        time.sleep(0.02)


def finish(process: psutil.Process) -> None:
    assert process.wait(LONGEST_ATTEMPT) == 0, f"an attempt failed: see {Path('output.txt').absolute()}"


def kill(words: str, mark: tuple[int, ...], seconds: float, rng: random.Random) -> str | None:
    """What the attempt was doing, or None if it finished first. Of several ranks, one or all are killed."""
    began, process = time.time(), start(words)
    next((reached for reached in watch(process) if reached >= mark), None)
    time.sleep(seconds)
    if rng.random() < HELD_FOR_A_WRITE:
        while not (is_over(process) or Path("run/policy").exists() or is_writing(began)):
            time.sleep(0.001)
    if is_over(process):
        return finish(process)
    ranks = [process, *(child for child in process.children() if is_a_rank(child))]
    for rank in rng.choice([ranks, *([rank] for rank in ranks)]):
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(signal.SIGKILL)
    if process.wait(LONGEST_ATTEMPT) == 0:  # the rank had done its part
        return None
    wait_until(lambda: all(map(is_over, ranks)), seconds=60)  # no rank may outlive the first
    fresh = [path for path in Path("run").rglob("*") if path.stat().st_mtime >= began]
    if is_writing(began):
        return "a write"
    if Path("run/policy") in fresh:
        return "the test"
    return "training" if Path("run/metrics.jsonl") in fresh else "start-up"


def is_writing(began: float) -> bool:
    """Whether there is a draft of a checkpoint, a policy or a config that no earlier attempt left."""
    with suppress(FileNotFoundError):  # it has just been renamed
        return any(
            path.stat().st_mtime >= began for name in ("*.draft", "*/*.draft") for path in Path("run").glob(name)
        )
    return False


def is_a_rank(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return "opsarena.cli.join" in process.cmdline()
    return False


def is_over(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def differences(unbroken: Path) -> list[str]:
    def curves(run: Path) -> dict[str, dict[int, float]]:
        series = read_series(run / "metrics.jsonl")
        return {name: series[name] for name in series if name.startswith(("train/", "update/", "validation/"))}

    same = {name: same_weights(Path("run", name), unbroken / name) for name in ("policy", "best", "untrained")}
    same["results"] = result_of("run")["policies"] == result_of(unbroken)["policies"]
    same["curves"] = curves(Path("run")) == curves(unbroken)
    if Path("run/mlflow.json").exists():
        run = connect()[0].get_run(run_id_of("run"))
        same["MLflow"] = run.info.status == "FINISHED" and "test/score" in run.data.metrics
    return [name for name in same if not same[name]]


def measure(name: str, kills: int, rng: random.Random) -> bool:
    words, moments, runs, wrong = f"{EACH} {CASES[name]}", Counter(), 0, 0
    with chdir(mkdtemp(dir=".", prefix=f"{name}-")):
        began, marks, unbroken = time.monotonic(), {progress(): 0.0}, Path("run").absolute()
        for reached in watch(process := start(words)):
            marks.setdefault(reached, time.monotonic() - began)
        finish(process)
        length = time.monotonic() - began
    print(f"An unbroken {name} run takes {length:.1f} s.", file=sys.stderr)
    while moments.total() < kills:
        with chdir(mkdtemp(dir=".", prefix=f"{name}-")):
            before = moments.total()
            for second in sorted(rng.uniform(0, length) for _ in range(min(KILLS_A_RUN, kills - before))):
                mark = max(mark for mark in marks if marks[mark] <= second)
                if not (moment := kill(words, mark, second - marks[mark], rng)):
                    break
                moments[moment] += 1
            else:
                finish(start(words))
            runs += moments.total() > before
            if found := differences(unbroken):
                wrong += 1
                print(f"{Path.cwd()} differs from {unbroken} in: {', '.join(found)}", file=sys.stderr)
    print(f"| {name} | {' | '.join(str(moments[moment]) for moment in MOMENTS)} | {runs} | {runs - wrong} |")
    return not wrong


def warm_up() -> None:
    """Import and compile here, once, what each attempt would."""
    save_tiny_model("llama", "model")
    write_prompts()
    for module in ("opsarena.tracking.mlflow_model", "mlflow.store.tracking.sqlalchemy_store"):
        import_module(module)
    for words in CASES.values():
        with chdir(mkdtemp(dir=".")):
            train.train(
                *train.requested(
                    f"{EACH} {words} trainer=cpu logger=none total_steps=1".replace("trainer=ddp_cpu", "").split()
                )
            )


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--kills", type=int, default=100, help="in all")
    parser.add_argument("--seed", type=int, default=0)
    chosen = parser.parse_args()
    with chdir(scratch := mkdtemp(prefix="kills-")):
        with redirect_stdout(sys.stderr):
            warm_up()
        print(f"| case | {' | '.join(f'kills in {moment}' for moment in MOMENTS)} | runs | identical |\n{'|---' * 7}|")
        shares = [len(range(place, chosen.kills, len(chosen.cases))) for place in range(len(chosen.cases))]
        rng = random.Random(chosen.seed)
        sound = [measure(name, kills, rng) for name, kills in zip(chosen.cases, shares, strict=True)]
    if not all(sound):
        sys.exit(1)
    rmtree(scratch)
