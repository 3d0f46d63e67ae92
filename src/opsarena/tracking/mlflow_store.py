"""Runs in MLflow."""

import logging
import os
import platform
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from opsarena.errors import UsageError
from opsarena.folder import RunFolder
from opsarena.tracking.history import Entry
from opsarena.training.config import LoggerSettings, flatten
from opsarena.training.link import read_link, write_link

log = logging.getLogger(__name__)

PACKAGES = ("opsarena", "torch", "lightning", "gymnasium", "numpy", "numba", "transformers", "peft", "mlflow")
_SQLITE = "sqlite:///"


class MLflowRun:
    """The run in MLflow that goes with a folder. `mlflow.json` there holds the link."""

    def __init__(
        self, settings: LoggerSettings, folder: RunFolder, parameters: Mapping[str, Any], sweep: RunFolder | None
    ) -> None:
        self.client, self.uri = connect()
        from mlflow.entities import Param

        self.settings, self.folder = settings, folder
        tags = {}
        if sweep:
            with FileLock(sweep.path / ".lock"):  # whichever job comes first makes the parent
                tags["mlflow.parentRunId"] = self._open(sweep, sweep.path.name, {}).info.run_id
        name = f"{sweep.path.name}/{folder.path.name}" if sweep else folder.path.name
        run = self._open(folder, settings.run_name or name, tags)
        self.run_id, self.experiment_id = run.info.run_id, run.info.experiment_id
        self.delivered = read_link(folder, "mlflow")["delivered"]
        values = {_legal(key): str(value)[:6000] for key, value in flatten(parameters)}
        known = run.data.params
        self.client.log_batch(self.run_id, params=[Param(*item) for item in values.items() if item[0] not in known])
        for key, value in values.items():
            if known.get(key, value) != value:  # MLflow's parameters cannot change
                self.client.set_tag(self.run_id, f"resumed_with.{key}", value)

    def _open(self, folder: RunFolder, name: str, tags: dict[str, str]) -> Any:
        if run_id := read_link(folder, "mlflow").get("run_id"):
            if run := find_run(self.client, run_id):
                self.client.update_run(run_id, status="RUNNING")
                return run
            log.warning("MLflow at %s does not know this run, so it goes on there as a new one.", self.uri)
        tags = {**tags, "run_dir": str(folder.path), "command": shlex.join(sys.argv)[:5000], **_provenance()}
        run = self.client.create_run(self._experiment(), run_name=name, tags=tags)
        write_link(folder, "mlflow", run.info.run_id, delivered=0)
        return run

    def _experiment(self) -> str:
        name = self.settings.experiment
        from mlflow.exceptions import MlflowException

        kind = {"mlflow.experimentKind": "custom_model_development"}  # as opposed to one of GenAI traces
        with _creation_lock(self.uri):
            if not self.client.get_experiment_by_name(name):
                with suppress(MlflowException):  # on a server, another job may have got there first
                    self.client.create_experiment(name, tags=kind)
            experiment = self.client.get_experiment_by_name(name)
        if not experiment or experiment.lifecycle_stage != "active":
            raise UsageError(
                f"The MLflow experiment '{name}' was deleted or cannot be made. Set logger.experiment=NAME."
            )
        return experiment.experiment_id

    def send(self, entries: Sequence[Entry], end: int) -> None:
        from mlflow.entities import Metric

        points = [
            Metric(_legal(name), value, int(1000 * time), step)
            for step, time, metrics in entries
            for name, value in metrics.items()
        ]
        self.client.log_batch(self.run_id, metrics=points)
        self.delivered = end
        write_link(self.folder, "mlflow", self.run_id, end)

    def upload(self, path: Path) -> None:
        if path.is_dir():
            self.client.log_artifacts(self.run_id, str(path), path.name)
        else:
            self.client.log_artifact(self.run_id, str(path))

    def finish(self, status: str) -> None:
        self.client.set_terminated(self.run_id, status)

    def hint(self) -> str:
        if self.uri.startswith("http"):
            return f"MLflow: {self.uri}/#/experiments/{self.experiment_id}/runs/{self.run_id}"
        program = Path(sys.executable).with_name("mlflow")
        command = [str(program) if program.exists() else "mlflow", "ui", "--backend-store-uri", self.uri]
        return f"Open MLflow with: {shlex.join(command)}"


def finish_parent(sweep: RunFolder, status: str) -> None:
    if run_id := read_link(sweep, "mlflow").get("run_id"):
        try:
            client, _ = connect()
        except UsageError as error:
            log.warning("The sweep's own run is left open. %s", error)
            return
        if find_run(client, run_id):
            for path in filter(Path.exists, sweep.findings):
                client.log_artifact(run_id, str(path))
            client.set_terminated(run_id, status)


def connect() -> tuple[Any, str]:
    """A client for `MLFLOW_TRACKING_URI`, or for `mlflow.db` in the working folder; and that address."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when MLflow is imported
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # its own seven take minutes, and we retry too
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
