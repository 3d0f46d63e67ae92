"""What the first rank does around the iterations of any trainer: log, validate, show progress, save."""

from pathlib import Path
from typing import Any

import psutil

from opsarena.algos.progress import Progress
from opsarena.envs.text.batch import AnyBatch, TextBatch
from opsarena.evaluation.evaluator import Evaluator
from opsarena.evaluation.transcripts import TrainingSample
from opsarena.folder import RunFolder
from opsarena.policies.base import Policy
from opsarena.policies.networks.policy import NetworkPolicy
from opsarena.policies.store import read_notes, save_policy
from opsarena.report.images import draw_learning_curve
from opsarena.training.advice import Advice
from opsarena.training.bar import Bar
from opsarena.training.publishing import Publisher
from opsarena.training.tracking import Tracker
from opsarena.training.validation import Validation

MOST_POINTS = 500  # of each training metric; a longer run logs only some of its iterations


class Monitor:
    def __init__(
        self,
        folder: RunFolder,
        tracker: Tracker,
        evaluator: Evaluator | None,
        env: AnyBatch,
        policy: Policy,
        progress: Progress,
        publisher: Publisher | None,  # of checkpoints
    ) -> None:
        self.publisher = publisher
        self.folder, self.tracker, self.policy, self.progress = folder, tracker, policy, progress
        self.validation = evaluator and Validation(evaluator, keep_best=lambda: self.save(folder.best))
        self.heuristic_uses = read_notes(folder.first)["heuristic_used_as"]
        self.bar = Bar()
        self.advice = Advice(continuous=isinstance(policy, NetworkPolicy) and bool(policy.env_spec.low))
        self.sample = TrainingSample(env) if isinstance(env, TextBatch) else None
        self._unlogged: dict[str, float] = {}
        self._points = -1

    def update(self) -> None:
        """Call before the first iteration and after each one."""
        progress, validation = self.progress, self.validation
        validated = validation.run(self.policy, progress) if validation and validation.is_due(progress) else {}
        self._unlogged |= progress.metrics | validated
        self.bar.update(progress, self._unlogged)
        self.advice.update(progress)
        if self.sample:
            self.sample.keep(progress.env_steps)
        if validated or int(progress.fraction * MOST_POINTS) > self._points:
            self._unlogged["speed/memory_mb"] = psutil.Process().memory_info().rss / 2**20
            self.tracker.log(self._unlogged, progress.env_steps)
            self._unlogged, self._points = {}, int(progress.fraction * MOST_POINTS)

    def save(self, folder: Path) -> None:
        save_policy(self.policy, folder, **self.progress.counters(), heuristic_used_as=self.heuristic_uses)

    def checkpointed(self) -> None:
        if self.publisher:
            self.publisher.push_checkpoint(self.folder, self.save, self.progress.env_steps)

    def finish(self, title: str) -> None:
        if self.sample:
            self.sample.write(self.folder.completions)
        self.save(self.folder.final)
        if validation := self.validation:
            draw_learning_curve(self.folder.curve, title, validation.measure, validation.curve, validation.baselines)

    def state_dict(self) -> dict[str, Any]:
        return {
            "validation": self.validation and self.validation.state_dict(),
            "sample": self.sample and self.sample.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.validation and state["validation"]:
            self.validation.load_state_dict(state["validation"])
        if self.sample:
            self.sample.load_state_dict(state["sample"])

    def close(self) -> None:
        self.bar.close()
