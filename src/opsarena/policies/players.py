"""Any policy as a player of any batch that it fits."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from opsarena.envs.spaces import Spaces
from opsarena.envs.text.batch import AnyBatch, TextBatch
from opsarena.envs.text.view import Translator, Worded
from opsarena.policies.base import Policy
from opsarena.policies.llm.speaker import Speaker
from opsarena.policies.networks.actor import Actor
from opsarena.policies.networks.policy import NetworkPolicy
from opsarena.policies.settings import LanguageSettings


def translator_for(policy: Policy, spaces: Spaces, envs: int) -> Translator:
    """How a language model is told of an environment that takes arrays."""
    model = policy.spec.model
    assert isinstance(model, LanguageSettings)
    return Translator(policy.spec.env, spaces, envs, model.wording)


def array_rule(policy: Policy, spaces: Spaces, envs: int, generator: torch.Generator | None) -> Actor | Worded:
    """Greedy without a generator."""
    if isinstance(policy, NetworkPolicy):
        return Actor(policy, envs, generator)
    return Worded(translator_for(policy, spaces, envs), Speaker(policy, generator))


def as_player(policy: Policy, mode: str) -> Callable[[AnyBatch, np.random.Generator], Any]:
    def player(env: AnyBatch, rng: np.random.Generator) -> Actor | Worded | Speaker:
        seeded = torch.Generator().manual_seed(int(rng.integers(2**63)))
        generator = None if mode == "greedy" else seeded
        if isinstance(env, TextBatch):
            return Speaker(policy, generator)
        return array_rule(policy, env.spaces, env.size, generator)

    return player
