"""Next-token logits for many contexts in one pass, by laying their shared beginnings out as a tree."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from opsarena.policies.distribution import IMPOSSIBLE
from opsarena.policies.llm.grammar import Tokens

ROOT = -1


class Query(NamedTuple):
    """After `context`, how likely is each of `options`?"""

    context: Tokens
    options: Tokens


class TokenTree:
    """Each distinct beginning of a context is one node. A parent always comes before its children."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int], int] = {}  # by (parent, token)

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, context: Tokens) -> int:
        """Returns the node of the context's last token."""
        node = ROOT
        for token in context:
            node = self._nodes.setdefault((node, token), len(self._nodes))
        return node

    def arrays(self) -> tuple[Tensor, Tensor]:
        """The tokens [nodes], and which nodes each may attend to [nodes, nodes]: itself and its ancestors."""
        visible = np.eye(len(self), dtype=np.bool_)
        for node, (parent, _) in enumerate(self._nodes):
            if parent != ROOT:
                visible[node] |= visible[parent]
        return torch.tensor([token for _, token in self._nodes]), torch.from_numpy(visible)


def packed_logits(model: Any, queries: Sequence[Query]) -> Tensor:
    """[queries, most options], padded with `IMPOSSIBLE`. Only the options' rows of the head are used."""
    tree = TokenTree()
    ends = [tree.add(query.context) for query in queries]
    tokens, visible = (array.to(model.device) for array in tree.arrays())
    # Additive, because eager attention would silently add a boolean mask as 0 and 1.
    mask = torch.where(visible, 0.0, torch.finfo(model.dtype).min).to(model.dtype)
    hidden = model.base_model(
        input_ids=tokens[None],
        position_ids=visible.sum(dim=1)[None] - 1,
        attention_mask=mask[None, None],
        use_cache=False,
    ).last_hidden_state[0, ends]
    options, real = _padded([query.options for query in queries], model.device)
    head = model.get_output_embeddings()
    logits = (head.weight[options].float() * hidden[:, None].float()).sum(dim=-1)
    if head.bias is not None:
        logits = logits + head.bias[options]
    return torch.where(real, logits, IMPOSSIBLE)


def plain_logits(model: Any, queries: Sequence[Query]) -> Tensor:
    """The same, with each context as its own sequence through the model's ordinary forward pass."""
    tokens, attended = _padded([query.context for query in queries], model.device)
    positions, which = (attended.sum(dim=1) - 1).unique(return_inverse=True)
    logits = model(input_ids=tokens, attention_mask=attended.long(), use_cache=False, logits_to_keep=positions).logits
    options, real = _padded([query.options for query in queries], model.device)
    return torch.where(real, logits[torch.arange(len(queries)), which].float().gather(1, options), IMPOSSIBLE)


@torch.no_grad()
def packing_is_exact(model: Any) -> bool:
    """Not every architecture takes a tree: some recur over positions, or rescale their logits."""
    words = torch.randint(
        model.get_input_embeddings().num_embeddings, (40,), generator=torch.Generator().manual_seed(0)
    )
    stem, left, right, options = (tuple(part.tolist()) for part in words.chunk(4))
    queries = [Query(stem + left, options), Query(stem + right, options), Query(stem + right[:3], options)]
    plain = plain_logits(model, queries)
    try:
        packed = packed_logits(model, queries)
    except (RuntimeError, ValueError, TypeError):  # it has no place for the mask or the positions
        return False
    tolerance = 1e-3 if model.dtype == torch.float32 else 5e-2
    return bool((packed - plain).abs().max() <= tolerance * plain.abs().max())


def _padded(sequences: Sequence[Tokens], device: torch.device) -> tuple[Tensor, Tensor]:
    """[sequences, longest], and where that is not padding."""
    longest = max(map(len, sequences))
    padded = torch.tensor([(*tokens, *[-1] * (longest - len(tokens))) for tokens in sequences], device=device)
    return padded.clamp(min=0), padded >= 0
