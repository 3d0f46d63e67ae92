"""The commands that the app runs. There is one at a time for the whole app, so it outlives a closed tab."""

import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from tempfile import NamedTemporaryFile

from opsarena.errors import UsageError
from opsarena.folder import RunFolder
from opsarena.report.charts import Chart, curves_chart, training_charts
from opsarena.tracking.history import read_series, validation_curve
from opsarena.training.sweep import jobs_of

LOG_BYTES = 6000
SECONDS_TO_SAVE = 120


class Job:
    def __init__(self, command: str, words: Sequence[str], folder: Path) -> None:
        self.folder, words = RunFolder(folder), [*words, f"run_dir={folder}"]
        self.command_line = shlex.join([f"opsarena-{command}", *words])
        self._log = NamedTemporaryFile()  # noqa: SIM115  (it lasts as long as the job does)
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-m", f"opsarena.cli.{command}", *words],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    @property
    def status(self) -> str:
        code = self.process.poll()
        return (
            "running"
            if code is None
            else "finished"
            if code == 0
            else "stopped"
            if code < 0 or code > 128
            else "failed"
        )

    def output(self) -> str:
        return Path(self._log.name).read_bytes()[-LOG_BYTES:].decode(errors="replace")

    def chart(self) -> Chart | None:
        """How training is going: a run's validations, or a line for each job of a sweep."""
        if jobs := jobs_of(self.folder.path):
            curves = {f"job {job.path.name}": validation_curve(job.metrics) for job in jobs}
            return curves_chart({name: curve for name, curve in curves.items() if curve}, "validation")
        return training_charts(read_series(self.folder.metrics))["Validation"]


class Jobs:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.latest: Job | None = None
        self._starting = threading.Lock()

    def start(self, command: str, words: Sequence[str]) -> None:
        with self._starting:
            if self.latest and self.latest.running:
                raise UsageError("A command is still running. Wait for it, or stop it.")
            self.latest = Job(command, words, self.root / f"{datetime.now():%Y%m%d-%H%M%S}-{command}")

    def stop(self) -> None:
        """A run saves a checkpoint first."""
        if self.latest:
            self.latest.process.terminate()

    def close(self) -> None:
        self.stop()
        if self.latest:
            self.latest.process.wait(SECONDS_TO_SAVE)
