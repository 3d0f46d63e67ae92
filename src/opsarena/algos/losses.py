"""The objectives, a value for each sample. Callers weigh and sum them."""

import torch
from torch import Tensor


def clipped_policy_loss(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """-min(r * A, clip(r, 1 - e, 1 + e) * A), where r is the new probability over the old."""
    ratios = log_ratios.exp()
    return -torch.min(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def approximate_kl(log_ratios: Tensor) -> Tensor:
    """(r - 1) - log r: never negative, and its mean over the old policy's samples is KL(old || new)."""
    return log_ratios.expm1() - log_ratios


def is_clipped(log_ratios: Tensor, clip: float) -> Tensor:
    return log_ratios.expm1().abs() > clip
