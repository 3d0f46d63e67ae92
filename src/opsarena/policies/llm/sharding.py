"""A language model's weights spread over the ranks by FSDP2, a layer at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from opsarena import ranks


class Shards:
    """Each pass gathers one layer after another, so the ranks must make the same passes, unless they are `gathered`.

    What is in no layer, such as the head, belongs to the policy itself, and is whole throughout a call to it. The small
    value heads are not sharded.
    """

    def __init__(self, policy: Any, device: torch.device, half: bool) -> None:
        """With `half`, float32 weights travel and compute as bfloat16."""
        model = policy.tuning.tuned(0)
        precision = MixedPrecisionPolicy(torch.bfloat16 if half else None, torch.float32, cast_forward_inputs=False)
        options: dict[str, Any] = {"mesh": init_device_mesh(device.type, (ranks.count(),)), "mp_policy": precision}
        self.root, self.layers = policy, _layers(model, model._no_split_modules or ())
        units = _layers(policy, model._no_split_modules or ())  # with those of any reference
        for layer in units:
            fully_shard(layer, **options)
        fully_shard(policy, **options, ignored_params=set(policy.critics.parameters()))
        for unit in [*units, policy]:
            unit.set_gradient_divide_factor(1.0)  # each rank's loss is already its part of the mean
            unit.set_force_sum_reduction_for_comms(True)
        policy.set_reduce_scatter_unused_params(True)  # ranks may be at different agents' adapters
        policy(lambda: None)  # FSDP takes the first module that is called for the root
        self.reshard()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Replies differ in length, so ranks that wrote in step would mostly wait, with a gather for each token."""
        self.root.unshard()
        for layer in self.layers:
            layer.set_reshard_after_forward(False)
            layer.unshard()
        try:
            yield
        finally:
            for layer in self.layers:
                layer.set_reshard_after_forward(True)
            self.reshard()

    def reshard(self) -> None:
        """FSDP also forgets the order of the passes since the last backward one, by which it would prefetch."""
        self.root.reset_iter_state()


def _layers(module: nn.Module, kinds: Any) -> list[Any]:
    if type(module).__name__ in kinds and not isinstance(module, nn.Embedding):
        return [module]
    return [layer for child in module.children() for layer in _layers(child, kinds)]
