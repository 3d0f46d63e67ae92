"""A language model as a policy. It meets only messages and tokens, whatever the environment."""

import logging
from functools import lru_cache, partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from opsarena.envs.text.types import Choices, Turn
from opsarena.errors import UsageError
from opsarena.policies.base import Policy, PolicySpec, Scores, Terms
from opsarena.policies.llm.chat import Chat
from opsarena.policies.llm.critic import ValueHead
from opsarena.policies.llm.guides import Guides
from opsarena.policies.llm.learner import Pack, packs
from opsarena.policies.llm.listed import Trie
from opsarena.policies.llm.loading import load_model
from opsarena.policies.llm.memory import cache_tokens, pack_tokens
from opsarena.policies.llm.readers import TreeReader, choose_reader
from opsarena.policies.llm.samples import Request, Samples
from opsarena.policies.llm.tuning import Adapters, AllWeights
from opsarena.policies.moments import Total
from opsarena.policies.settings import LanguageSettings

log = logging.getLogger(__name__)

CRITICS_FILE = "critics.safetensors"


class LanguagePolicy(Policy[Samples]):
    def __init__(self, spec: PolicySpec, device: torch.device) -> None:
        super().__init__(spec)
        assert isinstance(spec.model, LanguageSettings)
        self.settings = settings = spec.model
        self.remembers = settings.history > 0
        self.copies = 1 if settings.share_parameters else len(spec.agents)

        base, self.tokenizer = load_model(settings, device, self.copies, spec.writes)
        config, vocabulary = base.config.get_text_config(), base.get_output_embeddings().out_features
        if (settings.top_k or 0) > vocabulary:
            raise UsageError(f"model.top_k={settings.top_k} is more than the model's whole vocabulary.")
        ends = [end for end in np.ravel(base.generation_config.eos_token_id).tolist() if end is not None]
        self.chat = Chat(self.tokenizer, settings.reasoning, ends)
        self.guides = Guides(self.tokenizer, vocabulary, self.chat.end)
        self.trie = lru_cache(maxsize=1024)(partial(Trie, encode=self.chat.encode, end=self.chat.end))
        self.context = getattr(config, "max_position_embeddings", None) or np.inf
        self.pack_tokens = pack_tokens(settings, device)
        self.cache_tokens = cache_tokens(settings, base.config, base.dtype, device)
        self.reader = choose_reader(base)
        if self.reader is not TreeReader:
            log.warning("%s cannot be packed exactly, so it takes the plain, slower path.", settings.name)

        self.tuning = Adapters(base, settings, self.copies) if settings.lora else AllWeights(base, settings)
        heads = range(self.copies if spec.values else 0)
        self.critics = nn.ModuleList(ValueHead(config.hidden_size, spec.values) for _ in heads).to(device)
        self.train()  # activation checkpointing works only in training mode

    def adapter_of(self, agent: int) -> int:
        return agent % self.copies

    def request(self, turn: Turn, agent: int = 0) -> Request:
        """A prompt is never cut: one that leaves no room for its reply is refused."""
        trie = self.trie(turn.constraint.fields) if isinstance(turn.constraint, Choices) else None
        try:
            if turn.constraint and self.settings.reasoning:
                raise UsageError("A reply that is confined has no room for a thought. Set model.reasoning=false.")
            request = Request(agent, turn, tuple(self.chat.prompt(turn.messages, turn.tools)), trie)
            self.require_room(self.longest(request))
        except UsageError as error:
            raise UsageError(f"{turn.origin}: {error}" if turn.origin else str(error)) from error
        return request

    def longest(self, request: Request) -> int:
        return len(request.prompt) + (request.trie.longest if request.trie else self.settings.max_new_tokens)

    def require_room(self, tokens: int) -> None:
        if tokens > self.context:
            raise UsageError(
                f"A prompt and its reply take up to {tokens} tokens, and {self.settings.name} reads at most "
                f"{self.context}. Shorten them, lower model.max_new_tokens or env.max_turns, or choose a model with "
                "a longer context."
            )

    def values(self, states: Tensor, agent: int) -> Tensor:
        return self.critics[self.adapter_of(agent)](states) if self.critics else states[:, :0].float()

    def microbatches(self, decisions: Samples) -> list[Tensor | slice]:
        if decisions.reader:
            return [slice(None)]
        adapters = [self.adapter_of(sample.request.agent) for sample in decisions.samples]
        rows = packs(decisions.samples, adapters, self.pack_tokens, shared=self.reader is TreeReader)
        return [torch.tensor(pack, device=self.device) for pack in rows]

    def score(self, decisions: Samples, terms: Terms) -> Scores:
        [adapter] = {self.adapter_of(sample.request.agent) for sample in decisions.samples}
        reference = self.reader(lambda: self.tuning.reference(adapter)) if terms.kl else None
        reader = decisions.reader or self.reader(lambda: self.tuning.tuned(adapter))
        temperature = self.spec.temperature if terms.tempered else 1.0
        steps, states = Pack(decisions.samples, temperature, terms).score(reader, reference)
        log_probs, entropy, reference_log_probs, kl, likeliest = (column[:, None] for column in steps)
        present = torch.arange(log_probs.shape[2], device=self.device) < decisions.lengths(self.device)[..., None]
        return Scores(log_probs, entropy, self.values(states, adapter), reference_log_probs, kl, present, likeliest)

    def keep_reference(self, base: bool) -> None:
        self.tuning.keep_reference(base)

    def shift_values(self, errors: Tensor) -> None:
        for critic in self.critics:
            cast(ValueHead, critic).shift(errors)

    def update_statistics(self, decisions: Samples, total: Total) -> None:
        for critic in self.critics:
            cast(ValueHead, critic).update_statistics(total)

    def weights(self) -> dict[str, Tensor]:
        return self.tuning.weights() | self.critics.state_dict(prefix="critics.")

    def write_weights(self, folder: Path) -> None:
        self.tuning.write(folder)
        if self.settings.lora is None:
            self.tokenizer.save_pretrained(folder)
        if self.critics:
            save_file(self.critics.state_dict(prefix="critics."), folder / CRITICS_FILE)

    def read_weights(self, folder: Path) -> dict[str, Tensor]:
        critics = folder / CRITICS_FILE
        return self.tuning.read(folder) | (load_file(critics) if critics.exists() else {})
