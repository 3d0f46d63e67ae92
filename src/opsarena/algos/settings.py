"""The `algo` section of a config. `conf/algo/` says what each value defaults to, and for which runs."""

from dataclasses import field
from typing import Annotated

from pydantic import AfterValidator

from opsarena.settings import Count, NonNegative, Positive, Share, one_of, settings

Schedule = Annotated[str, one_of("constant", "linear", "cosine")]  # the last two end at zero


@settings
class AlgoSettings:
    name: str
    envs: Count = 16  # on each rank
    rollout_steps: Count = 128
    epochs: Count = 4  # passes over each rollout
    minibatches: Count = 4  # optimiser steps in each pass
    gamma: Share = 0.99
    clip: Positive = 0.2
    clip_schedule: Schedule = "constant"
    learning_rate: Positive = 3e-4
    learning_rate_schedule: Schedule = "linear"
    entropy_bonus: NonNegative = 0.0
    entropy_schedule: Schedule = "constant"
    max_grad_norm: Positive = 0.5
    # Added to the environment's own limits; None lifts one. Only `ppo_lag` trains to meet them.
    cost_limits: dict[str, float | None] = field(default_factory=dict)


@settings
class PPOSettings(AlgoSettings):
    name: Annotated[str, one_of("ppo")] = "ppo"
    gae_lambda: Share = 0.95
    value_weight: NonNegative = 0.5
    target_kl: Positive | None = None  # an iteration's updates stop at 1.5 times this
    normalise_rewards: bool = True


@settings
class LagrangianSettings(PPOSettings):
    name: Annotated[str, one_of("ppo_lag")] = "ppo_lag"
    # The gains of the multipliers' controller, on each cost's excess as a share of its limit.
    proportional: NonNegative = 0.5
    integral: NonNegative = 0.05
    derivative: NonNegative = 0.0
    max_multiplier: Positive = 100.0


@settings
class SB3Settings(PPOSettings):
    name: Annotated[str, one_of("sb3_maskable", "sb3_recurrent")] = "sb3_maskable"
    illegal_penalty: NonNegative = 0.1  # in training only


def _group_size(size: int | str) -> int | str:
    if size != "all" and not (isinstance(size, int) and size >= 2):
        raise ValueError("give a whole number of at least 2, or 'all'")
    return size


@settings
class GRPOSettings(AlgoSettings):
    name: Annotated[str, one_of("grpo")] = "grpo"
    groups: Annotated[str, one_of("branch", "episode")] = "branch"
    group_size: Annotated[int | str, AfterValidator(_group_size)] = 8
    horizon: Count = 4  # the steps over which a branch is scored, its own action included
    continuation: Annotated[str, one_of("noop", "random", "heuristic", "policy")] = "policy"
    scale: Annotated[str, one_of("batch", "group", "none")] = "batch"
    kl_penalty: NonNegative = 0.0
    temperature: Positive = 1.0


AnyAlgoSettings = PPOSettings | LagrangianSettings | SB3Settings | GRPOSettings
