"""Train a small network or a language model on the same environment, and compare it with baselines."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING

from opsarena.errors import UsageError
from opsarena.simulators.registry import register_with_gymnasium

if TYPE_CHECKING:
    from opsarena.policies.agent import Agent

__all__ = ["UsageError", "load_policy"]

register_with_gymnasium()


def load_policy(
    run: str | PathLike[str], *, mode: str = "greedy", seed: int = 0, device: str = "cpu", trust_code: bool = False
) -> Agent:
    """A run's final policy (or the one in a folder such as `RUN/best`, or at `hf://REPO`), for your own loop.

    `trust_code` lets it import the `env.parser` that it was trained with.
    """
    from opsarena.policies.agent import Agent  # brings in torch, which `--help` should not wait for

    return Agent.load(run, mode=mode, seed=seed, device=device, trust_code=trust_code)
