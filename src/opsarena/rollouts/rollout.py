"""Collect decisions by playing, and deal them into minibatches."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opsarena.policies.actor import Actor, Recording, spread
from opsarena.policies.base import Inputs
from opsarena.policies.network import NetworkPolicy
from opsarena.policies.reflex import Reflex
from opsarena.rollouts.arena import Arena
from opsarena.types import Bools, Floats, Ints, Observation, Step


class Rollout(NamedTuple):
    """The decisions as rows, and what followed as [steps, lanes, ...]; see `generalised_advantages`."""

    inputs: Inputs
    actions: Tensor  # [rows, 1, width]
    log_probs: Tensor  # [rows, 1, tokens]
    at: tuple[Ints, Ints]  # each row's step and lane
    rewards: Floats  # the streams are the reward and then the costs that were asked for
    values: Floats
    acted: Bools
    done: Bools
    bootstraps: Floats


@torch.no_grad()
def collect(arena: Arena, steps: int | None, costs: Sequence[str] = ()) -> Rollout:
    """Play for `steps`, restarting episodes as they end; with None, play the running episodes out."""
    env, actor, policy = arena.env, arena.actor, arena.actor.policy
    quick = isinstance(policy, NetworkPolicy) and not policy.recurrent
    player = Reflex(policy, env.observe(), arena.rng) if quick else Recording(actor)  # type: ignore[arg-type]
    outcomes, bootstraps = [], {}
    for number in count() if steps is None else range(steps):
        observation = env.observe()
        if not np.count_nonzero(observation.active):
            break
        step = arena.step(player(observation))
        outcomes.append((step, observation.active))
        if np.count_nonzero(step.truncated):
            bootstraps[number] = _values(actor, env.observe(), step.truncated)
        if steps is not None and np.count_nonzero(step.done):
            arena.restart()

    last = env.observe()
    inputs, actions, log_probs, values = player.decisions()
    played, acted = zip(*outcomes, strict=True)
    seen = spread(values, np.stack(acted))
    nothing = np.zeros_like(seen[0])
    rollout = Rollout(
        inputs=inputs,
        actions=actions,
        log_probs=log_probs,
        at=np.nonzero(_by_lane(acted)),  # type: ignore[arg-type]
        rewards=_streams(arena, played, costs),
        values=_by_lane([*seen, _values(actor, last, last.active)]),
        acted=_by_lane([*acted, last.active]),
        done=np.repeat([step.done for step in played], actor.agents, axis=1),
        bootstraps=_by_lane([bootstraps.get(number, nothing) for number in range(len(seen))]),
    )
    return _in_sequences(rollout) if policy.recurrent else rollout


def minibatches(inputs: Inputs, count: int, generator: torch.Generator) -> list[Tensor]:
    """The rows of each of `count` random minibatches. Sequences stay whole, so one may be empty."""
    sequence = inputs.first.cpu().numpy().cumsum() - 1
    dealt = (torch.randperm(int(inputs.first.sum()), generator=generator).numpy() % count)[sequence]
    return [torch.from_numpy(np.flatnonzero(dealt == hand)).to(inputs.first.device) for hand in range(count)]


def _streams(arena: Arena, steps: Sequence[Step], costs: Sequence[str]) -> Floats:
    """[steps, lanes, streams]. Each agent answers for the whole team's costs."""
    streams = np.zeros((len(steps), *steps[0].illegal.shape, 1 + len(costs)), dtype=np.float32)
    for paid, step in zip(streams, steps, strict=True):
        paid[..., 0] = arena.rewards(step)
        for stream, name in enumerate(costs, start=1):
            if name in step.costs:
                paid[..., stream] = step.costs[name][:, None]
    return streams.reshape(len(steps), -1, 1 + len(costs))


def _values(actor: Actor, observation: Observation, who: Bools) -> Floats:
    """The critic's values for `who`, and zero for the rest. Memory is not moved on."""
    heads = actor.policy.blueprint.values
    if not (heads and who.any()):
        return np.zeros((*who.shape, heads), dtype=np.float32)
    return spread(actor.policy.values(actor.inputs(observation, who)), who)


def _by_lane(steps: Sequence[np.ndarray]) -> np.ndarray:
    """From a list of [envs, agents, ...] to [steps, lanes, ...]."""
    envs, agents, *rest = steps[0].shape
    return np.stack(steps).reshape(len(steps), envs * agents, *rest)


def _in_sequences(rollout: Rollout) -> Rollout:
    """Put each lane's rows together, and mark where an episode, or the rollout, begins."""
    order = np.argsort(rollout.at[1], kind="stable")
    steps, lanes = (index[order] for index in rollout.at)
    episodes = (rollout.done.cumsum(axis=0) - rollout.done)[steps, lanes]
    first = np.r_[True, (np.diff(lanes) != 0) | (np.diff(episodes) != 0)]
    rows = torch.from_numpy(order).to(rollout.actions.device)
    return rollout._replace(
        inputs=rollout.inputs.take(rows)._replace(first=torch.from_numpy(first).to(rows.device)),
        actions=rollout.actions[rows],
        log_probs=rollout.log_probs[rows],
        at=(steps, lanes),
    )
