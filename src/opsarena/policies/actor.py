"""A policy acting in a batch of environments, with each agent's memory."""

from collections.abc import Hashable
from copy import copy
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from opsarena.envs.batch import BatchEnv, Player
from opsarena.policies.base import Inputs, Output, Policy
from opsarena.types import Bools, Floats, Ints, Observation, Rule


class Actor:
    """A lane is one agent's place in one environment: `env * agents + agent`."""

    def __init__(self, policy: Policy, envs: int, generator: torch.Generator, greedy: bool = False) -> None:
        self.policy = policy
        self.generator = generator
        self.greedy = greedy
        self.agents = len(policy.layout.agents)
        self.memory = torch.zeros(envs * self.agents, policy.memory_size, device=policy.device)

    def inputs(self, observation: Observation, who: Bools) -> Inputs:
        """A row for each lane that is set in `who` [envs, agents]."""
        device = self.memory.device
        envs, agents = np.nonzero(who)
        features, mask = (array.reshape(who.size, array.shape[-1]) for array in observation[:2])
        memory = self.memory
        if len(envs) < who.size:
            lanes = np.flatnonzero(who)
            features, mask, memory = features[lanes], mask[lanes], memory[lanes]
        team = observation.features.reshape(len(who), -1)[envs] if self.policy.sees_team else features[:, :0]
        return Inputs(
            features=torch.from_numpy(features).to(device),
            mask=torch.from_numpy(mask).to(device),
            agent=torch.from_numpy(agents.copy()).to(device),
            team=torch.from_numpy(team).to(device),
            memory=memory,
            first=torch.ones(len(envs), dtype=torch.bool, device=device),
        )

    def think(self, observation: Observation, samples: int = 1) -> tuple[Inputs, Tensor, Output]:
        """Choose for the active agents, and move their memory on as if each played its first sample."""
        inputs = self.inputs(observation, observation.active)
        actions, output = self.policy.choose(inputs, samples, None if self.greedy else self.generator)
        if self.policy.memory_size:
            self.remember(np.flatnonzero(observation.active), output.memory.detach(), actions[:, 0])
        return inputs, actions, output

    def played(self, actions: Tensor, active: Bools) -> Floats:
        """The first samples of `think`, as the environment takes them."""
        return spread(actions[:, 0, : self.policy.layout.action_size], active)

    @torch.no_grad()
    def __call__(self, observation: Observation) -> Floats:
        if not observation.active.any():
            return spread(torch.zeros(0, self.policy.layout.action_size), observation.active)
        return self.played(self.think(observation)[1], observation.active)

    def remember(self, lanes: Ints, memory: Tensor, actions: Tensor) -> None:
        """Give `lanes` the `memory` of having played `actions`."""
        self._store(lanes, self.policy.noting(memory, actions.to(memory.device)))

    def forget(self, envs: Ints) -> None:
        if self.policy.memory_size:
            self._store(self._lanes(envs), self.memory.new_zeros(()))

    def fork(self, envs: Ints) -> Self:
        fork = copy(self)
        fork.memory = self.memory[self._lanes(envs)]
        return fork

    def _lanes(self, envs: Ints) -> Ints:
        return (envs[:, None] * self.agents + np.arange(self.agents)).ravel()

    def _store(self, lanes: Ints, memory: Tensor) -> None:
        """Not in place: rollouts keep the old memory."""
        self.memory = self.memory.index_put((torch.from_numpy(lanes).to(self.memory.device),), memory)


class Decisions(NamedTuple):
    """A row for each decision of a rollout, step by step."""

    inputs: Inputs
    actions: Tensor  # [rows, 1, width]
    log_probs: Tensor  # [rows, 1, tokens]
    values: Tensor  # [rows, values]


class Recording:
    """An actor that keeps its decisions."""

    def __init__(self, actor: Actor) -> None:
        self.actor = actor
        self.steps: list[Decisions] = []

    def __call__(self, observation: Observation) -> Floats:
        inputs, actions, output = self.actor.think(observation)
        self.steps.append(Decisions(inputs, actions, output.distribution.log_prob(actions), output.values))
        return self.actor.played(actions, observation.active)

    def decisions(self) -> Decisions:
        inputs, *columns = zip(*self.steps, strict=True)
        return Decisions(Inputs.join(inputs), *map(torch.cat, columns))


class Recalling:
    """A greedy actor without memory, which works each distinct situation out once.

    A text view's coarse words make many states read alike, and a language model is slow to read one.
    """

    def __init__(self, actor: Actor) -> None:
        self.actor = actor
        self._known: dict[Hashable, Tensor] = {}

    @torch.no_grad()
    def __call__(self, observation: Observation) -> Floats:
        if not observation.active.any():
            return self.actor(observation)
        policy, inputs = self.actor.policy, self.actor.inputs(observation, observation.active)
        situations = policy.situations(inputs)
        if new := {situation: row for row, situation in enumerate(situations) if situation not in self._known}:
            actions, _ = policy.choose(inputs.take(inputs.agent.new_tensor(list(new.values()))), 1, None)
            self._known |= zip(new, actions[..., : policy.layout.action_size].clone(), strict=True)
        return self.actor.played(torch.stack([self._known[each] for each in situations]), observation.active)


def spread(rows: Tensor, active: Bools) -> Floats:
    """From [rows, columns], for the active agents, to [envs, agents, columns]."""
    if len(rows) == active.size:
        return rows.cpu().numpy().reshape(*active.shape, rows.shape[-1]).copy()
    columns = np.zeros((*active.shape, rows.shape[-1]), dtype=np.float32)
    columns[active] = rows.cpu().numpy()
    return columns


def actor_for(policy: Policy, mode: str, env: BatchEnv, rng: np.random.Generator) -> Actor:
    return Actor(policy, env.size, torch.Generator().manual_seed(int(rng.integers(2**63))), greedy=mode == "greedy")


def as_player(policy: Policy, mode: str) -> Player:
    def player(env: BatchEnv, rng: np.random.Generator) -> Rule:
        actor = actor_for(policy, mode, env, rng)
        return Recalling(actor) if actor.greedy and policy.coarse and not policy.memory_size else actor

    return player
