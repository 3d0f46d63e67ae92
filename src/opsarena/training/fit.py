"""Run an algorithm under Lightning, with checkpoints and a clean stop on a signal."""

import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy

from opsarena.algos import ranks
from opsarena.algos.algorithm import Algorithm
from opsarena.errors import Stopped, UsageError
from opsarena.training.checkpoint import read_checkpoint, write_checkpoint
from opsarena.training.config import TrainerSettings
from opsarena.training.devices import device_of, processes_of
from opsarena.training.folder import JOIN_VARIABLE, RunFolder
from opsarena.training.monitor import Monitor


class Replicas(DDPStrategy):
    """Lightning's processes and process group, without the wrapper: the algorithm sums its own gradients."""

    def configure_ddp(self) -> None:
        pass


class Boundary(Callback):
    """What happens between iterations. Only the first rank has a `monitor`."""

    def __init__(self, folder: RunFolder, checkpoint_seconds: float, monitor: Monitor | None) -> None:
        self.folder, self.checkpoint_seconds, self.monitor = folder, checkpoint_seconds, monitor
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
            self.monitor.update()

    def on_train_batch_end(self, trainer: Trainer, algorithm: Any, *_: Any) -> None:
        if self.monitor:
            self.monitor.update()
        signals, dues = zip(
            *ranks.gather((self.signal, time.monotonic() - self._saved > self.checkpoint_seconds)),
            strict=True,
        )
        self.stopped_by = 0 if trainer.should_stop else max(signals)
        trainer.should_stop |= bool(self.stopped_by)
        if trainer.should_stop or any(dues):
            snapshot = algorithm.snapshot()
            if self.monitor:
                write_checkpoint(self.folder.checkpoint, {"algorithm": snapshot, "monitor": self.monitor.state_dict()})
            self._saved = time.monotonic()

    def _restore(self, trainer: Trainer, algorithm: Algorithm) -> None:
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


def fit(algorithm: Algorithm, settings: TrainerSettings, folder: RunFolder, monitor: Monitor | None) -> None:
    """Train to the end of the budget, from the folder's checkpoint if it has one."""
    boundary = Boundary(folder, settings.checkpoint_seconds, monitor)
    processes = processes_of(settings)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with _process_restored(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # advice on data loaders, which we do not have
        os.environ[JOIN_VARIABLE] = str(folder.path)
        trainer = Trainer(
            accelerator=device_of(settings).type,
            devices=processes,
            num_nodes=settings.num_nodes,
            strategy=Replicas() if processes * settings.num_nodes > 1 else "auto",
            precision=settings.precision,  # type: ignore[arg-type]
            detect_anomaly=settings.detect_anomaly,
            callbacks=[boundary],
            max_epochs=-1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(algorithm)
        if ranks.is_distributed():
            torch.distributed.destroy_process_group()
    if boundary.stopped_by:
        raise Stopped(boundary.stopped_by, f"Stopped and saved. Go on with resume={folder.path}")


@contextmanager
def _process_restored() -> Iterator[None]:
    """The next job of a sweep runs in this process, and must not inherit this one's ranks or handlers."""
    variables, threads = dict(os.environ), torch.get_num_threads()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(variables)
        torch.set_num_threads(threads)
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)
