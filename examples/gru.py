"""A network of your own: a GRU."""

import torch
from torch import Tensor, nn

from opsarena import NetworkSpec, RecurrentNetwork


class Gru(RecurrentNetwork):
    def __init__(self, spec: NetworkSpec, width: int = 64) -> None:
        super().__init__(spec)
        self.memory_size = width
        self.cell = nn.GRUCell(spec.inputs, width)
        self.head = nn.Linear(width + spec.inputs, spec.outputs)
        nn.init.orthogonal_(self.head.weight, spec.gain)

    def forward(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        memory = self.cell(features, memory)
        return self.head(torch.cat([memory, features], dim=1)), memory
