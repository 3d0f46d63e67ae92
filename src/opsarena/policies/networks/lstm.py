"""An LSTM."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from opsarena.policies.networks.base import NetworkSpec, RecurrentNetwork, places
from opsarena.policies.networks.mlp import Mlp

STRETCH = 16  # steps


class Lstm(RecurrentNetwork):
    """An MLP that reads the LSTM's output beside the features, so the present need not pass through memory."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        width = spec.settings.memory
        self.memory_size = 2 * width
        self.lstm = nn.LSTM(spec.inputs, width)
        self.mlp = Mlp(replace(spec, inputs=width + spec.inputs))

    def forward(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = torch.lstm_cell(features, memory.chunk(2, dim=1), *self.lstm.all_weights[0])
        return self.mlp(torch.cat([hidden, features], dim=1)), torch.cat([hidden, cell], dim=1)

    def unroll(self, features: Tensor, memory: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = memory.chunk(2, dim=1)
        if len(memory) == len(features):
            outputs, cell = torch.lstm_cell(features, (hidden, cell), *self.lstm.all_weights[0])
            memory = torch.cat([outputs, cell], dim=1)
        else:
            outputs = self._along_sequences(features, hidden, cell, first)
        return self.mlp.unroll(torch.cat([outputs, features], dim=1), memory, first)

    def _along_sequences(self, features: Tensor, hidden: Tensor, cell: Tensor, first: Tensor) -> Tensor:
        """The fused kernel needs padding. It is run a stretch at a time, on the sequences that last that long."""
        sequence, time = places(first)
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
