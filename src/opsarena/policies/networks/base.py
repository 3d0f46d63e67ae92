"""What a network is to a policy. A policy builds one as its actor and another as its critic."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from opsarena.envs.spaces import Spaces
from opsarena.policies.settings import NetworkSettings


@dataclass(frozen=True)
class NetworkSpec:
    settings: NetworkSettings
    spaces: Spaces
    inputs: int
    groups: list[tuple[int, int]]  # of outputs: each one's size, and how many of those belong to each entity
    gain: float  # for the last layer's initial weights

    @property
    def outputs(self) -> int:
        return sum(size for size, _ in self.groups)


class Network(nn.Module):
    """`forward` takes [rows, spec.inputs], normalised, and gives [rows, spec.outputs]. The policy applies any mask."""

    memory_size = 0
    normalised = True  # whether `model.normalise_observations` applies

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()

    def unroll(self, features: Tensor, memory: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the memory, for rows in sequences that begin where `first` is set.

        `memory` has a row for each sequence. It need move on only if each is one step long, as when acting.
        """
        return self(features), memory


class RecurrentNetwork(Network, ABC):
    """It sets `memory_size`. The memory is zero when an episode begins."""

    @abstractmethod
    def forward(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One step: the outputs, and the next memory [rows, memory_size]."""

    def unroll(self, features: Tensor, memory: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        sequence, time = places(first)
        rows, outputs = time.argsort(stable=True), []
        for now in rows.split(time.bincount().tolist()):
            output, moved = self(features[now], memory[sequence[now]])
            memory = memory.index_put((sequence[now],), moved.to(memory.dtype))
            outputs.append(output)
        return torch.cat(outputs)[rows.argsort()], memory


def places(first: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and its step within that."""
    sequence = first.cumsum(dim=0) - 1
    return sequence, torch.arange(len(first), device=first.device) - first.nonzero()[sequence, 0]
