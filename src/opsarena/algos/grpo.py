"""Group relative policy optimisation: a group's own mean is the baseline, so there is no critic."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from opsarena.algos import ranks
from opsarena.algos.advantages import centred
from opsarena.algos.algorithm import Algorithm
from opsarena.algos.groups import Groups, branch_groups, episode_groups
from opsarena.algos.losses import approximate_kl, clipped_policy_loss, is_clipped
from opsarena.algos.progress import Progress
from opsarena.algos.rollout import minibatches
from opsarena.algos.settings import GRPOSettings
from opsarena.envs.batch import BatchEnv
from opsarena.policies.base import Inputs, Policy
from opsarena.policies.distribution import Distribution

TIED = 1e-6  # a group whose returns spread less than this teaches nothing


class Batch(NamedTuple):
    inputs: Inputs
    actions: Tensor  # [rows, samples, action_size]
    log_probs: Tensor  # [rows, samples], like the next two
    advantages: Tensor
    weights: Tensor  # each row's sum to one

    def take(self, rows: Tensor | slice) -> "Batch":
        return Batch(self.inputs.take(rows), *(column[rows] for column in self[1:]))


class GRPO(Algorithm[GRPOSettings]):
    def __init__(self, settings: GRPOSettings, policy: Policy, env: BatchEnv, progress: Progress, seed: int) -> None:
        super().__init__(settings, policy, env, progress, seed)
        self.reference = policy.reference() if settings.kl_penalty else None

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
        advantages, variances = centred(groups.returns, groups.weights)
        self.means.add(len(variances), tied_groups=(variances.sqrt() < TIED).sum())
        if self.settings.scale == "batch":
            variances = ranks.total(variances.sum()) / self.global_count(len(variances))
        if self.settings.scale != "none":
            advantages = advantages / (variances.sqrt() + 1e-4)
        weights = groups.weights.flatten()[groups.members]
        weights = weights / weights.sum(dim=1, keepdim=True)
        return Batch(groups.inputs, groups.actions, groups.log_probs, advantages.flatten()[groups.members], weights)

    def learn(self, batch: Batch) -> None:
        for _ in range(self.settings.epochs):
            for rows in minibatches(batch.inputs, self.settings.minibatches, self.arena.generator):
                minibatch = batch.take(rows)
                pieces = map(minibatch.take, self.policy.pieces(minibatch.inputs) if len(rows) else [])
                self.step_on(((piece, self.policy(piece.inputs).distribution) for piece in pieces), len(rows))

    def step_on(self, pieces: Iterable[tuple[Batch, Distribution]], rows: int) -> None:
        """One optimiser step. Each piece's graph is freed before the next one's is built."""
        count = self.global_count(rows)
        for piece, distribution in pieces:
            self.accumulate(self.loss(piece, distribution) / count)
        self.apply_gradients()

    def loss(self, batch: Batch, distribution: Distribution) -> Tensor:
        """Summed over the rows. The entropy and the KL to the reference are exact, not sampled."""
        log_ratios = distribution.log_prob(batch.actions) - batch.log_probs
        policy_loss = (batch.weights * clipped_policy_loss(log_ratios, batch.advantages, self.clip)).sum()
        entropy = distribution.entropy().sum()
        loss = policy_loss - self.entropy_bonus * entropy
        if self.reference is not None:
            reference_kl = distribution.kl(self.reference(batch.inputs)).sum()
            loss = loss + self.settings.kl_penalty * reference_kl
            self.means.add(batch.inputs.rows, reference_kl=reference_kl.detach())
        with torch.no_grad():
            kl = (batch.weights * approximate_kl(log_ratios)).sum()
            clipped = (batch.weights * is_clipped(log_ratios, self.clip)).sum()
            self.means.add(batch.inputs.rows, policy_loss=policy_loss, entropy=entropy, kl=kl, clipped=clipped)
        return loss
