"""Send a run's parameters, metrics and files to MLflow."""

import logging
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from opsarena.errors import UsageError
from opsarena.training.config import LoggerSettings
from opsarena.training.folder import RunFolder

log = logging.getLogger(__name__)

FLUSH_SECONDS = 5.0
PACKAGES = ("opsarena", "torch", "lightning", "gymnasium", "numpy", "numba", "transformers", "peft", "mlflow")
_SQLITE = "sqlite:///"


class Tracker:
    """Keeps nothing: `logger=none`."""

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        pass

    def upload(self, *paths: Path) -> None:
        """Files or folders, as artifacts of the same name."""

    def close(self, status: str) -> None:
        pass

    def hint(self) -> str | None:
        """How to look at the run."""
        return None


class MLflowTracker(Tracker):
    def __init__(self, settings: LoggerSettings, folder: RunFolder, parameters: Mapping[str, Any]) -> None:
        self.client, self.uri = connect()
        from mlflow.entities import Param

        self._pending: list[Any] = []
        self._flushed = time.monotonic()
        run = self._reopen(folder.read_run_id()) or self._start(settings, folder)
        self.run_id, self.experiment_id = run.info.run_id, run.info.experiment_id
        folder.write_run_id(self.run_id)
        values = {_legal(key): str(value)[:6000] for key, value in flatten(parameters)}
        known = run.data.params
        self.client.log_batch(self.run_id, params=[Param(*item) for item in values.items() if item[0] not in known])
        for key, value in values.items():
            if known.get(key, value) != value:  # MLflow's parameters cannot change
                self.client.set_tag(self.run_id, f"resumed_with.{key}", value)

    def _start(self, settings: LoggerSettings, folder: RunFolder) -> Any:
        with _creation_lock(self.uri):
            experiment = self.client.get_experiment_by_name(settings.experiment)
            if experiment and experiment.lifecycle_stage != "active":
                raise UsageError(
                    f"The MLflow experiment '{settings.experiment}' was deleted. Set logger.experiment=NAME."
                )
            # The tag makes the UI open on runs and metrics, and not on traces.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            place = (
                experiment.experiment_id
                if experiment
                else self.client.create_experiment(settings.experiment, tags=kind)
            )
        tags = {"run_dir": str(folder.path), "command": shlex.join(sys.argv)[:5000], **_provenance()}
        return self.client.create_run(place, run_name=settings.run_name or folder.path.name, tags=tags)

    def _reopen(self, run_id: str | None) -> Any:
        if run_id is None:
            return None
        run = find_run(self.client, run_id)
        if run is None:
            log.warning("MLflow at %s does not know this run, so it goes on there as a new one.", self.uri)
        else:
            self.client.update_run(run_id, status="RUNNING")
        return run

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._pending += [Metric(_legal(name), value, now, step) for name, value in metrics.items()]
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self._flush()

    def _flush(self) -> None:
        self.client.log_batch(self.run_id, metrics=self._pending)
        self._pending, self._flushed = [], time.monotonic()

    def upload(self, *paths: Path) -> None:
        for path in filter(Path.exists, paths):
            if path.is_dir():
                self.client.log_artifacts(self.run_id, str(path), path.name)
            else:
                self.client.log_artifact(self.run_id, str(path))

    def close(self, status: str) -> None:
        self._flush()
        self.client.set_terminated(self.run_id, status)

    def hint(self) -> str:
        if self.uri.startswith("http"):
            return f"MLflow: {self.uri}/#/experiments/{self.experiment_id}/runs/{self.run_id}"
        program = Path(sys.executable).with_name("mlflow")
        command = [str(program) if program.exists() else "mlflow", "ui", "--backend-store-uri", self.uri]
        return f"Open MLflow with: {shlex.join(command)}"


@contextmanager
def tracking(settings: LoggerSettings, folder: RunFolder, parameters: Mapping[str, Any]) -> Iterator[Tracker]:
    """A tracker whose run is marked finished, killed or failed by the way the block ends."""
    tracker = MLflowTracker(settings, folder, parameters) if settings.name == "mlflow" else Tracker()
    status = "KILLED"
    try:
        yield tracker
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        tracker.close(status)


def connect() -> tuple[Any, str]:
    """A client for `MLFLOW_TRACKING_URI`, or for `mlflow.db` in the working folder; and that address."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when MLflow is imported
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    uri = os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{Path('mlflow.db').absolute()}"
    shown = re.sub(r"//[^/]*@", "//", uri)  # without any password
    try:
        with _creation_lock(uri):
            client = MlflowClient(uri)
            client.search_experiments(max_results=1)
    except MlflowException as error:
        reason = error.message.splitlines()[0].replace(uri, shown)[:200]
        raise UsageError(
            f"Cannot use MLflow at {shown}: {reason}\nFix MLFLOW_TRACKING_URI, or pass logger=none."
        ) from error
    return client, shown


def find_run(client: Any, run_id: str) -> Any:
    """The run, or None if the store has no live run of that id."""
    from mlflow.exceptions import MlflowException

    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    return run if run.info.lifecycle_stage == "active" else None


def download_run(run_id: str, destination: Path) -> Path:
    """A run's artifacts, which make a run folder but for its checkpoint."""
    client, uri = connect()
    if find_run(client, run_id) is None:
        raise UsageError(f"MLflow at {uri} has no run {run_id}. Check the id and MLFLOW_TRACKING_URI.")
    destination.mkdir()
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    return Path(client.download_artifacts(run_id, "", str(destination)))


def flatten(data: Mapping[str, Any], separator: str = ".", prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from flatten(value, separator, f"{prefix}{key}{separator}")
        else:
            yield f"{prefix}{key}", value


def _creation_lock(uri: str) -> Any:
    """Of two processes that create one SQLite store, or one experiment, at once, one would crash."""
    return FileLock(uri.removeprefix(_SQLITE).partition("?")[0] + ".lock") if uri.startswith(_SQLITE) else nullcontext()


def _legal(name: str) -> str:
    """MLflow takes few characters in a name, and nothing that could be read as a relative path."""
    return "/".join(part.strip(".") or "_" for part in re.sub(r"[^\w.\- /]", "_", name[:250]).split("/"))


def _provenance() -> dict[str, str]:
    """The versions in use, and the commit of the working folder if it has one."""
    tags = {f"version.{name}": version(name) for name in PACKAGES} | {"version.python": platform.python_version()}
    try:
        commit, changes = (
            subprocess.run(["git", *arguments], capture_output=True, text=True, check=True).stdout.strip()
            for arguments in (["rev-parse", "HEAD"], ["status", "--porcelain", "--untracked-files=no"])
        )
    except (OSError, subprocess.CalledProcessError):
        return tags
    return tags | {"mlflow.source.git.commit": commit, "git.dirty": str(bool(changes)).lower()}
