"""Where a process stands among a run's ranks, and how the others on its node are started.

Lightning's own launcher runs the whole command again, which in a sweep would repeat the sweep. These
processes are told only which run to join.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from opsarena.errors import UsageError
from opsarena.parts import as_data, trusted
from opsarena.training.config import RunConfig, TrainerSettings
from opsarena.training.devices import processes_of

SECONDS_TO_LEAVE = 60


class SummingDDPStrategy(DDPStrategy):
    """Lightning's process group, without the wrapper: the algorithm sums its own gradients."""

    def configure_ddp(self) -> None:
        pass


def started_from_outside() -> bool:
    """By torchrun, or by srun with several tasks."""
    return "TORCHELASTIC_RUN_ID" in os.environ or int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def leads(settings: TrainerSettings) -> bool:
    """Whether this is the first rank, which keeps the folder and the MLflow run."""
    if processes_of(settings) * settings.num_nodes == 1:
        return True
    if started_from_outside():
        return int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]) == 0
    if settings.num_nodes > 1 and not {"NODE_RANK", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UsageError(
            "trainer.num_nodes needs torchrun, srun, or NODE_RANK, MASTER_ADDR and MASTER_PORT on each node."
        )
    return int(os.environ.get("NODE_RANK", 0)) == 0


@contextmanager
def fellow_ranks(config: RunConfig) -> Iterator[None]:
    """Start the rest of this node's ranks, unless something else has. It sets environment variables."""
    if started_from_outside() or "LOCAL_RANK" in os.environ:
        yield
        return
    cluster = LightningEnvironment()
    os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port), LOCAL_RANK="0")
    fellows = [_start(config, rank) for rank in range(1, processes_of(config.trainer))]
    try:
        yield
        for fellow in fellows:
            fellow.wait(SECONDS_TO_LEAVE)
    finally:
        for fellow in fellows:
            fellow.kill()
            fellow.communicate()


def _start(config: RunConfig, rank: int) -> subprocess.Popen:
    variables = {**os.environ, "LOCAL_RANK": str(rank), "PYTHONPATH": os.pathsep.join(sys.path)}
    fellow = subprocess.Popen(
        [sys.executable, "-m", "opsarena.cli.join"], stdin=subprocess.PIPE, env=variables, text=True
    )
    print(json.dumps({"config": as_data(config), "trust_code": trusted() is None}), file=fellow.stdin, flush=True)
    return fellow
