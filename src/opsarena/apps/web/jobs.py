"""The commands that the app runs. There is one at a time for the whole app, so it outlives a closed tab."""

import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence
from datetime import datetime
from itertools import count
from pathlib import Path
from tempfile import NamedTemporaryFile

from opsarena.apps.web.runs import FAILED, FINISHED, RUNNING, STOPPED, Run, runs_in
from opsarena.errors import UsageError
from opsarena.folder import RunFolder
from opsarena.report.charts import Chart, curves_chart, validation_chart
from opsarena.tracking.history import read_series, validation_curve
from opsarena.training.sweep import jobs_of

LOG_BYTES = 6000
SECONDS_TO_SAVE = 120


class Job:
    def __init__(self, command: str, words: Sequence[str], folder: Path) -> None:
        self.folder, self.stopping = RunFolder(folder), False
        self.command_line = shlex.join([f"opsarena-{command}", *words])
        self._log = NamedTemporaryFile()  # noqa: SIM115  (it lasts as long as the job does)
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-m", f"opsarena.cli.{command}", *words],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def state(self) -> str:
        if (code := self.process.poll()) is None:
            return RUNNING
        return FINISHED if code == 0 else STOPPED if code < 0 or code > 128 else FAILED

    def output(self) -> str:
        return Path(self._log.name).read_bytes()[-LOG_BYTES:].decode(errors="replace").rstrip()

    def chart(self) -> Chart | None:
        """How training is going: a run's validations, or a line for each job of a sweep."""
        if jobs := jobs_of(self.folder.path):
            curves = {f"job {job.path.name}": validation_curve(job.metrics) for job in jobs}
            return curves_chart({name: curve for name, curve in curves.items() if curve}, "validation")
        return validation_chart(read_series(self.folder.metrics))


class Jobs:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.latest: Job | None = None
        self._starting = threading.Lock()

    @property
    def running(self) -> Job | None:
        return self.latest if self.latest and self.latest.state == RUNNING else None

    def runs(self) -> list[Run]:
        return runs_in(self.root, busy=job.folder.path if (job := self.running) else None)

    def run(self, name: str) -> Run:
        """A name that comes from a page is looked up, and never made into a path."""
        if found := [run for run in self.runs() if run.name == name]:
            return found[0]
        raise UsageError(f"There is no longer a run named {name} in {self.root}.")

    def new_folder(self, label: str) -> Path:
        stem = f"{datetime.now():%Y%m%d-%H%M%S}-{label}"
        paths = (self.root / (stem if number == 1 else f"{stem}-{number}") for number in count(1))
        return next(path for path in paths if not path.exists())

    def start(self, command: str, words: Sequence[str], folder: Path) -> None:
        """`words` must tell the command to work in `folder`."""
        with self._starting:
            if self.running:
                raise UsageError("A command is still running. Wait for it, or stop it under Runs.")
            self.latest = Job(command, words, folder)

    def stop(self) -> None:
        """A run saves a checkpoint first."""
        if job := self.running:
            job.stopping = True
            job.process.terminate()

    def close(self) -> None:
        self.stop()
        if self.latest:
            self.latest.process.wait(SECONDS_TO_SAVE)
