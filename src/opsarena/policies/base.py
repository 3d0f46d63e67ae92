"""What every policy takes and gives, whether it is a small network or a language model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opsarena.envs.settings import EnvSettings
from opsarena.envs.spaces import Spaces
from opsarena.policies.distribution import Distribution
from opsarena.policies.moments import Moments
from opsarena.policies.settings import ModelSettings


@dataclass(frozen=True)
class Blueprint:
    """All of a policy but its weights."""

    model: ModelSettings
    env: EnvSettings
    spaces: Spaces
    values: int = 0  # the critic's outputs: the return, then each constrained cost
    temperature: float = 1.0
    masked: bool = True  # false for a policy that was trained without masks


class Inputs(NamedTuple):
    """A row for each decision.

    Rows may form sequences: one agent's consecutive decisions, beginning where `first` is set. A
    policy with memory reads `memory` at those rows only, and carries it through the rest.
    """

    features: Tensor  # [rows, features]
    mask: Tensor  # [rows, mask_size]
    agent: Tensor  # [rows]
    team: Tensor  # [rows, agents * features] for a central critic, or else [rows, 0]
    memory: Tensor  # [rows, memory_size]
    first: Tensor  # [rows]

    @property
    def rows(self) -> int:
        return len(self.agent)

    def take(self, rows: Tensor | slice) -> "Inputs":
        if isinstance(rows, slice):
            return Inputs(*(column[rows] for column in self))
        return Inputs(*(column.index_select(0, rows) for column in self))

    @staticmethod
    def join(parts: Sequence["Inputs"]) -> "Inputs":
        return Inputs(*map(torch.cat, zip(*parts, strict=True)))


class Output(NamedTuple):
    distribution: Distribution
    values: Tensor  # [rows, values]
    memory: Tensor  # [sequences, memory_size], after the last row of each


class Policy(nn.Module, ABC):
    memory_size: int = 0
    sees_team: bool = False
    normaliser: Moments | None  # of the features; the algorithm keeps it up to date

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.layout = blueprint.spaces.layout

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @abstractmethod
    def forward(self, inputs: Inputs) -> Output: ...

    def pieces(self, inputs: Inputs) -> list[slice]:
        """Runs of rows, each small enough for one backward pass."""
        return [slice(None)]

    @abstractmethod
    def reference(self) -> Callable[[Inputs], Distribution]:
        """The frozen policy that a KL penalty pulls towards. Ask for it before training."""

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """Everything that training changes. The tensors are the policy's own, not copies."""

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        """Raises ValueError unless they are exactly this policy's."""
        own = self.weights()
        for name in own.keys() | weights.keys():
            if name not in own or name not in weights or own[name].shape != weights[name].shape:
                raise ValueError(f"the weights differ from the model's at '{name}'")
        with torch.no_grad():
            for name, tensor in own.items():
                tensor.copy_(weights[name])

    @abstractmethod
    def write_weights(self, folder: Path) -> None: ...

    @abstractmethod
    def read_weights(self, folder: Path) -> dict[str, Tensor]:
        """What `write_weights` wrote, named as in `weights`."""
