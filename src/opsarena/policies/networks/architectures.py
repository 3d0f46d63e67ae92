"""The network shapes. Each maps (features, memory, first) to (outputs, memory)."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from opsarena.policies.networks.activations import IN_PLACE
from opsarena.policies.settings import NetworkSettings
from opsarena.types import Entities

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU}
STRETCH = 16  # steps


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def stack(sizes: Sequence[int], activation: str) -> nn.Sequential:
    layers = [(linear(*pair), ACTIVATIONS[activation]()) for pair in pairwise(sizes)]
    return nn.Sequential(*(module for layer in layers for module in layer))


class Mlp(nn.Module):
    def __init__(self, settings: NetworkSettings, inputs: int, outputs: int, gain: float) -> None:
        super().__init__()
        self.body = stack([inputs, *settings.hidden], settings.activation)
        self.head = linear(settings.hidden[-1], outputs, gain)
        self._activate = IN_PLACE[settings.activation]
        self._layers = [layer for layer in self.modules() if isinstance(layer, nn.Linear)]

    def forward(self, features: Tensor, memory: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        reading = self._layers[0]
        return self._onwards(functional.linear(features, reading.weight, reading.bias)), memory

    def _onwards(self, sums: Tensor) -> Tensor:
        """From the first layer's sums to the outputs. On a small batch, calling the modules would double the time."""
        for layer in self._layers[1:]:
            sums = functional.linear(self._activate(sums), layer.weight, layer.bias)
        return sums


class Tabular(Mlp):
    """An MLP on one-hot states. Given more rows than there are states, it works each state out once."""

    def forward(self, features: Tensor, memory: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        rows, states = features.shape
        if rows <= states:
            return super().forward(features, memory, first)
        with torch.autocast(features.device.type, enabled=False):  # far quicker than `argmax`
            state = (features @ torch.arange(states, device=features.device, dtype=features.dtype)).long()
        reading = self._layers[0]
        return self._onwards(reading.weight.T + reading.bias).index_select(0, state), memory


class Lstm(nn.Module):
    """An MLP that reads the LSTM's output beside the features, so the present need not pass through memory."""

    def __init__(self, settings: NetworkSettings, inputs: int, outputs: int, gain: float) -> None:
        super().__init__()
        self.lstm = nn.LSTM(inputs, settings.memory)
        self.mlp = Mlp(settings, settings.memory + inputs, outputs, gain)

    def forward(self, features: Tensor, memory: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """The memory that is returned has moved on only if each sequence is one step long, as when acting."""
        hidden, cell = memory.chunk(2, dim=1)
        if len(memory) == len(features):
            outputs, cell = torch.lstm_cell(features, (hidden, cell), *self.lstm.all_weights[0])
            memory = torch.cat([outputs, cell], dim=1)
        else:
            outputs = self._along_sequences(features, hidden, cell, first)
        return self.mlp(torch.cat([outputs, features], dim=1), memory, first)

    def _along_sequences(self, features: Tensor, hidden: Tensor, cell: Tensor, first: Tensor) -> Tensor:
        """The fused kernel needs padding. It is run a stretch at a time, on the sequences that last that long."""
        sequence = first.cumsum(dim=0) - 1
        time = torch.arange(len(first), device=first.device) - first.nonzero()[sequence, 0]
        lengths, longest_first = sequence.bincount().sort(descending=True, stable=True)
        lane = longest_first.argsort()[sequence]
        padded = features.new_zeros(int(lengths[0]), len(lengths), features.shape[1]).index_put((time, lane), features)
        state, outputs = (hidden[None, longest_first], cell[None, longest_first]), []
        widths = (lengths > torch.arange(0, len(padded), STRETCH, device=first.device)[:, None]).sum(dim=1)
        for stretch, width in zip(padded.split(STRETCH), widths.tolist(), strict=True):
            output, state = self.lstm(stretch[:, :width], tuple(half[:, :width].contiguous() for half in state))
            outputs.append(output.flatten(0, 1))
        rows_at = widths.repeat_interleave(STRETCH)  # how many rows each time has in `outputs`
        return torch.cat(outputs).index_select(0, (rows_at.cumsum(dim=0) - rows_at)[time] + lane)


class SetNetwork(nn.Module):
    """One network for every entity, and a summary of those present: it does not depend on their number.

    Outputs come in groups, one for each field. `groups[i]` says how many of a group's outputs stand
    alone, and how many then follow for each entity.
    """

    def __init__(
        self,
        settings: NetworkSettings,
        inputs: int,
        entities: Entities,
        groups: list[tuple[int, int]],
        gain: float,
    ) -> None:
        super().__init__()
        self.entities = entities
        self.alone, self.each = (list(sizes) for sizes in zip(*groups, strict=True))
        self.shared_features = inputs - entities.count * entities.features
        first, width = settings.hidden[0], settings.hidden[-1]
        self.activation = ACTIVATIONS[settings.activation]()
        self.read_entity = linear(entities.features, first)
        self.read_shared = linear(self.shared_features, first, gain=1.0)
        self.encode = stack(settings.hidden, settings.activation)
        self.summarise = stack([self.shared_features + 2 * width, 2 * width, width], settings.activation)
        self.alone_head = linear(width, sum(self.alone), gain)
        if sum(self.each):
            self.entity_in_context = linear(width, width, gain=1.0)
            self.context = linear(width, width, gain=1.0)
            self.entity_head = linear(width, sum(self.each), gain)

    def forward(self, features: Tensor, memory: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        shared, slots = features.tensor_split([self.shared_features], dim=1)
        slots = slots.unflatten(1, (self.entities.count, self.entities.features))
        row, slot = slots[..., 0].nonzero(as_tuple=True)  # empty slots cost nothing
        read = self.read_entity(slots[row, slot]) + self.read_shared(shared).index_select(0, row)
        encoded = self.encode(self.activation(read))
        total = encoded.new_zeros(len(features), encoded.shape[1]).index_add(0, row, encoded)
        present = (slots[..., 0] != 0).sum(dim=1, keepdim=True).clamp(min=1)
        summary = self.summarise(torch.cat([shared, total / present, total / self.entities.count], dim=1))
        alone = self.alone_head(summary)
        if not sum(self.each):
            return alone, memory
        mixed = self.activation(self.entity_in_context(encoded) + self.context(summary).index_select(0, row))
        each = alone.new_zeros(*slots.shape[:2], sum(self.each)).index_put((row, slot), self.entity_head(mixed))
        groups = zip(alone.split(self.alone, dim=1), each.split(self.each, dim=2), strict=True)
        return torch.cat([part.flatten(1) for group in groups for part in group], dim=1), memory
