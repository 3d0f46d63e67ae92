"""Next-token logits for many contexts in one pass, by laying their shared beginnings out as a tree."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from opsarena.policies.distribution import IMPOSSIBLE
from opsarena.policies.llm.grammar import Tokens

ROOT = -1


class Query(NamedTuple):
    """After `context`, how likely is each of `options`? None asks for the whole vocabulary."""

    context: Tokens
    options: Tokens | None


class TokenTree:
    """Each distinct beginning of a context is one node. A parent always comes before its children."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, int], int] = {}  # by (parent, token)
        self._paths: list[int] = []  # each node's ancestors and itself, as the bits of a number
        self.tokens: list[int] = []

    def add(self, context: Tokens) -> int:
        """Returns the node of the context's last token."""
        node = ROOT
        for token in context:
            parent, node = node, self._nodes.setdefault((node, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self._paths.append((0 if parent == ROOT else self._paths[parent]) | 1 << node)
        return node

    def visible(self, start: int) -> Tensor:
        """Which nodes each node from `start` on may attend to: [nodes - start, nodes]."""
        size = len(self.tokens)
        packed = b"".join(path.to_bytes(size // 8 + 1, "little") for path in self._paths[start:])
        bits = np.frombuffer(packed, np.uint8).reshape(size - start, -1)
        return torch.from_numpy(np.unpackbits(bits, axis=1, count=size, bitorder="little")).bool()


def common_length(one: Tokens, other: Tokens) -> int:
    """How many nodes two contexts share."""
    differences = (place for place, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differences, min(len(one), len(other)))


class Reader(ABC):
    """A model reading some prompts, and whatever replies to them it is asked about.

    Without gradients it may be asked again and again as the replies grow. With them, ask once.
    """

    def __init__(self, model: Any, prompts: Sequence[Tokens]) -> None:
        self.model, self.prompts = model, prompts

    @abstractmethod
    def logits(self, queries: Sequence[Query]) -> Tensor:
        """[queries, most options], in float32 and padded with `IMPOSSIBLE`."""

    @abstractmethod
    def states(self) -> Tensor:
        """The last hidden state of each prompt: [prompts, width]."""


class PackedReader(Reader):
    """Reads each node once, and applies the output head only where it is asked about."""

    def __init__(self, model: Any, prompts: Sequence[Tokens]) -> None:
        super().__init__(model, prompts)
        self._tree = TokenTree()
        self._cache = None if torch.is_grad_enabled() else DynamicCache()
        self._hidden: list[Tensor] = []

    def logits(self, queries: Sequence[Query]) -> Tensor:
        hidden = self._read([*self.prompts, *(query.context for query in queries)])[len(self.prompts) :]
        head = self.model.get_output_embeddings()
        if queries[0].options is None:
            return head(hidden).float()
        options, real = _padded([query.options for query in queries], hidden.device)
        logits = (head.weight[options].float() * hidden[:, None].float()).sum(dim=-1)
        if head.bias is not None:
            logits = logits + head.bias[options]
        return torch.where(real, logits, IMPOSSIBLE)

    def states(self) -> Tensor:
        return self._read(self.prompts)

    def _read(self, contexts: Sequence[Tokens]) -> Tensor:
        model, tree, start = self.model, self._tree, len(self._tree.tokens)
        ends = [tree.add(context) for context in contexts]
        if len(tree.tokens) > start:
            assert not start or self._cache is not None
            visible = tree.visible(start).to(model.device)
            # Additive, because eager attention would silently add a boolean mask as 0 and 1.
            mask = torch.where(visible, 0.0, torch.finfo(model.dtype).min).to(model.dtype)
            output = model.base_model(
                input_ids=torch.tensor([tree.tokens[start:]], device=model.device),
                position_ids=visible.sum(dim=1)[None] - 1,
                attention_mask=mask[None, None],
                cache=self._cache,
                use_cache=self._cache is not None,
            )
            self._hidden.append(output.last_hidden_state[0])
        return torch.cat(self._hidden)[ends]


class PlainReader(Reader):
    """The same answers from the model's ordinary forward pass, with a sequence for each leaf of the tree."""

    _states: Tensor | None = None

    def logits(self, queries: Sequence[Query]) -> Tensor:
        logits = self._read([query.context for query in queries])
        if queries[0].options is None:
            return logits
        options, real = _padded([query.options for query in queries], logits.device)
        return torch.where(real, logits.gather(1, options), IMPOSSIBLE)

    def states(self) -> Tensor:
        if self._states is None:
            self._read([])
        assert self._states is not None
        return self._states

    def _read(self, contexts: Sequence[Tokens]) -> Tensor:
        contexts, prompts = [*self.prompts, *contexts], len(self.prompts)
        leaves: list[Tokens] = []
        leaf_of = {}
        for context in sorted(set(contexts), reverse=True):  # a context comes right after one that it begins
            if not leaves or leaves[-1][: len(context)] != context:
                leaves.append(context)
            leaf_of[context] = len(leaves) - 1
        tokens, attended = _padded(leaves, self.model.device)
        leaf, last = tokens.new_tensor([(leaf_of[context], len(context) - 1) for context in contexts]).T
        positions, which = last.unique(return_inverse=True)
        output = self.model(
            input_ids=tokens,
            attention_mask=attended.long(),
            use_cache=False,
            logits_to_keep=positions,
            output_hidden_states=True,
        )
        self._states = output.hidden_states[-1][leaf[:prompts], last[:prompts]]
        return output.logits[leaf[prompts:], which[prompts:]].float()


@torch.no_grad()
def packing_is_exact(model: Any) -> bool:
    """Not every architecture takes a tree: some recur over positions, or rescale their logits."""
    words = torch.randint(
        model.get_input_embeddings().num_embeddings, (40,), generator=torch.Generator().manual_seed(0)
    )
    stem, left, right, options = (tuple(part.tolist()) for part in words.chunk(4))
    queries = [Query(stem + left, options), Query(stem + right[:3], options), Query(stem + right, options)]
    plain = PlainReader(model, [stem]).logits(queries)
    try:
        reader = PackedReader(model, [stem])
        packed = torch.cat([reader.logits(queries[:2]), reader.logits(queries[2:])])
    except (RuntimeError, ValueError, TypeError, AttributeError):  # it has no place for the mask or the cache
        return False
    tolerance = 1e-3 if model.dtype == torch.float32 else 5e-2
    return bool((packed - plain).abs().max() <= tolerance * plain.abs().max())


def _padded(sequences: Sequence[Any], device: torch.device) -> tuple[Tensor, Tensor]:
    """[sequences, longest], and where that is not padding."""
    longest = max(map(len, sequences))
    padded = torch.tensor([(*tokens, *[-1] * (longest - len(tokens))) for tokens in sequences], device=device)
    return padded.clamp(min=0), padded >= 0
