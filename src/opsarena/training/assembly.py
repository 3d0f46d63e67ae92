"""Build the parts of a run from its config."""

from dataclasses import replace
from pathlib import Path

import torch

from opsarena.algos.algorithm import Algorithm
from opsarena.algos.grpo import GRPO
from opsarena.algos.ppo import PPO
from opsarena.algos.progress import Progress
from opsarena.algos.schedule import Budget
from opsarena.algos.settings import GRPOSettings, LagrangianSettings
from opsarena.envs.batch import BatchEnv
from opsarena.envs.factory import make_curriculum, make_env
from opsarena.envs.limits import limits_of
from opsarena.errors import UsageError
from opsarena.policies.base import Blueprint, Policy
from opsarena.policies.store import build_policy, policy_folder, read_blueprint, require_fit
from opsarena.training.config import RunConfig


def training_env(config: RunConfig) -> BatchEnv:
    algo = config.algo
    whole_episodes = isinstance(algo, GRPOSettings) and algo.groups == "episode" and algo.group_size != "all"
    return make_env(config.env, algo.envs * (int(algo.group_size) if whole_episodes else 1))


def initial_policy(config: RunConfig, env: BatchEnv, device: torch.device) -> Policy:
    algo = config.algo
    blueprint = Blueprint(config.model, config.env, env.spaces, values=1, masked=algo.name != "sb3_recurrent")
    if isinstance(algo, GRPOSettings):
        blueprint = replace(blueprint, values=0, temperature=algo.temperature)
    elif isinstance(algo, LagrangianSettings):
        blueprint = replace(blueprint, values=1 + len(limits_of(env, algo.cost_limits)))
    if config.init_from is None:
        return build_policy(blueprint, device, config.seed)
    source = policy_folder(Path(config.init_from).expanduser())
    require_fit(source, env.spaces)
    policy = build_policy(blueprint, device, config.seed)
    _take_over(policy, source)
    return policy


def _take_over(policy: Policy, source: Path) -> None:
    """Copy a saved policy's actor. The critic starts afresh, as it depends on the rewards' scale and the costs."""
    theirs, ours = read_blueprint(source).model, policy.blueprint.model
    problem = UsageError(
        f"init_from={source} holds another model than this run's. Choose the same model as in its policy.json."
    )
    if any(getattr(theirs, key, None) != getattr(ours, key, None) for key in ("kind", "name", "activation", "lora")):
        raise problem
    critic = {name: weight for name, weight in policy.weights().items() if name.startswith("critics.")}
    actor = {name: weight for name, weight in policy.read_weights(source).items() if not name.startswith("critics.")}
    try:
        policy.load_weights(actor | critic)
    except ValueError as error:
        raise problem from error


def new_progress(config: RunConfig, env: BatchEnv) -> Progress:
    budget = Budget(config.total_steps, config.max_minutes)
    return Progress(budget, make_curriculum(config.env, env), limits_of(env, config.algo.cost_limits))


def new_algorithm(config: RunConfig, policy: Policy, env: BatchEnv, progress: Progress) -> Algorithm:
    algorithm = GRPO if isinstance(config.algo, GRPOSettings) else PPO
    return algorithm(config.algo, policy, env, progress, config.seed)
