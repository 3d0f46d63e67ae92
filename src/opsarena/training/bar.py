"""The progress bar."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Display

from opsarena.algos.progress import Progress

LINES_IN_A_LOG = 10


class Bar:
    """Live in a terminal; elsewhere, a line for each tenth of training."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        columns = TextColumn("training"), BarColumn(20), TextColumn("{task.description}", markup=False)
        self._display = Display(*columns, console=self._console, disable=not self._console.is_terminal)
        self._task = self._display.add_task("", total=1.0)
        self._began: tuple[float, float] | None = None
        self._lines = 0
        self._latest: dict[str, float] = {}

    def update(self, progress: Progress, metrics: dict[str, float]) -> None:
        if self._began is None:
            self._began = time.monotonic(), progress.fraction
            self._display.start()
        self._latest |= metrics
        share, (start, first_share) = progress.fraction, self._began
        parts = [f"{share:4.0%}", f"{progress.env_steps:,} steps"]
        if share > first_share:
            left = (time.monotonic() - start) * (1 - share) / (share - first_share)
            parts.append(f"{timedelta(seconds=round(left))} left")
        measure = "score" if "validation/score" in self._latest else "return"
        for label, key in [("return", "train/return"), (f"validation {measure}", f"validation/{measure}")]:
            if key in self._latest:
                parts.append(f"{label} {self._latest[key]:.4g}")
        text = "  ".join(parts)
        self._display.update(self._task, completed=share, description=text)
        if self._display.disable and int(share * LINES_IN_A_LOG) > self._lines:
            self._lines = int(share * LINES_IN_A_LOG)
            self._console.print(f"training {text}", markup=False, soft_wrap=True)

    def close(self) -> None:
        if not self._display.disable:
            self._display.stop()
