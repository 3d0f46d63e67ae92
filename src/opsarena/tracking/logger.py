"""The logger that every run has. It writes `metrics.jsonl`, and a subclass passes that on to a service."""

import inspect
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from opsarena import deadlines
from opsarena.evaluation.transcripts import Transcript
from opsarena.folder import Job, RunFolder
from opsarena.imports import require_extra
from opsarena.parts import located
from opsarena.tracking.history import Entry, append_entry, read_entries
from opsarena.tracking.settings import LoggerSettings

log = logging.getLogger(__name__)

DELIVERY_SECONDS = 5.0
SLOWEST_UPLOAD = 2**20  # bytes a second
MOST_FAILURES = 3  # of errands in one delivery; the rest would take as long to fail
NO_ANSWER = "it did not answer in time"


class RunLogger(Logger):
    """A thread does the delivering, so that training never waits. What fails is tried again until the run ends."""

    name = version = ""
    folder: RunFolder

    def __init__(self) -> None:
        self.stock: list[Logger] = []  # one of Lightning's own, or the user's, which is fed beside this one
        self.delivered = 0  # bytes of `metrics.jsonl`
        self.env_steps: Callable[[], int] | None = None
        self.errands: list[Callable[[], None]] = []
        self.upload_seconds = 0.0  # by which a call to the service may outlast the usual deadline
        self._waiting_since, self._abandoned = math.inf, False
        self._status: str | None = None
        self._error: str | None = None
        self._closing = threading.Event()
        self._courier = threading.Thread(target=self._keep_delivering, daemon=True)

    @classmethod
    def require_reachable(cls) -> None:
        """Called before the run has a folder."""

    def open(self, settings: LoggerSettings, parameters: Mapping[str, Any], job: Job | None) -> None:
        """Find or make the service's run for `folder`."""

    def send(self, entries: Sequence[Entry], end: int) -> None:
        """`end` is what `delivered` is about to be."""

    def put(self, path: Path) -> None:
        """A file or a folder, as an artifact of the same name."""

    def finish(self, status: str) -> None:
        """Lightning's `finalize` comes too early, since the test follows training."""

    def log_policy(self, folder: Path) -> None:
        """The final one, as a model."""

    def log_conversations(self, rows: Sequence[Transcript]) -> None:
        """The test's."""

    def hint(self) -> str | None:
        """How to look at the run."""
        return None

    def remedy(self) -> str | None:
        """How to send the service what it lacks. An evaluation cannot be resumed."""
        return f"resume={self.folder.path}" if self.folder.config.exists() else None

    @property
    def save_dir(self) -> str:
        return str(self.folder.path)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """`open` was given them."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """During training the step is the environment's, even for a callback that counts iterations."""
        append_entry(self.folder.metrics, self.env_steps() if self.env_steps else step or 0, metrics)

    def log_everywhere(self, metrics: dict[str, float], step: int) -> None:
        self.env_steps = None
        for logger in (self, *self.stock):
            logger.log_metrics(metrics, step)

    def upload(self, *paths: Path) -> None:
        files = [file for path in paths for file in (path, *path.rglob("*")) if file.is_file()]
        self.upload_seconds += sum(file.stat().st_size for file in files) / SLOWEST_UPLOAD
        self.errands += [partial(self.put, path) for path in paths if path.exists()]

    def _keep_delivering(self) -> None:
        while not self._closing.wait(DELIVERY_SECONDS):
            last_error, self._error = self._error, self._deliver()
            if self._error and not last_error and not self._closing.is_set():
                log.warning("The logger cannot be reached (%s). Training goes on, and it will catch up.", self._error)
        self._error = self._deliver(self._status)

    def _deliver(self, status: str | None = None) -> str | None:
        """Returns what went wrong, if anything did. A file that cannot be stored does not keep the run open."""
        if error := self._attempt(self._send_new_entries):
            return error
        errors = []
        for errand in list(self.errands):
            if error := self._attempt(errand):
                errors.append(error)
            else:
                self.errands.remove(errand)
            if len(errors) == MOST_FAILURES:
                break
        if status and (error := self._attempt(partial(self.finish, status))):
            return error
        return next(iter(errors), None)

    def _send_new_entries(self) -> None:
        entries, end = read_entries(self.folder.metrics, self.delivered)
        if entries:
            self.send(entries, end)
            self.delivered = end

    def _attempt(self, call: Callable[[], None]) -> str | None:
        if self._abandoned:  # by now, this process may have resumed the run
            return NO_ANSWER
        self._waiting_since = time.monotonic()
        try:
            call()
        except Exception as error:  # whatever it is, it must not cost the run; its text may hold a password
            return type(error).__name__
        finally:
            self._waiting_since = math.inf
        return None

    def _last_delivery(self, status: str) -> str | None:
        """It may take as long as the service keeps answering, unless a signal is stopping the run."""
        self._status, end = status, time.monotonic() + (deadlines.STOP_SECONDS if status == "KILLED" else math.inf)
        self._closing.set()
        patience = deadlines.ANSWER_SECONDS + self.upload_seconds
        while self._courier.is_alive() and time.monotonic() < min(end, self._waiting_since + patience):
            self._courier.join(0.1)
        self._abandoned = self._courier.is_alive()
        return NO_ANSWER if self._abandoned else self._error

    @contextmanager
    def delivering(self) -> Iterator[None]:
        """The run is marked finished, killed or failed by the way the block ends."""
        self._courier.start()
        status = "KILLED"
        try:
            yield
            status = "FINISHED"
        except Exception:
            status = "FAILED"
            raise
        finally:
            if error := self._last_delivery(status):
                remedy = f" To send it: {self.remedy()}" if self.remedy() else ""
                log.warning("The logger still lacks part of the run (%s).%s", error, remedy)
            for logger in self.stock:
                logger.finalize("success" if status == "FINISHED" else "failed")


def logger_class(settings: LoggerSettings) -> Any:
    """Raises if it cannot be used, which is found out before a folder is made."""
    if settings.name in ("wandb", "tensorboard"):
        require_extra(settings.name, settings.name)
    settings.constructor("logger", Logger)
    if issubclass(chosen := located("logger", settings._target_), RunLogger):
        chosen.require_reachable()
    return chosen


@contextmanager
def tracking(
    settings: LoggerSettings, folder: RunFolder, parameters: dict[str, Any], job: Job | None = None
) -> Iterator[RunLogger]:
    placed = "save_dir" in inspect.signature(logger_class(settings)).parameters.keys() - settings.arguments.keys()
    logger = chosen = settings.constructor("logger")(**{"save_dir": str(folder.path)} if placed else {})
    if not isinstance(chosen, RunLogger):
        logger = RunLogger()
        logger.stock = [chosen]
        chosen.log_hyperparams(parameters)
    logger.folder = folder
    logger.open(settings, parameters, job)
    with logger.delivering():
        yield logger
