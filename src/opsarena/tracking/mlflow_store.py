"""Reaching MLflow, and the runs that it holds."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from opsarena.errors import UsageError
from opsarena.folder import RunFolder
from opsarena.tracking.history import read_link

log = logging.getLogger(__name__)

_SQLITE = "sqlite:///"


def finish_parent(sweep: RunFolder, status: str) -> None:
    """The sweep's own run gets the leaderboard: its files, and each entry's mean on each task."""
    if not (run_id := read_link(sweep, "mlflow").get("run_id")):
        return
    try:
        client, _ = connect()
    except UsageError as error:
        log.warning("The sweep's own run is left open. %s", error)
        return
    if find_run(client, run_id):
        for path in filter(Path.exists, sweep.findings):
            client.log_artifact(run_id, str(path))
        for task, standings in (sweep.result or {"tasks": {}})["tasks"].items():
            for name, policy in standings["policies"].items():
                client.log_metric(run_id, legal(f"test/{task}/{name}/{standings['measure']}"), policy["mean"]["mean"])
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
        with creation_lock(uri):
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


@contextmanager
def fetched(name: str) -> Iterator[str]:
    """For `runs:/RUN_ID[/FOLDER]` or a bare id, a folder with the run's artifacts; any other name, as it is.

    The artifacts make a run folder, but for its checkpoint.
    """
    if not (address := re.fullmatch(r"(?:runs:/)?([0-9a-f]{32})(?:/(\w+))?/?", name)) or Path(name).exists():
        yield name
        return
    (client, uri), (run_id, part) = connect(), address.groups("")
    if find_run(client, run_id) is None:
        raise UsageError(f"MLflow at {uri} has no run {run_id}. Check the id and MLFLOW_TRACKING_URI.")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    with TemporaryDirectory() as scratch:
        (folder := Path(scratch, run_id)).mkdir()
        yield str(Path(client.download_artifacts(run_id, "", str(folder)), part))


def creation_lock(uri: str) -> Any:
    """Of two processes that create one SQLite store, or one experiment, at once, one would crash."""
    return FileLock(uri.removeprefix(_SQLITE).partition("?")[0] + ".lock") if uri.startswith(_SQLITE) else nullcontext()


def legal(name: str) -> str:
    """MLflow takes few characters in a name, and nothing that could be read as a relative path."""
    return "/".join(part.strip(".") or "_" for part in re.sub(r"[^\w.\- /]", "_", name[:250]).split("/"))
