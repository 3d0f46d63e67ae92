"""Refuse a combination that cannot work, before a model is loaded or a folder is made."""

from opsarena.algos.settings import GRPOSettings, LagrangianSettings, SB3Settings, SFTSettings
from opsarena.envs.baselines import baselines_of
from opsarena.envs.batch import BatchEnv
from opsarena.envs.limits import limits_of
from opsarena.errors import UsageError
from opsarena.training.config import OWN_LOOPS, RunConfig


def require_compatible(config: RunConfig, env: BatchEnv) -> None:
    algo, model, layout = config.algo, config.model, env.layout
    free_text = model.kind == "language" and model.decoding == "free"

    _refuse_if(not (config.total_steps or config.max_minutes or algo.name == "sft"), "Set total_steps or max_minutes.")
    _refuse_if(
        model.kind != "language" and any(codec.has_text for codec in env.spaces.codecs),
        "Text observations need a language model, such as model=smollm2_135m.",
    )
    _refuse_if(
        free_text and env.noop is None,
        "model.decoding=free needs something to play for a reply that makes no sense. Give env.noop_action.",
    )
    _refuse_if(
        isinstance(algo, LagrangianSettings) and not limits_of(env, algo.cost_limits),
        "algo=ppo_lag needs a cost to limit. Set algo.cost_limits.NAME=LIMIT (NAME is 'cost' for info[\"cost\"]).",
    )
    _refuse_if(
        getattr(config.env, "vectorised", False) and not (algo.name in ("ppo", "ppo_lag") and algo.rollout_steps),
        "env.vectorised needs algo=ppo or ppo_lag, with a number of algo.rollout_steps.",
    )
    if isinstance(algo, GRPOSettings):
        _refuse_if(
            algo.group_size == "all" and (free_text or not layout.one_choice or algo.groups != "branch"),
            "algo.group_size=all needs algo.groups=branch, a Discrete action space and constrained replies. "
            "Give a number instead.",
        )
        _refuse_if(
            algo.groups == "branch" and algo.continuation not in ("policy", *baselines_of(env)),
            f"This environment has no {algo.continuation} to continue with. Use algo.continuation=policy"
            + (", or give env.noop_action." if algo.continuation == "noop" else "."),
        )
    if isinstance(algo, SFTSettings):
        _refuse_if(model.kind != "language", "algo=sft trains language models. Choose one, such as model=smollm2_135m.")
        _refuse_if(
            algo.teacher == "heuristic" and "heuristic" not in env.baselines(),
            "This environment has no heuristic to learn from. Set algo.teacher to a run or to a .jsonl file.",
        )
    if isinstance(algo, SB3Settings):
        _require_sb3_fit(config, env)
    if isinstance(algo, OWN_LOOPS):
        _refuse_if(
            (config.trainer.devices, config.trainer.num_nodes, config.trainer.precision) != (1, 1, "32-true"),
            f"algo={algo.name} supports neither several devices nor trainer.precision. Use trainer=auto.",
        )
        _refuse_if(config.hub.checkpoints, f"algo={algo.name} keeps no checkpoints. Leave hub.checkpoints out.")


def _require_sb3_fit(config: RunConfig, env: BatchEnv) -> None:
    name, algo, layout = config.algo.name, config.algo, env.layout
    maskable = name == "sb3_maskable"
    kind = "mlp" if maskable else "lstm"
    for problem, lack in [
        (config.model.kind != kind, f"any model but model={kind}"),
        (len(layout.agents) > 1, "several agents"),
        (maskable and layout.low, "continuous actions"),
        (layout.low and layout.choices, "actions that mix choices with continuous values"),
        (algo.kl_penalty or algo.clip_high or algo.temperature != 1, "kl_penalty, clip_high or temperature"),
        (config.init_from, "init_from"),
    ]:
        _refuse_if(problem, f"algo={name} does not support {lack}. Use algo=ppo.")


def _refuse_if(problem: object, message: str) -> None:
    if problem:
        raise UsageError(message)
