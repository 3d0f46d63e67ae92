"""What the app lets a visitor choose from."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from html import escape
from pathlib import Path

import gradio as gr

from opsarena.env_kinds import parse_env
from opsarena.envs.settings import EnvSettings
from opsarena.errors import UsageError
from opsarena.folder import RunFolder
from opsarena.simulators.settings import SimulatorSettings
from opsarena.training.config import read_config

NAMING_KEYS = ("name", "id", "data")  # of the settings, which tell one environment from another


@dataclass(frozen=True)
class Offer:
    """An environment, and the words that name it on a command line."""

    settings: EnvSettings
    words: tuple[str, ...]

    @cached_property
    def takes_text(self) -> bool:
        return self.settings.takes_text()

    @property
    def tasks(self) -> list[str]:
        return list(self.settings.simulator.tasks) if isinstance(self.settings, SimulatorSettings) else []

    def on(self, task: str | None) -> "Offer":
        if not isinstance(self.settings, SimulatorSettings) or not task:
            return self
        return Offer(replace(self.settings, task=task), (*self.words, f"env.task={task}"))

    def runs(self, root: Path) -> list[str]:
        """The finished runs on this environment, within `root`, the newest first."""
        names = []
        for config in sorted([*root.glob("*/config.yaml"), *root.glob("*/*/config.yaml")], reverse=True):
            with suppress(UsageError, KeyError, TypeError):  # whatever else is there is not a run
                env = parse_env(read_config(config)["env"])
                alike = all(getattr(env, key, None) == getattr(self.settings, key, None) for key in NAMING_KEYS)
                if alike and RunFolder(config.parent).final.is_dir():
                    names.append(config.parent.relative_to(root).as_posix())
        return names

    def task_choices(self) -> gr.Dropdown:
        tasks = self.tasks
        return gr.Dropdown(tasks, value=tasks[0] if tasks else None, label="Task", visible=bool(tasks))


@contextmanager
def shown_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise gr.Error(escape(str(error)), print_exception=False) from error  # Gradio would read it as HTML
