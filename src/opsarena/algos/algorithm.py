"""What the Lightning algorithms share: the iteration, the losses' terms, the optimiser step and the saved state."""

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
from opsarena.algos.losses import approximate_kl, clipped_policy_loss, is_clipped
from opsarena.algos.progress import Means, Progress
from opsarena.algos.schedule import scheduled
from opsarena.algos.settings import RLSettings
from opsarena.envs.batch import BatchEnv
from opsarena.policies.base import Inputs, Policy
from opsarena.policies.distribution import Distribution, Replies
from opsarena.rollouts.arena import Arena

SettingsT = TypeVar("SettingsT", bound=RLSettings)
BatchT = TypeVar("BatchT", bound=Any)


class Algorithm(LightningModule, ABC, Generic[SettingsT]):
    """One `training_step` is one iteration: collect, then make all of its updates.

    Ranks must make the same calls to `ranks` in the same order, whatever their own data holds.
    """

    def __init__(self, settings: SettingsT, policy: Policy, env: BatchEnv, progress: Progress, seed: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.settings, self.policy, self.env, self.progress, self.seed = settings, policy, env, progress, seed
        self.trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        self.reference = policy.reference() if settings.kl_penalty else None
        self.means = Means()
        self.follow_schedules()

    @abstractmethod
    def iterate(self) -> Inputs:
        """Collect and learn. Returns the decisions that were met."""

    def conclude(self) -> None:
        """Act on `progress.metrics`, which now describe the iteration's episodes."""

    def train_dataloader(self) -> Iterator[int]:
        """Mere ticks. Lightning fetches ahead, so a rollout yielded here would be one update stale."""
        return count()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Fused Adam unscales mixed-precision gradients inside its step, too late for clipping.
        fused = self.trainer.precision != "16-mixed"
        self.optimiser = torch.optim.Adam(self.trainable, self.settings.learning_rate, eps=1e-5, fused=fused)
        return self.optimiser

    def on_fit_start(self) -> None:
        ranks.copy_from_first(self.policy.weights().values())
        self.arena = Arena(
            self.env, self.policy, self.seed, self.global_rank, self.settings.illegal_penalty, self.settings.team_spirit
        )

    def on_train_batch_start(self, *_: Any) -> int | None:
        """A run that is resumed after its last iteration has nothing left to do."""
        self.trainer.should_stop = self.progress.share >= 1
        return -1 if self.trainer.should_stop else None

    def follow_schedules(self) -> None:
        settings, share = self.settings, self.progress.share
        self.learning_rate = scheduled(settings.learning_rate, settings.learning_rate_schedule, share)
        self.entropy_bonus = scheduled(settings.entropy_bonus, settings.entropy_schedule, share)
        left = scheduled(1.0, settings.clip_schedule, share)
        self.clip = left * settings.clip, left * (settings.clip_high or settings.clip)

    def training_step(self, tick: int) -> None:
        started = time.perf_counter()
        self.follow_schedules()
        self.optimiser.param_groups[0]["lr"] = self.learning_rate
        self.env.level = self.progress.level
        self.means = Means()
        self.means.add(1, learning_rate=self.learning_rate, entropy_bonus=self.entropy_bonus)

        inputs = self.iterate()
        self.policy.update_statistics(inputs, ranks.total)  # only now, so that a rollout and its updates agree

        self.progress.record(started, *self.arena.take_counts())
        self.progress.metrics |= self.means.result()
        self.conclude()
        self.trainer.should_stop = self.progress.share >= 1

    def pieces(self, batch: BatchT) -> Iterator[BatchT]:
        """A minibatch in parts that each fit one backward pass. A rank's minibatch may be empty."""
        for rows in self.policy.pieces(batch.inputs, batch.actions.shape[1]) if batch.inputs.rows else ():
            yield batch if isinstance(rows, slice) and rows == slice(None) else batch.take(rows)

    def surrogate(self, log_ratios: Tensor, advantages: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The clipped policy loss, and the KL from the policy that played, each as a weighted sum."""

        def summed(terms: Tensor) -> Tensor:
            return (terms if weights is None else weights * terms).sum()

        loss, seen = summed(clipped_policy_loss(log_ratios, advantages, self.clip)), log_ratios.detach()
        kl = summed(approximate_kl(seen))
        self.means.add(len(seen), policy_loss=loss.detach(), kl=kl, clipped=summed(is_clipped(seen, self.clip)))
        return loss, kl

    def regularisers(
        self, inputs: Inputs, actions: Tensor, distribution: Distribution | Replies, weights: Tensor
    ) -> Tensor:
        """The entropy bonus and the pull towards the reference, summed over the rows."""
        entropy = distribution.entropy().sum()
        self.means.add(inputs.rows, entropy=entropy.detach())
        if isinstance(distribution, Distribution) and self.policy.layout.low:
            entropy = entropy - (1 - self.settings.gaussian_entropy) * distribution.gaussian_entropy().sum()
        if self.reference is None:
            return -self.entropy_bonus * entropy
        reference = self.reference(inputs, actions)
        if self.settings.kl_estimator == "exact":
            kl = distribution.kl(reference).sum()
        else:
            log_ratios = reference.log_prob(actions) - distribution.log_prob(actions)
            kl = (weights * approximate_kl(log_ratios)).sum()
        self.means.add(inputs.rows, reference_kl=kl.detach())
        return self.settings.kl_penalty * kl - self.entropy_bonus * entropy

    def global_count(self, rows: int) -> int:
        """Losses are sums divided by this, so the ranks' gradients add up to the gradient of the mean."""
        return max(1, int(ranks.total(torch.tensor(rows, device=self.device))) if ranks.is_distributed() else rows)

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
        self.env.level = self.progress.level
        self.load_rank_state(snapshot["ranks"][self.global_rank])

    def rank_state(self) -> dict[str, Any]:
        return {"arena": self.arena.state_dict()}

    def load_rank_state(self, state: dict[str, Any]) -> None:
        self.arena.load_state_dict(state["arena"])
