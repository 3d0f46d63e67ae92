"""Group relative policy optimisation: a group's own mean is the baseline, so there is no critic."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from opsarena.algos import ranks
from opsarena.algos.advantages import centred
from opsarena.algos.algorithm import Algorithm
from opsarena.algos.settings import GRPOSettings
from opsarena.policies.base import Inputs
from opsarena.policies.distribution import Distribution, Replies
from opsarena.rollouts.groups import Groups, branch_groups, episode_groups
from opsarena.rollouts.rollout import minibatches

TIED = 1e-6  # a group whose returns spread less than this teaches nothing


class Batch(NamedTuple):
    inputs: Inputs
    actions: Tensor  # [rows, samples, width]
    log_probs: Tensor  # [rows, samples, tokens]
    advantages: Tensor  # [rows, samples]
    weights: Tensor  # [rows, samples]; each row's sum to one

    def take(self, rows: Tensor | slice) -> "Batch":
        return Batch(self.inputs.take(rows), *(column[rows] for column in self[1:]))


class GRPO(Algorithm[GRPOSettings]):
    def iterate(self) -> Inputs:
        if self.settings.groups == "branch":
            groups = branch_groups(self.arena, self.settings)
        else:
            groups = episode_groups(self.arena, int(self.settings.group_size))
        batch = self.estimate(groups)
        if groups.graph is None:
            self.learn(batch)
        else:
            self.step_on([(batch, groups.graph)], batch.inputs.rows)
        return batch.inputs

    def estimate(self, groups: Groups) -> Batch:
        """By default one scale serves the whole batch, so that a rare disaster keeps its size."""
        settings = self.settings
        advantages, variances = centred(groups.returns, groups.weights)
        self.means.add(len(variances), tied_groups=(variances.sqrt() < TIED).sum())
        if isinstance(settings.group_size, int):  # samples, so Bessel's correction applies
            variances = variances * settings.group_size / (settings.group_size - 1)
        if settings.scale == "batch":
            variances = ranks.total(variances.sum()) / self.global_count(len(variances))
        if settings.scale != "none":
            advantages = advantages / (variances.sqrt() + 1e-4)
        weights = groups.weights.flatten()[groups.members]
        weights = weights / weights.sum(dim=1, keepdim=True)
        return Batch(groups.inputs, groups.actions, groups.log_probs, advantages.flatten()[groups.members], weights)

    def learn(self, batch: Batch) -> None:
        for _ in range(self.settings.epochs):
            for rows in minibatches(batch.inputs, self.settings.minibatches, self.arena.generator):
                pieces = self.pieces(batch.take(rows))
                self.step_on(
                    ((each, self.policy(each.inputs, each.actions).distribution) for each in pieces), len(rows)
                )

    def step_on(self, pieces: Iterable[tuple[Batch, Distribution | Replies]], rows: int) -> None:
        """One optimiser step. Each piece's graph is freed before the next one's is built."""
        count = self.global_count(rows)
        for piece, distribution in pieces:
            self.accumulate(self.loss(piece, distribution) / count)
        self.apply_gradients()

    def loss(self, batch: Batch, distribution: Distribution | Replies) -> Tensor:
        """Summed over the rows, and averaged over each row's samples and each sample's tokens."""
        log_ratios = distribution.log_prob(batch.actions) - batch.log_probs
        if self.settings.ratio == "sequence":
            log_ratios = (log_ratios * distribution.shares).sum(dim=2, keepdim=True)
        weights = batch.weights[..., None] * distribution.shares
        policy_loss, _ = self.surrogate(log_ratios, batch.advantages[..., None], weights)
        return policy_loss + self.regularisers(batch.inputs, batch.actions, distribution, weights)
