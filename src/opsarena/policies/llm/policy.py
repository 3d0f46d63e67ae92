"""A language model as a policy: it reads the environment's text view, and its reply is the action."""

import logging
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from opsarena.envs.factory import make_text_view
from opsarena.errors import UsageError
from opsarena.policies.base import Blueprint, Inputs, Output, Policy, Reference
from opsarena.policies.distribution import Distribution, Replies
from opsarena.policies.llm.constrained import FieldByField, WholeTrie
from opsarena.policies.llm.critic import ValueHead
from opsarena.policies.llm.free import FreeText
from opsarena.policies.llm.loading import load_model, pack_tokens
from opsarena.policies.llm.packing import PackedReader, PlainReader, Reader, common_length, packing_is_exact
from opsarena.policies.llm.prompts import Prompter, Turn
from opsarena.policies.llm.tuning import Adapters, AllWeights
from opsarena.policies.moments import Total
from opsarena.policies.settings import LanguageSettings

log = logging.getLogger(__name__)

CRITICS_FILE = "critics.safetensors"


class LanguagePolicy(Policy):
    coarse = True

    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        super().__init__(blueprint)
        assert isinstance(blueprint.model, LanguageSettings)
        self.settings = settings = blueprint.model
        layout, agents = self.layout, range(len(self.layout.agents))
        self.copies = 1 if settings.share_parameters else len(agents)
        self.memory_size = settings.history * (1 + layout.features + layout.action_size)

        view = make_text_view(blueprint.env, blueprint.spaces)
        base, self.tokenizer = load_model(settings, device, self.copies)
        self.prompters = [Prompter(self.tokenizer, view, blueprint.spaces, agent, settings) for agent in agents]
        self.decoding = self._decoding(base)
        self.exact = isinstance(self.decoding, WholeTrie)
        config = base.config.get_text_config()
        self.context = getattr(config, "max_position_embeddings", None) or np.inf
        self.window = getattr(config, "sliding_window", None) or np.inf  # a tree's mask would override it
        self.packed = packing_is_exact(base)
        if not self.packed:
            log.warning("%s cannot be packed exactly, so it takes the plain, slower path.", settings.name)

        self.tuning = Adapters(base, settings, self.copies) if settings.lora else AllWeights(base, settings)
        heads = range(self.copies if blueprint.values else 0)
        self.critics = nn.ModuleList(ValueHead(config.hidden_size, blueprint.values) for _ in heads).to(device)
        self.train()  # activation checkpointing works only in training mode

    def _decoding(self, base: Any) -> WholeTrie | FieldByField | FreeText:
        temperature = self.blueprint.temperature
        if self.settings.decoding == "free":
            if (self.settings.top_k or 0) > base.get_output_embeddings().weight.shape[0]:
                raise UsageError(f"model.top_k={self.settings.top_k} is more than the model's whole vocabulary.")
            ends = {self.tokenizer.eos_token_id, *np.ravel(base.generation_config.eos_token_id).tolist()}
            return FreeText(self.settings, temperature, self.tokenizer, ends)
        if self.layout.one_choice:
            return WholeTrie(self.layout.mask_size, temperature)
        return FieldByField(max(len(field) for each in self.prompters for field in each.grammar.words), temperature)

    def forward(self, inputs: Inputs, actions: Tensor | None = None) -> Output:
        results = []
        for rows, turns, reader in self._readers(inputs, 1 if actions is None else actions.shape[1]):
            distribution = self.decoding.follow(reader, turns, None if actions is None else actions[rows])
            results.append((rows, distribution, self._values(reader, inputs.agent[rows])))
        return self._output(inputs, *zip(*results, strict=True))

    def choose(self, inputs: Inputs, samples: int, generator: torch.Generator | None) -> tuple[Tensor, Output]:
        if isinstance(self.decoding, WholeTrie):
            return super().choose(inputs, samples, generator)
        results = []
        for rows, turns, reader in self._readers(inputs, samples):
            actions, distribution = self.decoding.choose(reader, turns, samples, generator)
            results.append((actions, rows, distribution, self._values(reader, inputs.agent[rows])))
        all_actions, all_rows, *rest = zip(*results, strict=True)
        return torch.cat(all_actions)[torch.cat(all_rows).argsort()], self._output(inputs, all_rows, *rest)

    def values(self, inputs: Inputs) -> Tensor:
        results = [(rows, self._values(reader, inputs.agent[rows])) for rows, _, reader in self._readers(inputs, 0)]
        rows, values = map(torch.cat, zip(*results, strict=True))
        return values[rows.argsort()]

    def memory_after(self, inputs: Inputs) -> Tensor:
        """The oldest turn makes way for this one, whose action `noting` fills in."""
        action = inputs.memory.new_zeros(inputs.rows, self.layout.action_size)
        turn = torch.cat([torch.ones_like(action[:, :1]), inputs.features, action], dim=1)
        return torch.cat([inputs.memory[:, turn.shape[1] :], turn], dim=1)

    def noting(self, memory: Tensor, actions: Tensor) -> Tensor:
        size = self.layout.action_size
        return torch.cat([memory[:, :-size], actions[:, :size]], dim=1) if self.memory_size else memory

    def shift_values(self, errors: Tensor) -> None:
        for critic in self.critics:
            cast(ValueHead, critic).shift(errors)

    def update_statistics(self, inputs: Inputs, total: Total) -> None:
        for critic in self.critics:
            cast(ValueHead, critic).update_statistics(total)

    def pieces(self, inputs: Inputs, samples: int) -> list[Tensor]:
        return self._packs(inputs, self.turns(inputs), samples)

    def reference(self) -> Reference:
        self.tuning.keep_original()

        @torch.no_grad()
        def original(inputs: Inputs, actions: Tensor) -> Distribution | Replies:
            readers = self._readers(inputs, actions.shape[1], original=True)
            results = [(rows, self.decoding.follow(reader, turns, actions[rows])) for rows, turns, reader in readers]
            rows, parts = zip(*results, strict=True)
            return type(parts[0]).join(parts, torch.cat(rows).argsort())

        return original

    def turns(self, inputs: Inputs) -> list[Turn]:
        columns = (column.cpu().numpy() for column in (inputs.agent, inputs.features, inputs.mask, inputs.memory))
        return [self.prompters[agent].turn(*seen) for agent, *seen in zip(*columns, strict=True)]

    def situations(self, inputs: Inputs) -> list[Hashable]:
        return [(turn.grammar, turn.prompt, *turn.legal) for turn in self.turns(inputs)]

    def transcript(self, inputs: Inputs, actions: Tensor) -> list[tuple[str, str]]:
        """Each row's prompt as the model reads it, and its reply. `actions` is [rows, width]."""
        free = self.decoding if isinstance(self.decoding, FreeText) else None
        return [
            (self.tokenizer.decode(turn.prompt), free.text(action) if free else turn.grammar.text(action.numpy()))
            for turn, action in zip(self.turns(inputs), actions.cpu(), strict=True)
        ]

    def _packs(self, inputs: Inputs, turns: list[Turn], samples: int) -> list[Tensor]:
        """The rows in packs of a capped size, each of which has one adapter. Like prompts go together."""
        agents, cap = inputs.agent.tolist(), pack_tokens(self.settings, self.device)
        packs: list[list[int]] = []
        size = 0
        for row in sorted(range(len(turns)), key=lambda row: (agents[row], turns[row].prompt)):
            turn, branches = turns[row], self.decoding.branches(turns[row], samples)
            tokens = sum(branches) + len(turn.prompt) * (1 if self.packed else max(1, len(branches)))
            last = packs[-1][-1] if packs else row
            shared = common_length(turns[last].prompt, turn.prompt) * self.packed
            if packs and (agents[last] == agents[row] or self.copies == 1) and size + tokens - shared <= cap:
                packs[-1].append(row)
                size += tokens - shared
            else:
                packs.append([row])
                size = tokens
        return [inputs.agent.new_tensor(pack) for pack in packs]

    def _readers(
        self, inputs: Inputs, samples: int, original: bool = False
    ) -> Iterator[tuple[Tensor, list[Turn], Reader]]:
        """A reader for each pack. Finish with one before taking the next, which may switch the adapter."""
        all_turns = self.turns(inputs)
        for rows in self._packs(inputs, all_turns, samples):
            turns = [all_turns[row] for row in rows.tolist()]
            longest = max(len(turn.prompt) + self.decoding.longest(turn) for turn in turns)
            self.require_room(longest)
            model = self.tuning.original() if original else self.tuning.tuned(int(inputs.agent[rows[0]]) % self.copies)
            reader = PackedReader if self.packed and longest <= self.window else PlainReader
            yield rows, turns, reader(model, [turn.prompt for turn in turns])

    def require_room(self, tokens: int) -> None:
        if tokens > self.context:
            raise UsageError(
                f"A prompt and its reply take up to {tokens} tokens, and {self.settings.name} reads at most "
                f"{self.context}. Shorten them, or choose a model with a longer context."
            )

    def _values(self, reader: Reader, agents: Tensor) -> Tensor:
        if not self.critics:
            return torch.zeros(len(agents), 0, device=agents.device)
        return self.critics[int(agents[0]) % self.copies](reader.states())

    def _output(self, inputs: Inputs, rows: Any, distributions: Any, values: Any) -> Output:
        """The packs' results, in the order of `inputs` again."""
        order = torch.cat(rows).argsort()
        memory = self.memory_after(inputs) if self.memory_size else inputs.memory
        return Output(type(distributions[0]).join(distributions, order), torch.cat(values)[order], memory)

    def weights(self) -> dict[str, Tensor]:
        return self.tuning.weights() | self.critics.state_dict(prefix="critics.")

    def write_weights(self, folder: Path) -> None:
        self.tuning.write(folder)
        if self.critics:
            save_file(self.critics.state_dict(prefix="critics."), folder / CRITICS_FILE)

    def read_weights(self, folder: Path) -> dict[str, Tensor]:
        critics = folder / CRITICS_FILE
        return self.tuning.read(folder) | (load_file(critics) if critics.exists() else {})
