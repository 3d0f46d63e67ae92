"""A language model whose replies are confined to the legal ones, which gives their exact distribution."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from opsarena.envs.factory import make_text_view
from opsarena.errors import UsageError
from opsarena.policies.base import Blueprint, Inputs, Output, Policy
from opsarena.policies.distribution import IMPOSSIBLE, Distribution
from opsarena.policies.llm.grammar import Fork, Grammar, Tokens
from opsarena.policies.llm.loading import load_model
from opsarena.policies.llm.packing import Query, TokenTree, packed_logits, packing_is_exact, plain_logits
from opsarena.policies.settings import LanguageSettings

log = logging.getLogger(__name__)


class Turn(NamedTuple):
    prompt: Tokens
    forks: list[Fork]

    @property
    def queries(self) -> list[Query]:
        return [Query(self.prompt + fork.prefix, fork.options) for fork in self.forks]


class LanguagePolicy(Policy):
    """A reply's probability is the product, over the forks on its way, of a softmax over the legal tokens."""

    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        super().__init__(blueprint)
        assert isinstance(blueprint.model, LanguageSettings)
        self.settings = blueprint.model
        self.normaliser = None
        view = make_text_view(blueprint.env, blueprint.spaces)
        self.model, self.tokenizer = load_model(self.settings, device)
        self.grammars = [Grammar(self.tokenizer, view, agent) for agent in range(len(self.layout.agents))]
        config = self.model.config.get_text_config()
        self.context = getattr(config, "max_position_embeddings", None) or np.inf
        self.window = getattr(config, "sliding_window", None) or np.inf  # a tree's mask would override it
        self.packed = packing_is_exact(self.model.get_base_model())
        if not self.packed:
            log.warning("%s cannot be packed exactly, so it takes the plain, slower path.", self.settings.name)

    def forward(self, inputs: Inputs) -> Output:
        turns = self._turns(inputs)
        log_probs = torch.cat([self._log_probs(turns[piece]) for piece in self._split(turns)])
        nothing = log_probs[:, :0]
        distribution = Distribution([torch.where(inputs.mask, log_probs, IMPOSSIBLE)], nothing, nothing)
        return Output(distribution, values=nothing, memory=nothing)

    def pieces(self, inputs: Inputs) -> list[slice]:
        return self._split(self._turns(inputs))

    def _turns(self, inputs: Inputs) -> list[Turn]:
        turns = []
        for features, mask, agent in zip(*(column.cpu().numpy() for column in inputs[:3]), strict=True):
            grammar = self.grammars[agent]
            turns.append(Turn(grammar.prompt(features), grammar.forks(tuple(np.flatnonzero(mask).tolist()))))
        return turns

    def _split(self, turns: list[Turn]) -> list[slice]:
        """Attention is quadratic in the size of a pack, so packs are capped."""
        starts, tree, unpacked = [0], TokenTree(), 0
        for row, turn in enumerate(turns):
            contexts = [query.context for query in turn.queries]
            for context in contexts:
                tree.add(context)
            unpacked += sum(map(len, contexts))
            if (len(tree) if self.packed else unpacked) > self.settings.pack_tokens and row > starts[-1]:
                starts.append(row)
                tree, unpacked = TokenTree(), sum(map(len, contexts))
                for context in contexts:
                    tree.add(context)
        return list(map(slice, starts, [*starts[1:], len(turns)]))

    def _log_probs(self, turns: list[Turn]) -> Tensor:
        """[turns, choices]. A reply with no rival has probability one, and costs nothing."""
        log_probs = torch.zeros(len(turns), self.layout.mask_size, device=self.device)
        forks = [(row, fork) for row, turn in enumerate(turns) for fork in turn.forks]
        if not forks:
            return log_probs
        token_log_probs = self._logits([query for turn in turns for query in turn.queries])
        token_log_probs = (token_log_probs / self.blueprint.temperature).log_softmax(dim=1)
        steps = [
            (row, choice, query, option)
            for query, (row, fork) in enumerate(forks)
            for option, choices in enumerate(fork.choices)
            for choice in choices
        ]
        row, choice, query, option = torch.tensor(steps, device=self.device).T
        return log_probs.index_put((row, choice), token_log_probs[query, option], accumulate=True)

    def _logits(self, queries: list[Query]) -> Tensor:
        longest = max(len(query.context) for query in queries)
        if longest > self.context:
            raise UsageError(
                f"A prompt takes {longest} tokens, and {self.settings.name} reads at most {self.context}. "
                "Choose a smaller task or a model with a longer context."
            )
        logits = packed_logits if self.packed and longest <= self.window else plain_logits
        return logits(self.model.get_base_model(), queries)

    def transcript(self, features: np.ndarray, agent: int, choice: int) -> tuple[str, str]:
        """The prompt as the model reads it, and the reply."""
        grammar = self.grammars[agent]
        return self.tokenizer.decode(grammar.prompt(features)), grammar.replies[choice]

    def reference(self) -> Callable[[Inputs], Distribution]:
        @torch.no_grad()
        def base(inputs: Inputs) -> Distribution:
            with self.model.disable_adapter():
                return self(inputs).distribution

        return base

    def weights(self) -> dict[str, Tensor]:
        """The adapters, under the names that PEFT saves them by."""
        named = self.model.named_parameters()
        return {name.replace(".default.", "."): weight.detach() for name, weight in named if ".lora_" in name}

    def write_weights(self, folder: Path) -> None:
        self.model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's empty model card

    def read_weights(self, folder: Path) -> dict[str, Tensor]:
        return load_file(folder / "adapter_model.safetensors")
