"""Run an algorithm under Lightning, with checkpoints and a clean stop on a signal."""

import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from opsarena.algos import ranks
from opsarena.algos.algorithm import Algorithm
from opsarena.algos.learner import Learner
from opsarena.errors import Stopped, UsageError
from opsarena.folder import RunFolder
from opsarena.training.checkpoint import read_checkpoint, write_checkpoint
from opsarena.training.config import RunConfig, TrainerSettings
from opsarena.training.devices import device_of, processes_of
from opsarena.training.launch import fellow_ranks, started_from_outside
from opsarena.training.monitor import Monitor


class Replicas(DDPStrategy):
    """Lightning's processes and process group, without the wrapper: the algorithm sums its own gradients."""

    def configure_ddp(self) -> None:
        pass


class Boundary(Callback):
    """What happens between iterations. Only the first rank has a `monitor`."""

    def __init__(self, folder: RunFolder, settings: TrainerSettings, monitor: Monitor | None) -> None:
        self.folder, self.settings, self.monitor = folder, settings, monitor
        self.signal = 0  # the one that this rank has had
        self.stopped_by = 0  # the one that all ranks have agreed to stop for
        self._saved = -float("inf")

    def on_train_start(self, trainer: Trainer, algorithm: Any) -> None:
        if self.folder.checkpoint.exists():
            self._restore(trainer, algorithm)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._note_signal)
        if self.monitor:
            if self.monitor.sample and isinstance(algorithm, Algorithm):
                algorithm.collector.watch = self.monitor.sample.watch
            self.monitor.update()

    def on_train_batch_end(self, trainer: Trainer, algorithm: Any, *_: Any) -> None:
        if self.monitor:
            self.monitor.update()
        due = time.monotonic() - self._saved > self.settings.checkpoint_seconds
        signals, dues = zip(*ranks.gather((self.signal, due)), strict=True)
        self.stopped_by = 0 if trainer.should_stop else max(signals)
        trainer.should_stop |= bool(self.stopped_by)
        if trainer.should_stop or any(dues):
            snapshot = algorithm.snapshot()
            if self.monitor:
                state = {"algorithm": snapshot, "monitor": self.monitor.state_dict()}
                write_checkpoint(
                    self.folder.checkpoint, state, algorithm.progress.env_steps, self.settings.keep_checkpoints
                )
                self.monitor.checkpointed()
            self._saved = time.monotonic()

    def _restore(self, trainer: Trainer, algorithm: Learner) -> None:
        state = read_checkpoint(self.folder.checkpoint)
        if (saved := len(state["algorithm"]["ranks"])) != trainer.world_size:
            raise UsageError(f"The run had {saved} process(es), and can go on only with as many. Set trainer.devices.")
        algorithm.restore(state["algorithm"])
        if self.monitor:
            self.monitor.load_state_dict(state["monitor"])

    def _note_signal(self, number: int, frame: Any) -> None:
        """Only note it: stopping within an iteration would leave the other ranks waiting."""
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # the second Ctrl-C
        self.signal = number


def fit(algorithm: Learner, config: RunConfig, monitor: Monitor | None) -> None:
    """Train to the end of the budget, from the folder's checkpoint if it has one."""
    settings, folder = config.trainer, RunFolder(Path(str(config.run_dir)).expanduser())
    boundary, processes = Boundary(folder, settings, monitor), processes_of(settings)
    several = processes * settings.num_nodes > 1
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with _process_restored(), warnings.catch_warnings(), fellow_ranks(config) if several else nullcontext():
        warnings.filterwarnings("ignore", module="lightning")  # advice on data loaders, which we do not have
        trainer = Trainer(
            accelerator=device_of(settings).type,
            devices=processes,
            num_nodes=settings.num_nodes,
            strategy=Replicas() if several else "auto",
            plugins=None if several and started_from_outside() else LightningEnvironment(),
            precision=settings.precision,  # type: ignore[arg-type]
            detect_anomaly=settings.detect_anomaly,
            callbacks=[boundary],
            max_epochs=-1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(algorithm)
        except Exception as error:
            if steps := algorithm.progress.env_steps:
                error.add_note(f"That was after {steps:,} steps. The last checkpoint is kept: resume={folder.path}")
            raise
        finally:
            if ranks.is_distributed():
                torch.distributed.destroy_process_group()
    if boundary.stopped_by:
        raise Stopped(boundary.stopped_by, f"Stopped and saved. Go on with resume={folder.path}")


@contextmanager
def _process_restored() -> Iterator[None]:
    """The next job of a sweep runs in this process, and must not inherit this one's ranks or handlers."""
    variables = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)
