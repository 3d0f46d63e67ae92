"""GRPO's groups: several answers to one situation, each with the return that it earned."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opsarena.algos.settings import GRPOSettings
from opsarena.envs.baselines import baselines_of
from opsarena.policies.base import Inputs
from opsarena.policies.distribution import Distribution, Replies
from opsarena.rollouts.arena import Arena
from opsarena.rollouts.rollout import collect
from opsarena.types import Floats, Ints


class Groups(NamedTuple):
    """Decisions, and the groups that judge them. Row `i`'s actions earned `returns.flatten()[members[i]]`."""

    inputs: Inputs
    actions: Tensor  # [rows, samples, width]
    log_probs: Tensor  # [rows, samples, tokens]
    members: Tensor  # [rows, samples]
    returns: Tensor  # [groups, group size]
    weights: Tensor  # [groups, group size]; each group's sum to one
    graph: Distribution | Replies | None = None  # the rollout's own forward pass, if it was kept for the update


def episode_groups(arena: Arena, size: int) -> Groups:
    """Play each seed `size` times. All of an agent's decisions in an episode share its return."""
    arena.restart(repeats=size)
    rollout = collect(arena, steps=None)
    device, agents = rollout.actions.device, arena.actor.agents
    lanes = torch.arange(arena.env.size * agents, device=device)
    grouped = lanes.view(-1, size, agents).transpose(1, 2).reshape(-1, size)
    returns = torch.from_numpy(rollout.rewards[..., 0].sum(axis=0)).to(device)[grouped]
    members = grouped.flatten().argsort()[torch.from_numpy(rollout.at[1]).to(device), None]
    weights = torch.full_like(returns, 1 / size)
    return Groups(rollout.inputs, rollout.actions, rollout.log_probs, members, returns, weights)


def branch_groups(arena: Arena, settings: GRPOSettings) -> Groups:
    """At each state, try a group of actions in forks; then move on with a sample that ignores their returns."""
    steps, graph, actor = [], None, arena.actor
    every = settings.group_size == "all"
    for _ in range(settings.rollout_steps):
        arena.restart()
        observation = arena.env.observe()
        keep_graph = _one_pass_will_do(arena, settings)
        with torch.set_grad_enabled(keep_graph):
            inputs, actions, output = actor.think(observation, 1 if every else int(settings.group_size))
        graph = output.distribution if keep_graph else None
        played = actor.played(actions, observation.active)
        with torch.no_grad():
            weights = actions.new_full(actions.shape[:2], 1 / actions.shape[1])
            tried = weights > 0
            if every:
                actions = torch.arange(inputs.mask.shape[1]).to(actions).expand_as(inputs.mask)[..., None]
                weights, tried = output.distribution.log_prob(actions)[..., 0].exp(), inputs.mask
            returns = torch.zeros_like(weights)
            lanes = np.flatnonzero(observation.active)[tried.nonzero()[:, 0].cpu().numpy()]
            returns[tried] = torch.from_numpy(_score(arena, settings, played, lanes, actions[tried])).to(returns)
            steps.append((inputs, actions, output.distribution.log_prob(actions), returns, weights))
        arena.step(played)
    all_inputs, *columns = zip(*steps, strict=True)
    actions, log_probs, returns, weights = map(torch.cat, columns)
    members = torch.arange(returns.numel(), device=returns.device).view_as(returns)
    return Groups(Inputs.join(all_inputs), actions, log_probs, members, returns, weights, graph)


def _one_pass_will_do(arena: Arena, settings: GRPOSettings) -> bool:
    """With a single update on a single piece, the forward pass that chose the actions can serve the loss too."""
    policy, observation = arena.actor.policy, arena.env.observe()
    if not (policy.exact and settings.rollout_steps == settings.epochs == settings.minibatches == 1):
        return False
    return len(policy.pieces(arena.actor.inputs(observation, observation.active), 1)) == 1


def _score(arena: Arena, settings: GRPOSettings, played: Floats, lanes: Ints, actions: Tensor) -> Floats:
    """Each lane's discounted return if it plays its one of `actions`, while the other agents keep `played`."""
    envs, agents = np.divmod(lanes, arena.actor.agents)
    own = np.arange(len(lanes)), agents
    fork = arena.env.fork(envs)
    if settings.continuation == "policy":
        rule = arena.actor.fork(envs)
        forked = own[0] * rule.agents + agents
        rule.remember(forked, rule.memory[forked], actions)
    else:
        rule = baselines_of(fork)[settings.continuation](fork, arena.rng)  # type: ignore[assignment]
    first = played[envs]
    first[own] = actions[:, : played.shape[-1]].cpu().numpy()
    returns = np.zeros(len(lanes))
    for step in range(settings.horizon):
        observation = fork.observe()
        running = int(observation.active.any(axis=1).sum())
        if not running:
            break
        returns += settings.gamma**step * arena.rewards(fork.step(rule(observation) if step else first))[own]
        arena.fork_steps += running
    return returns
