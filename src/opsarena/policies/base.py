"""What every policy takes and gives, whether it is a small network or a language model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opsarena.envs.settings import EnvSettings
from opsarena.envs.spaces import Spaces
from opsarena.policies.distribution import Distribution, Replies
from opsarena.policies.moments import Total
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


def rows_of(column: Tensor, rows: Tensor | slice) -> Tensor:
    return column[rows] if isinstance(rows, slice) else column.index_select(0, rows)  # quicker than indexing


class Inputs(NamedTuple):
    """A row for each decision.

    Rows may form sequences: one agent's consecutive decisions, beginning where `first` is set. A
    recurrent policy reads `memory` at those rows only, and carries it through the rest.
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
        return Inputs(*(rows_of(column, rows) for column in self))

    @staticmethod
    def join(parts: Sequence["Inputs"]) -> "Inputs":
        return Inputs(*map(torch.cat, zip(*parts, strict=True)))


class Output(NamedTuple):
    distribution: Distribution | Replies
    values: Tensor  # [rows, values]
    memory: Tensor  # [sequences, memory_size], after the last row of each


Reference = Callable[[Inputs, Tensor], Any]
"""A frozen policy's distribution, for some inputs and actions."""


class Policy(nn.Module, ABC):
    memory_size: int = 0
    recurrent: bool = False  # it learns through its memory, and so from whole sequences
    exact: bool = True  # its distribution covers every action, and not just some given ones
    sees_team: bool = False
    coarse: bool = False  # many observations are the same to it; see `situations`

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.layout = blueprint.spaces.layout

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @abstractmethod
    def forward(self, inputs: Inputs, actions: Tensor | None = None) -> Output:
        """A policy that is not `exact` needs the `actions` that the distribution is wanted for."""

    def choose(self, inputs: Inputs, samples: int, generator: torch.Generator | None) -> tuple[Tensor, Output]:
        """Actions [rows, samples, width], greedy without a generator. Any columns past the action are the policy's."""
        output = self(inputs)
        return output.distribution.choose(samples, generator), output

    def values(self, inputs: Inputs) -> Tensor:
        return self(inputs).values

    def shift_values(self, errors: Tensor) -> None:
        """The values were `errors` [values] too low on average. A critic with few updates takes that in at once."""

    def situations(self, inputs: Inputs) -> Sequence[Hashable]:
        """For a `coarse` policy: a key for each row, which is equal for rows that it cannot tell apart."""
        raise NotImplementedError

    def noting(self, memory: Tensor, actions: Tensor) -> Tensor:
        """An output's memory, once `actions` [rows, width] have been played."""
        return memory

    @abstractmethod
    def update_statistics(self, inputs: Inputs, total: Total) -> None:
        """Bring any running statistics up to date, after an iteration that met `inputs`."""

    def pieces(self, inputs: Inputs, samples: int) -> Sequence[Tensor | slice]:
        """The rows in parts, each small enough for one backward pass."""
        return [slice(None)]

    @abstractmethod
    def reference(self) -> Reference:
        """The frozen policy that a KL penalty pulls towards. Ask for it before training."""

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """Everything that training changes. The tensors are the policy's own, not copies."""

    def misfit(self, weights: dict[str, Tensor]) -> str | None:
        """The name of a weight that is missing, extra or of another shape, if there is one."""
        own, given = ({name: weight.shape for name, weight in each.items()} for each in (self.weights(), weights))
        return next((name for name in own | given if own.get(name) != given.get(name)), None)

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        if name := self.misfit(weights):
            raise ValueError(f"the weights differ from the model's at '{name}'")
        with torch.no_grad():
            for name, tensor in self.weights().items():
                tensor.copy_(weights[name])

    @abstractmethod
    def write_weights(self, folder: Path) -> None: ...

    @abstractmethod
    def read_weights(self, folder: Path) -> dict[str, Tensor]:
        """What `write_weights` wrote, named as in `weights`."""
