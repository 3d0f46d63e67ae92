"""Attention over a tree of tokens, and over replies as they are written.

It is registered with Transformers as an attention implementation, so every other part of a layer is the model's
own. A forward pass is given a `plan`, which says what each token may see and holds any keys and values.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from opsarena.policies.llm.tree import TokenTree
from opsarena.types import Ints

IMPLEMENTATION = "opsarena"
LAYER_TYPES = {"full_attention", "sliding_attention"}
BLOCK = {"cpu": 128, "cuda": 1024}  # queries that attend together, to the keys that any of them can see

Attend = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
KeysAndValues = dict[nn.Module, list[Tensor]]
"""For each attention layer, its keys and its values: [sequences, heads, tokens, width]."""


class Block(NamedTuple):
    seen: Tensor  # [keys]: the nodes that some query of the block can see
    visible: Tensor  # [queries, keys]
    distances: Tensor  # [queries, keys]


class TreePlan:
    """One pass over the nodes from `start` to `stop`. Those before `start` must be in `cache`, which is added to."""

    def __init__(
        self, tree: TokenTree, start: int, stop: int, cache: KeysAndValues | None, device: torch.device
    ) -> None:
        self.start, self.stop, self.cache, self.size = start, stop, cache, BLOCK[device.type]
        self.blocks, depths = [], np.array(tree.depths[:stop], dtype=np.int32)
        for first in range(start, stop, self.size):
            last = min(stop, first + self.size)
            visible = tree.visible(first, last)
            seen = np.flatnonzero(visible.any(axis=0))
            arrays = seen, visible[:, seen], depths[first:last, None] - depths[seen]
            self.blocks.append(Block(*(torch.from_numpy(array).to(device) for array in arrays)))
        self._masks: dict[tuple[int | None, int, torch.dtype], list[Tensor]] = {}

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, window: int | None, attend: Attend
    ) -> Tensor:
        if self.cache is not None:
            cached = self._cached(self.cache, layer, key, value)
            key, value = cached if self.start else (key, value)  # the first pass may need gradients
        masks = self._masks_for(window, query.shape[1] // key.shape[1], query.dtype)
        outputs = [
            attend(queries, key.index_select(2, block.seen), value.index_select(2, block.seen), mask)
            for queries, block, mask in zip(query.split(self.size, dim=2), self.blocks, masks, strict=True)
        ]
        return torch.cat(outputs, dim=1)

    def _cached(self, cache: KeysAndValues, layer: nn.Module, *states: Tensor) -> list[Tensor]:
        held = cache.setdefault(layer, [state[:, :, :0].detach() for state in states])
        for index, state in enumerate(states):
            if held[index].shape[2] < self.stop:
                held[index] = _with_room(held[index][:, :, : self.start], self.stop + self.start // 2)
            held[index][:, :, self.start : self.stop] = state.detach()
        return held

    def _masks_for(self, window: int | None, groups: int, dtype: torch.dtype) -> list[Tensor]:
        if (key := (window, groups, dtype)) not in self._masks:
            visible = (block.visible & (block.distances < window if window else True) for block in self.blocks)
            self._masks[key] = [_additive(each, dtype).repeat(groups, 1) for each in visible]
        return self._masks[key]


class RowsPlan:
    """A row for each reply, which grows by one token in each pass. Its prompt's keys and values come from a tree's."""

    def __init__(self, cache: KeysAndValues, paths: Sequence[Ints], room: int, device: torch.device) -> None:
        self.rows, self.length = len(paths), max(map(len, paths))
        padded = np.stack([np.pad(path, (self.length - len(path), 0), constant_values=-1) for path in paths])
        nodes = torch.from_numpy(padded).to(device)
        self.visible = nn.functional.pad(nodes >= 0, (0, room), value=True)
        self.cache = {
            layer: [_with_room(state[0][:, nodes.clamp(min=0)].transpose(0, 1), self.length + room) for state in held]
            for layer, held in cache.items()
        }
        self._mask: Tensor | None = None

    def advance(self, order: Sequence[int]) -> None:
        """Make way for the next token. Row `i` goes on from row `order[i]`, and only those that differ are copied."""
        if moves := [(row, source) for row, source in enumerate(order) if row != source]:
            rows, sources = torch.tensor(moves, device=self.visible.device).T
            self.visible[rows] = self.visible[sources]
            for state in (state for held in self.cache.values() for state in held):
                state[rows, :, : self.length] = state[sources, :, : self.length]
        self.rows, self.length, self._mask = len(order), self.length + 1, None

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, window: int | None, attend: Attend
    ) -> Tensor:
        rows, stop = self.rows, self.length
        start = max(0, stop - window) if window else 0
        keys, values = self.cache[layer]
        keys[:rows, :, stop - 1 : stop], values[:rows, :, stop - 1 : stop] = key, value
        if self._mask is None:
            self._mask = _additive(self.visible[:rows, None, None, :stop], query.dtype)
        return attend(query, keys[:rows, :, start:stop], values[:rows, :, start:stop], self._mask[..., start:])


def supports(model: Any) -> bool:
    """Whether the model says that all of its layers mix positions by an attention function that can be replaced."""
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return model.is_backend_compatible() and set(types) <= LAYER_TYPES


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, _: None, plan: TreePlan | RowsPlan, **options: Any
) -> tuple[Tensor, None]:
    attend = partial(_attend, scale=options.get("scaling"), cap=options.get("softcap"), sinks=options.get("s_aux"))
    window = options["sliding_window"] if "sliding_window" in options else _window_in_config(layer)
    return plan(layer, query.to(value.dtype), key.to(value.dtype), value, window, attend), None


def _window_in_config(layer: Any) -> int | None:
    """Some models leave their window to the mask, and so never tell the attention function."""
    types = getattr(layer.config, "layer_types", None)
    slides = not types or types[layer.layer_idx] == "sliding_attention"
    return getattr(layer.config, "sliding_window", None) if slides else None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """[sequences, heads, queries, width] -> [sequences, queries, heads, width]

    The query heads that share a key head are laid end to end, so no key is copied.
    """
    sequences, heads, queries, width = query.shape
    query = query.reshape(sequences, key.shape[1], -1, width)
    if cap or sinks is not None or (query.is_cpu and query.dtype == torch.bfloat16):  # the kernel is slow at the last
        scores = (query @ key.mT).float() * (scale or width**-0.5)
        scores = (cap * (scores / cap).tanh() if cap else scores) + mask
        if sinks is not None:
            sinks = sinks.repeat_interleave(queries).view(1, key.shape[1], -1, 1).expand(sequences, -1, -1, -1)
            scores = torch.cat([scores, sinks], dim=-1)
        output = scores.softmax(dim=-1)[..., : key.shape[2]].to(value.dtype) @ value
    else:
        output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return output.reshape(sequences, heads, queries, -1).transpose(1, 2).contiguous()


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, torch.finfo(dtype).min).to(dtype)


def _with_room(states: Tensor, tokens: int) -> Tensor:
    larger = states.new_empty(*states.shape[:2], tokens, states.shape[3])
    larger[:, :, : states.shape[2]] = states
    return larger


AttentionInterface.register(IMPLEMENTATION, _attention)
