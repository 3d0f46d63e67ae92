"""A distribution over flat actions: masked categorical fields, then independent Gaussians."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Minus infinity would turn 0 * log(0) into NaN; this has a probability of exactly zero too.
IMPOSSIBLE = -1e9

_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Distribution:
    """Actions are [rows, samples, action_size]. All arithmetic is in float32."""

    fields: list[Tensor]  # each field's log-probabilities, [rows, choices]
    mean: Tensor  # [rows, continuous]
    log_std: Tensor  # [rows, continuous]

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """The noise is drawn on the CPU, so that a seed means the same on every device."""
        rows, device = len(self.mean), self.mean.device
        parts = []
        for log_probs in self.fields:
            cumulative = log_probs.detach().exp().cumsum(dim=-1)
            draws = torch.rand(rows, count, generator=generator).to(device) * (1 - 1e-6)
            parts.append(torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)[..., None].float())
        if self.mean.shape[1]:
            noise = torch.randn(rows, count, self.mean.shape[1], generator=generator).to(device)
            parts.append((self.mean[:, None] + self.log_std.exp()[:, None] * noise).detach())
        return torch.cat(parts, dim=-1)

    def mode(self) -> Tensor:
        picks = [log_probs.argmax(dim=-1, keepdim=True).float() for log_probs in self.fields]
        return torch.cat([*picks, self.mean.detach()], dim=-1)[:, None]

    def log_prob(self, actions: Tensor) -> Tensor:
        """[rows, samples]"""
        terms = [log_probs.gather(1, actions[..., index].long()) for index, log_probs in enumerate(self.fields)]
        if self.mean.shape[1]:
            log_std = self.log_std[:, None]
            deviations = (actions[..., len(self.fields) :] - self.mean[:, None]) / log_std.exp()
            terms.append((-deviations.square() / 2 - log_std - _HALF_LOG_TWO_PI).sum(dim=-1))
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor:
        """[rows], exact."""
        terms = [-(log_probs.exp() * log_probs).sum(dim=-1) for log_probs in self.fields]
        if self.mean.shape[1]:
            terms.append((self.log_std + 0.5 + _HALF_LOG_TWO_PI).sum(dim=-1))
        return sum(terms[1:], terms[0])

    def kl(self, other: "Distribution") -> Tensor:
        """KL(self || other) under the same masks: [rows], exact."""
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) / other.log_std.exp()
        total = (((2 * log_ratio).exp() + shift.square() - 1) / 2 - log_ratio).sum(dim=-1)
        for ours, theirs in zip(self.fields, other.fields, strict=True):
            total = total + (ours.exp() * (ours - theirs)).sum(dim=-1)
        return total
