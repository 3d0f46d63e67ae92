"""What the Lightning algorithms share: the iteration, the optimiser step and the saved state."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import Any, Generic, TypeVar

import torch
from lightning import LightningModule
from torch import Tensor

from opsarena.algos import ranks
from opsarena.algos.progress import Means, Progress
from opsarena.algos.schedule import scheduled
from opsarena.algos.settings import AlgoSettings
from opsarena.envs.episode_stats import Episodes
from opsarena.policies.base import Policy

SettingsT = TypeVar("SettingsT", bound=AlgoSettings)


class Learner(LightningModule, ABC, Generic[SettingsT]):
    """One `training_step` is one iteration: collect, then make all of its updates.

    Ranks must make the same calls to `ranks` in the same order, whatever their own data holds.
    """

    adam_epsilon = 1e-5

    def __init__(self, settings: SettingsT, policy: Policy, progress: Progress, seed: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.settings, self.policy, self.progress, self.seed = settings, policy, progress, seed
        self.trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        self.means = Means()

    @abstractmethod
    def iterate(self) -> tuple[int, int, list[Episodes]]:
        """Collect and learn. Returns this rank's steps, fork steps and finished episodes."""

    def conclude(self) -> None:
        """Act on `progress.metrics`, which now describe the iteration's episodes."""

    def train_dataloader(self) -> Iterator[int]:
        """Mere ticks. Lightning fetches ahead, so a rollout yielded here would be one update stale."""
        return count()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Fused Adam unscales mixed-precision gradients inside its step, too late for clipping.
        fused = self.trainer.precision != "16-mixed"
        self.optimiser = torch.optim.Adam(
            self.trainable, self.settings.learning_rate, eps=self.adam_epsilon, fused=fused
        )
        return self.optimiser

    def on_fit_start(self) -> None:
        ranks.copy_from_first(self.policy.weights().values())

    def on_train_batch_start(self, *_: Any) -> int | None:
        """A run that is resumed after its last iteration has nothing left to do."""
        self.trainer.should_stop = self.progress.fraction >= 1
        return -1 if self.trainer.should_stop else None

    def training_step(self, tick: int) -> None:
        started, settings = time.perf_counter(), self.settings
        learning_rate = scheduled(settings.learning_rate, settings.learning_rate_schedule, self.progress.fraction)
        self.optimiser.param_groups[0]["lr"] = learning_rate
        self.means = Means()
        self.means.add(1, learning_rate=learning_rate)

        self.progress.record(started, *self.iterate())
        self.progress.metrics |= self.means.result()
        self.conclude()
        self.trainer.should_stop = self.progress.fraction >= 1

    def global_count(self, count: float) -> float:
        """Losses are sums divided by this, so the ranks' gradients add up to the gradient of the mean."""
        if ranks.is_distributed():
            count = float(ranks.total(torch.tensor(count, dtype=torch.float64, device=self.device)))
        return count or 1

    def accumulate(self, loss: Tensor) -> None:
        if loss.requires_grad:  # not if a language model had no choice to make
            self.manual_backward(loss)

    def apply_gradients(self) -> None:
        ranks.total_gradients(self.trainable)
        if any(parameter.grad is not None for parameter in self.trainable):
            self.optimizers().step()  # type: ignore[union-attr]
            self.optimiser.zero_grad()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        gradients = [parameter.grad for parameter in self.trainable if parameter.grad is not None]
        norm = float(torch.stack(torch._foreach_norm(gradients)).norm())
        if math.isfinite(norm):
            if norm > self.settings.max_grad_norm:  # as `clip_grad_norm_`, which takes longer than a small Adam step
                torch._foreach_mul_(gradients, self.settings.max_grad_norm / norm)
            self.means.add(1, grad_norm=norm)
        elif self.trainer.precision != "16-mixed":  # there, the scaler skips the step and tries a smaller scale
            raise FloatingPointError("The loss or its gradient is NaN or infinite. Try a lower algo.learning_rate.")

    def snapshot(self) -> dict[str, Any]:
        """All that is needed to go on exactly. Every rank must call it."""
        return {
            "policy": self.policy.weights(),
            "optimiser": self.optimiser.state_dict()["state"],
            "precision": self.trainer.precision_plugin.state_dict(),
            "progress": self.progress.state_dict(),
            "ranks": ranks.gather(self.rank_state()),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.policy.load_weights(snapshot["policy"])
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": snapshot["optimiser"]})
        if snapshot["precision"]:
            self.trainer.precision_plugin.load_state_dict(snapshot["precision"])
        self.progress.load_state_dict(snapshot["progress"])
        self.load_rank_state(snapshot["ranks"][self.global_rank])

    def rank_state(self) -> dict[str, Any]:
        return {}

    def load_rank_state(self, state: dict[str, Any]) -> None:
        pass
