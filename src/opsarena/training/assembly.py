"""Build the parts of a run from its config."""

from dataclasses import replace
from heapq import nlargest
from typing import Any

import torch
from torch import Tensor

from opsarena.algos.demonstrations import demonstrated, from_chats
from opsarena.algos.grpo import GRPO
from opsarena.algos.learner import Learner
from opsarena.algos.ppo import PPO
from opsarena.algos.progress import Progress
from opsarena.algos.schedule import Budget
from opsarena.algos.settings import GRPOSettings, LagrangianSettings, PPOSettings, SFTSettings
from opsarena.algos.sft import SFT
from opsarena.envs.adapters.vector import VectorBatch
from opsarena.envs.factory import for_a_language_model, make_curriculum, make_env, with_files_read
from opsarena.envs.limits import limits_of
from opsarena.envs.text.batch import AnyBatch, TextBatch
from opsarena.envs.text.players import user_text_player
from opsarena.errors import UsageError
from opsarena.evaluation.players import user_player
from opsarena.files import anchored
from opsarena.imports import user_object
from opsarena.policies.base import Policy, PolicySpec
from opsarena.policies.llm.samples import Samples
from opsarena.policies.players import as_player
from opsarena.policies.store import (
    build_policy,
    policy_folder,
    read_notes,
    read_policy,
    read_spec,
    require_fit,
    saved_weights,
)
from opsarena.rollouts.collector import collector_for
from opsarena.training.config import RunConfig

LONGEST_CHECKED = 1000  # of a task's prompts, by their characters, are tokenised before training


def self_contained(config: RunConfig, new: bool) -> RunConfig:
    """The config as it is saved: it means the same from any working folder. A run that goes on keeps its wording."""
    env, model, algo = with_files_read(config.env), config.model, config.algo
    if model.kind == "language":
        env, model = for_a_language_model(env) if new else env, replace(model, name=anchored(model.name))
    if isinstance(algo, SFTSettings) and (algo.run or algo.chat_file):
        algo = replace(algo, teacher=anchored(algo.teacher))
    init_from = config.init_from and anchored(config.init_from)
    return replace(config, env=env, model=model, algo=algo, init_from=init_from)


def training_env(config: RunConfig) -> AnyBatch:
    algo = config.algo
    if getattr(config.env, "vectorised", False):
        return VectorBatch(config.env, algo.envs)
    whole_episodes = isinstance(algo, GRPOSettings) and algo.groups == "episode" and algo.group_size != "all"
    return make_env(config.env, algo.envs * (int(algo.group_size) if whole_episodes else 1))


def initial_policy(config: RunConfig, env: AnyBatch, device: torch.device) -> Policy:
    algo = config.algo
    values = isinstance(algo, PPOSettings) + isinstance(algo, LagrangianSettings) * len(
        limits_of(env, algo.cost_limits)
    )
    spaces, masked = None if isinstance(env, TextBatch) else env.spaces, algo.name != "sb3_recurrent"
    spec = PolicySpec(config.model, config.env, spaces, env.agents, values, algo.temperature, masked)
    return build_policy(spec, device, config.seed)


def require_room(policy: Any, env: AnyBatch) -> None:
    """Refuse an over-long prompt now, and not when it comes up."""
    if isinstance(env, TextBatch):
        for turn in nlargest(LONGEST_CHECKED, env.openings(), key=lambda turn: len(str(turn.messages).encode())):
            policy.request(turn)


def warm_weights(policy: Policy, env: AnyBatch, init_from: str) -> dict[str, Tensor]:
    """A saved policy's actor. The critic starts afresh, as it depends on the rewards' scale and the costs."""
    source = policy_folder(init_from)
    require_fit(source, env)
    theirs, ours = read_spec(source).model, policy.spec.model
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
    elif isinstance(algo, SFTSettings):
        sources.append(algo.run)
    for source in filter(None, sources):
        uses += read_notes(policy_folder(source)).get("heuristic_used_as", [])
    return sorted(set(uses))


def sft_examples(config: RunConfig, policy: Any, env: AnyBatch) -> Samples:
    algo = config.algo
    if algo.chat_file:
        opening = next(iter(env.openings()), None) if isinstance(env, TextBatch) else None
        return from_chats(algo.chat_file, policy, opening.tools if opening else ())
    teacher: Any
    if algo.run:
        require_fit(source := policy_folder(algo.run), env)
        teacher = as_player(read_policy(source, policy.device, config.env), "greedy")
    elif algo.function:
        teacher = (
            user_text_player(user_object(algo.function)) if isinstance(env, TextBatch) else user_player(algo.function)
        )
    else:
        teacher = teachers_of(env)[algo.teacher]
    return demonstrated(collector_for(env, policy, config.seed), policy, teacher, algo.examples, algo.noise)


def teachers_of(env: AnyBatch) -> dict[str, Any]:
    return env.teachers() if isinstance(env, TextBatch) else env.baselines()


def new_progress(config: RunConfig, env: AnyBatch) -> Progress:
    budget = Budget(config.total_steps, config.max_minutes)
    curriculum = None if isinstance(config.algo, SFTSettings) else make_curriculum(config.env, env)
    return Progress(budget, curriculum, limits_of(env, config.algo.cost_limits))


def new_algorithm(config: RunConfig, policy: Policy, env: AnyBatch, progress: Progress) -> Learner:
    if isinstance(config.algo, SFTSettings):
        return SFT(config.algo, policy, sft_examples(config, policy, env), progress, config.seed)
    algorithm = GRPO if isinstance(config.algo, GRPOSettings) else PPO
    return algorithm(config.algo, policy, env, progress, config.seed)
