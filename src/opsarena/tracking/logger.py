"""The logger that every run has. It writes `metrics.jsonl`, and a subclass passes that on to a service."""

import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from opsarena.evaluation.transcripts import Transcript
from opsarena.folder import Job, RunFolder
from opsarena.imports import require_extra
from opsarena.parts import located
from opsarena.tracking.history import Entry, append_entry, read_entries
from opsarena.tracking.settings import LoggerSettings

log = logging.getLogger(__name__)

DELIVERY_SECONDS = 5.0


class RunLogger(Logger):
    """A thread does the delivering, so that training never waits. What fails is tried again until the run ends."""

    name = version = ""
    folder: RunFolder

    def __init__(self) -> None:
        self.stock: list[Logger] = []  # one of Lightning's own, or the user's, which is fed beside this one
        self.delivered = 0  # bytes of `metrics.jsonl`
        self.env_steps: Callable[[], int] | None = None
        self.errands: list[Callable[[], None]] = []
        self._closing = threading.Event()
        self._courier = threading.Thread(target=self._keep_delivering, daemon=True)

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
        self.errands += [partial(self.put, path) for path in paths if path.exists()]

    def _keep_delivering(self) -> None:
        error = None
        while not self._closing.wait(DELIVERY_SECONDS):
            last_error, error = error, self._deliver()
            if error and not last_error:
                log.warning("The logger cannot be reached (%s). Training goes on, and it will catch up.", error)

    def _deliver(self, status: str | None = None) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            entries, end = read_entries(self.folder.metrics, self.delivered)
            if entries:
                self.send(entries, end)
                self.delivered = end
            while self.errands:
                self.errands[0]()
                del self.errands[0]
            if status:
                self.finish(status)
        except Exception as error:  # whatever it is, it must not cost the run; its text may hold a password
            return type(error).__name__
        return None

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
            self._closing.set()
            self._courier.join()
            if error := self._deliver(status):
                log.warning(
                    "The logger still lacks part of the run (%s). To send it: resume=%s", error, self.folder.path
                )
            for logger in self.stock:
                logger.finalize("success" if status == "FINISHED" else "failed")


def logger_class(settings: LoggerSettings) -> Any:
    """Raises if it cannot be used, which is found out before a folder is made."""
    if settings.name in ("wandb", "tensorboard"):
        require_extra(settings.name, settings.name)
    settings.constructor("logger", Logger)
    return located("logger", settings._target_)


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
