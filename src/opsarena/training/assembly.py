"""Build the parts of a run from its config."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opsarena.algos.algorithm import Algorithm
from opsarena.algos.demonstrations import Example, demonstrated, from_chats
from opsarena.algos.grpo import GRPO
from opsarena.algos.ppo import PPO
from opsarena.algos.progress import Progress
from opsarena.algos.schedule import Budget
from opsarena.algos.settings import GRPOSettings, LagrangianSettings, PPOSettings, SFTSettings
from opsarena.envs.adapters.vector import VectorBatch
from opsarena.envs.batch import BatchEnv
from opsarena.envs.factory import make_curriculum, make_env, with_files_read
from opsarena.envs.limits import limits_of
from opsarena.errors import UsageError
from opsarena.files import anchored
from opsarena.policies.actor import as_player
from opsarena.policies.base import Blueprint, Policy
from opsarena.policies.store import (
    build_policy,
    policy_folder,
    read_blueprint,
    read_notes,
    read_policy,
    require_fit,
    saved_weights,
)
from opsarena.training.config import RunConfig


def self_contained(config: RunConfig) -> RunConfig:
    """The config as it is saved: it means the same from any working folder."""
    model, algo = config.model, config.algo
    if model.kind == "language":
        model = replace(model, name=anchored(model.name))
    if isinstance(algo, SFTSettings) and algo.teacher != "heuristic":
        algo = replace(algo, teacher=anchored(algo.teacher))
    init_from = config.init_from and anchored(config.init_from)
    return replace(config, env=with_files_read(config.env), model=model, algo=algo, init_from=init_from)


def training_env(config: RunConfig) -> BatchEnv:
    algo = config.algo
    if getattr(config.env, "vectorised", False):
        return VectorBatch(config.env, algo.envs)
    whole_episodes = isinstance(algo, GRPOSettings) and algo.groups == "episode" and algo.group_size != "all"
    return make_env(config.env, algo.envs * (int(algo.group_size) if whole_episodes else 1))


def initial_policy(config: RunConfig, env: BatchEnv, device: torch.device) -> Policy:
    algo = config.algo
    values = isinstance(algo, PPOSettings) + isinstance(algo, LagrangianSettings) * len(
        limits_of(env, algo.cost_limits)
    )
    blueprint = Blueprint(config.model, config.env, env.spaces, values, algo.temperature, algo.name != "sb3_recurrent")
    return build_policy(blueprint, device, config.seed)


def warm_weights(policy: Policy, init_from: str) -> dict[str, Tensor]:
    """A saved policy's actor. The critic starts afresh, as it depends on the rewards' scale and the costs."""
    source = policy_folder(init_from)
    require_fit(source, policy.blueprint.spaces)
    theirs, ours = read_blueprint(source).model, policy.blueprint.model
    problem = UsageError(
        f"init_from={source} holds another model than this run's. Choose the same model as in its policy.json."
    )
    if any(
        getattr(theirs, key, None) != getattr(ours, key, None)
        for key in ("kind", "name", "activation", "lora", "share_parameters")
    ):
        raise problem
    critic = {name: weight for name, weight in policy.weights().items() if name.startswith("critics.")}
    actor = {name: weight for name, weight in saved_weights(policy, source).items() if not name.startswith("critics.")}
    if policy.misfit(actor | critic):
        raise problem
    return actor | critic


def heuristic_uses(config: RunConfig) -> list[str]:
    """How a run leans on the heuristic, itself or through the runs that it learns from."""
    algo, uses, sources = config.algo, [], [config.init_from]
    if isinstance(algo, GRPOSettings) and (algo.groups, algo.continuation) == ("branch", "heuristic"):
        uses.append("continuation")
    if isinstance(algo, SFTSettings) and algo.teacher == "heuristic":
        uses.append("teacher")
    elif isinstance(algo, SFTSettings) and not algo.chat_file:
        sources.append(algo.teacher)
    for source in filter(None, sources):
        uses += read_notes(policy_folder(source)).get("heuristic_used_as", [])
    return sorted(set(uses))


def sft_examples(config: RunConfig, policy: Any, env: BatchEnv) -> list[Example]:
    algo = config.algo
    if algo.chat_file:
        return from_chats(algo.chat_file, policy)
    if algo.teacher == "heuristic":
        teacher = env.baselines()["heuristic"]
    else:
        source = policy_folder(algo.teacher)
        require_fit(source, env.spaces)
        teacher = as_player(read_policy(source, policy.device, config.env), "greedy")
    return demonstrated(env, policy, teacher, algo.examples, algo.noise, config.seed)


def new_progress(config: RunConfig, env: BatchEnv) -> Progress:
    budget = Budget(config.total_steps, config.max_minutes)
    curriculum = None if isinstance(config.algo, SFTSettings) else make_curriculum(config.env, env)
    return Progress(budget, curriculum, limits_of(env, config.algo.cost_limits))


def new_algorithm(config: RunConfig, policy: Policy, env: BatchEnv, progress: Progress) -> Algorithm:
    algorithm = GRPO if isinstance(config.algo, GRPOSettings) else PPO
    return algorithm(config.algo, policy, env, progress, config.seed)
