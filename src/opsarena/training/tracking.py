"""Record a run's metrics in its folder, and pass them on to a logger without ever making training wait."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from opsarena.folder import RunFolder
from opsarena.imports import require_extra
from opsarena.tracking.history import Entry, append_entry, read_entries
from opsarena.tracking.mlflow_store import MLflowRun
from opsarena.training.config import LoggerSettings
from opsarena.training.loggers import CsvFile, TensorBoard, WandbRun

log = logging.getLogger(__name__)

DELIVERY_SECONDS = 5.0


class Logger(Protocol):
    delivered: int  # how many bytes of `metrics.jsonl` it has

    def send(self, entries: Sequence[Entry], end: int) -> None: ...

    def upload(self, path: Path) -> None:
        """A file or a folder, as an artifact of the same name."""

    def finish(self, status: str) -> None: ...

    def hint(self) -> str:
        """How to look at the run."""


class Tracker:
    """A thread does the delivering. What fails is tried again, for as long as the run lasts."""

    def __init__(self, folder: RunFolder, logger: Logger | None) -> None:
        self.folder, self.logger = folder, logger
        self._uploads: list[Path] = []
        self._closing = threading.Event()
        self._courier = threading.Thread(target=self._keep_delivering, daemon=True)
        self._courier.start()

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        append_entry(self.folder.metrics, step, metrics)

    def upload(self, *paths: Path) -> None:
        self._uploads += filter(Path.exists, paths)

    def close(self, status: str) -> None:
        self._closing.set()
        self._courier.join()
        if error := self._deliver(status):
            log.warning("The logger still lacks part of the run (%s). To send it: resume=%s", error, self.folder.path)

    def hint(self) -> str | None:
        return self.logger.hint() if self.logger else None

    def _keep_delivering(self) -> None:
        error = None
        while not self._closing.wait(DELIVERY_SECONDS):
            last_error, error = error, self._deliver()
            if error and not last_error:
                log.warning("The logger cannot be reached (%s). Training goes on, and it will catch up.", error)

    def _deliver(self, status: str | None = None) -> str | None:
        """Returns what went wrong, if anything did."""
        if self.logger is None:
            return None
        try:
            entries, end = read_entries(self.folder.metrics, self.logger.delivered)
            if entries:
                self.logger.send(entries, end)
            while self._uploads:
                self.logger.upload(self._uploads[0])
                del self._uploads[0]
            if status:
                self.logger.finish(status)
        except Exception as error:  # whatever it is, it must not cost the run; its text may hold a password
            return type(error).__name__
        return None


@contextmanager
def tracking(
    settings: LoggerSettings, folder: RunFolder, parameters: Mapping[str, Any], sweep: RunFolder | None = None
) -> Iterator[Tracker]:
    """A tracker whose run is marked finished, killed or failed by the way the block ends."""
    tracker = Tracker(folder, _open_logger(settings, folder, parameters, sweep))
    status = "KILLED"
    try:
        yield tracker
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        tracker.close(status)


def _open_logger(
    settings: LoggerSettings, folder: RunFolder, parameters: Mapping[str, Any], sweep: RunFolder | None
) -> Logger | None:
    match settings.name:
        case "mlflow":
            return MLflowRun(settings, folder, parameters, sweep)
        case "wandb":
            return WandbRun(settings, folder, parameters, sweep)
        case "tensorboard":
            return TensorBoard(folder)
        case "csv":
            return CsvFile(folder)
    return None


def require_logger(settings: LoggerSettings) -> None:
    if settings.name in ("wandb", "tensorboard"):
        require_extra(settings.name, settings.name)
