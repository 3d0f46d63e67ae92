"""The loggers besides MLflow."""

import csv
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from opsarena.errors import UsageError
from opsarena.folder import RunFolder
from opsarena.tracking.history import Entry
from opsarena.training.config import LoggerSettings
from opsarena.training.link import read_link, write_link


class _Local:
    """Writes beside `metrics.jsonl`, and from its start each time, so that a resumed run has no line twice."""

    delivered = 0

    def upload(self, path: Path) -> None:
        """It is in the folder already."""

    def finish(self, status: str) -> None:
        """Each delivery has been flushed."""


class CsvFile(_Local):
    def __init__(self, folder: RunFolder) -> None:
        self.path = folder.path / "metrics.csv"

    def send(self, entries: Sequence[Entry], end: int) -> None:
        rows = [(step, time, *metric) for step, time, metrics in entries for metric in metrics.items()]
        with self.path.open("a" if self.delivered else "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("step", "time", "metric", "value")] * (not self.delivered) + rows)
        self.delivered = end

    def hint(self) -> str:
        return f"The metrics are in {self.path}"


class TensorBoard(_Local):
    def __init__(self, folder: RunFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.path = folder.path / "tensorboard"
        shutil.rmtree(self.path, ignore_errors=True)
        self.writer = SummaryWriter(self.path)

    def send(self, entries: Sequence[Entry], end: int) -> None:
        for step, time, metrics in entries:
            for name, value in metrics.items():
                self.writer.add_scalar(name, value, step, time)
        self.writer.flush()
        self.delivered = end

    def finish(self, status: str) -> None:
        self.writer.close()

    def hint(self) -> str:
        return f"Open TensorBoard with: {shlex.join(['tensorboard', '--logdir', str(self.path)])}"


class WandbRun:
    """Metrics are plotted against `env_steps`: the service's own step may not go back, as a resumed run's does."""

    def __init__(
        self, settings: LoggerSettings, folder: RunFolder, parameters: Mapping[str, Any], sweep: RunFolder | None
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        link, self.folder = read_link(folder, "wandb"), folder
        self.run_id, self.delivered = link.get("run_id") or uuid4().hex, link.get("delivered", 0)
        try:
            self.run = wandb.init(
                project=settings.experiment,
                name=settings.run_name or folder.path.name,
                group=sweep.path.name if sweep else None,
                id=self.run_id,
                resume="allow" if link else None,
                config=dict(parameters),
                allow_val_change=True,
                dir=folder.path,
                settings=wandb.Settings(silent=True, console="off"),
            )
        except wandb.Error as error:
            raise UsageError(
                f"Cannot use Weights & Biases: {str(error).splitlines()[0]}\n"
                "Run `wandb login`, set WANDB_MODE=offline, or choose another logger."
            ) from error
        self.run.define_metric("*", step_metric="env_steps")
        self._hint = f"Weights & Biases: {f'offline, in {folder.path}/wandb' if self.run.offline else self.run.url}"
        write_link(folder, "wandb", self.run_id, self.delivered)

    def send(self, entries: Sequence[Entry], end: int) -> None:
        for step, _, metrics in entries:
            self.run.log({**metrics, "env_steps": step})
        self.delivered = end
        write_link(self.folder, "wandb", self.run_id, end)

    def upload(self, path: Path) -> None:
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            self.run.save(file, base_path=self.folder.path, policy="now")

    def finish(self, status: str) -> None:
        self.run.finish(exit_code=int(status != "FINISHED"))

    def hint(self) -> str:
        return self._hint
