"""The activations of an MLP. They work in place."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def tanh_(sums: Tensor) -> Tensor:
    """NumPy's where it can be: on AMD processors PyTorch's takes nine times as long, and longer than the layer."""
    if not sums.is_cpu or sums.dtype != torch.float32:
        return sums.tanh_()
    return _Tanh.apply(sums) if sums.requires_grad else _by_numpy(sums)


def _by_numpy(sums: Tensor) -> Tensor:
    array = sums.numpy(force=True)
    np.tanh(array, out=array)
    return sums


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, sums: Tensor) -> Tensor:
        context.mark_dirty(sums)
        context.save_for_backward(sums)
        return _by_numpy(sums)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)


IN_PLACE = {"tanh": tanh_, "relu": torch.relu_}
