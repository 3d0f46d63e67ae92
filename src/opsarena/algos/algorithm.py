"""What the reinforcement learning algorithms share: the collector, the schedules and the terms of their losses."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from opsarena.algos import ranks
from opsarena.algos.learner import Learner, Setup
from opsarena.algos.losses import approximate_kl, clipped_policy_loss, is_clipped
from opsarena.algos.schedule import scheduled
from opsarena.algos.settings import RLSettings
from opsarena.envs.episode_stats import Episodes
from opsarena.policies.base import Decisions, Scores, Terms
from opsarena.rollouts.collector import collector_for

SettingsT = TypeVar("SettingsT", bound=RLSettings)
BatchT = TypeVar("BatchT", bound=Any)


class Algorithm(Learner[SettingsT]):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        settings, self.sampler = self.settings, setup.sampler
        self.terms = Terms(bool(settings.entropy_bonus), settings.kl_estimator if settings.kl_penalty else None)
        self.follow_schedules()

    @abstractmethod
    def play_and_learn(self) -> Decisions:
        """Returns the decisions that were made."""

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.terms.kl:
            self.policy.keep_reference(base=self.settings.kl_reference == "base")
        shaping = self.settings.illegal_penalty, self.settings.team_spirit
        self.collector = collector_for(self.env, self.policy, self.seed, self.global_rank, *shaping, self.sampler)

    def follow_schedules(self) -> None:
        settings, fraction = self.settings, self.progress.fraction
        self.entropy_bonus = scheduled(settings.entropy_bonus, settings.entropy_schedule, fraction)
        left = scheduled(1.0, settings.clip_schedule, fraction)
        self.clip = left * settings.clip, left * (settings.clip_high or settings.clip)
        self.env.note_progress(self.progress.iterations, fraction)

    def iterate(self) -> tuple[int, int, list[Episodes]]:
        self.follow_schedules()
        self.means.add(1, entropy_bonus=self.entropy_bonus)
        decisions = self.play_and_learn()
        self.policy.update_statistics(decisions, ranks.total)  # only now, so that a rollout and its updates agree
        return self.collector.take_counts()

    def microbatches(self, batch: BatchT) -> Iterator[BatchT]:
        """A minibatch in parts that each fit one backward pass. A rank's minibatch may be empty."""
        for rows in self.policy.microbatches(batch.decisions) if batch.decisions.rows else ():
            yield batch if isinstance(rows, slice) and rows == slice(None) else batch.take(rows)

    def surrogate(
        self, log_ratios: Tensor, advantages: Tensor, count: float, weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The clipped policy loss, and the KL from the policy that played: weighted sums of `count` terms."""
        loss, seen = _summed(clipped_policy_loss(log_ratios, advantages, self.clip), weights), log_ratios.detach()
        kl, clipped = _summed(approximate_kl(seen), weights), _summed(is_clipped(seen, self.clip), weights)
        self.means.add(count, policy_loss=loss.detach(), kl=kl, clipped=clipped)
        return loss, kl

    def regularisers(self, scores: Scores, count: float, weights: Tensor | None) -> Tensor:
        """The entropy bonus and the pull towards the reference, summed likewise."""
        entropy = _summed(scores.entropy, weights)
        self.means.add(count, entropy=entropy.detach())
        if scores.gaussian_entropy is not None:
            entropy = entropy - (1 - self.settings.gaussian_entropy) * _summed(scores.gaussian_entropy, weights)
        if not self.terms.kl:
            return -self.entropy_bonus * entropy
        kls = scores.kl if self.terms.kl == "exact" else approximate_kl(scores.reference_log_probs - scores.log_probs)  # type: ignore[operator]
        kl = _summed(kls, weights)  # type: ignore[arg-type]
        self.means.add(count, reference_kl=kl.detach())
        return self.settings.kl_penalty * kl - self.entropy_bonus * entropy

    def rank_state(self) -> dict[str, Any]:
        return {"collector": self.collector.state_dict()}

    def load_rank_state(self, state: dict[str, Any]) -> None:
        self.collector.load_state_dict(state["collector"])


def _summed(terms: Tensor, weights: Tensor | None) -> Tensor:
    return torch.sum(terms if weights is None else weights * terms)
