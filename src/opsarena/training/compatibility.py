"""Refuse a combination that cannot work, before a model is loaded or a folder is made."""

from opsarena.algos.settings import GRPOSettings, LagrangianSettings, SB3Settings
from opsarena.envs.baselines import baselines_of
from opsarena.envs.batch import BatchEnv
from opsarena.envs.limits import limits_of
from opsarena.errors import UsageError
from opsarena.training.config import RunConfig


def require_compatible(config: RunConfig, env: BatchEnv) -> None:
    algo, model, layout = config.algo, config.model, env.layout
    one_choice = len(layout.choices) == 1 and not layout.low
    actions = env.spaces.codecs[0].action_space

    _refuse_if(not (config.total_steps or config.max_minutes), "Set total_steps or max_minutes.")
    if model.kind == "language":
        _refuse_if(algo.name != "grpo", f"algo={algo.name} does not train language models. Use algo=grpo.")
        _refuse_if(not one_choice, f"A language model needs a Discrete action space, not {actions}. Use model=mlp.")
    _refuse_if(
        isinstance(algo, LagrangianSettings) and not limits_of(env, algo.cost_limits),
        "algo=ppo_lag needs a cost to limit. Set algo.cost_limits.NAME=LIMIT (NAME is 'cost' for info[\"cost\"]).",
    )
    if isinstance(algo, GRPOSettings):
        _refuse_if(
            algo.group_size == "all" and not (one_choice and algo.groups == "branch"),
            "algo.group_size=all needs algo.groups=branch and a Discrete action space. Give a number instead.",
        )
        _refuse_if(
            algo.groups == "branch" and algo.continuation not in ("policy", *baselines_of(env)),
            f"This environment has no {algo.continuation} to continue with. Use algo.continuation=policy"
            + (", or give env.noop_action." if algo.continuation == "noop" else "."),
        )
    if isinstance(algo, SB3Settings):
        _require_sb3_fit(config, env)


def _require_sb3_fit(config: RunConfig, env: BatchEnv) -> None:
    name, layout, trainer = config.algo.name, env.layout, config.trainer
    maskable = name == "sb3_maskable"
    kind = "mlp" if maskable else "lstm"
    for problem, lack in [
        (config.model.kind != kind, f"any model but model={kind}"),
        (len(layout.agents) > 1, "several agents"),
        (maskable and layout.low, "continuous actions"),
        (layout.low and layout.choices, "actions that mix choices with continuous values"),
        (trainer.devices != 1 or trainer.num_nodes != 1, "several devices"),
        (trainer.precision != "32-true", "mixed precision"),
        (config.init_from, "init_from"),
    ]:
        _refuse_if(problem, f"algo={name} does not support {lack}. Use algo=ppo.")


def _refuse_if(problem: object, message: str) -> None:
    if problem:
        raise UsageError(message)
