"""Keep a sample of training's conversations."""

from typing import Any

from lightning import Callback, Trainer

from opsarena.evaluation.transcripts import TrainingSample


class Completions(TrainingSample, Callback):
    def on_train_start(self, trainer: Trainer, algorithm: Any) -> None:
        if collector := getattr(algorithm, "collector", None):
            collector.watch = self.watch

    def on_train_batch_end(self, trainer: Trainer, algorithm: Any, *_: Any) -> None:
        self.keep(algorithm.progress.env_steps)
