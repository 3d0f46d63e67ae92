"""What the trial of an outside environment means for a run: warnings, and names that can never come up."""

import logging
from collections.abc import Collection, Mapping
from difflib import get_close_matches

import numpy as np

from opsarena.envs.batch import BatchEnv
from opsarena.envs.limits import require_costs
from opsarena.envs.players import user_player
from opsarena.envs.settings import EnvSettings
from opsarena.envs.text.batch import AnyBatch
from opsarena.envs.text.settings import OutsideSettings
from opsarena.envs.trial import IGNORES_SEED, costs_of
from opsarena.errors import UsageError

log = logging.getLogger(__name__)


def check_trial(
    settings: EnvSettings,
    env: AnyBatch,
    limits: Mapping[str, float | None],
    baselines: Mapping[str, str],
    monitored: Collection[str] = (),
    penalised: Collection[str] = (),
) -> None:
    """`monitored` are the metrics that callbacks watch, and `penalised` the costs that training pays for."""
    require_costs(env, penalised)
    if not isinstance(settings, OutsideSettings):
        return
    findings, label = settings.findings, settings.label
    named = {name: f"algo.cost_limits.{name}" for name, limit in limits.items() if limit is not None}
    named |= {name: f"algo.cost_penalties.{name}" for name in penalised}
    named |= {metric.partition("/costs/")[2]: f"monitor={metric}" for metric in monitored if "/costs/" in metric}
    _check_costs(settings, named, accounted_for={*limits, *penalised})
    if isinstance(env, BatchEnv):
        if findings.never_scored and "validation/score" in monitored:
            raise UsageError(f'{label} ends its episodes with no info["score"]. Use monitor=validation/return.')
        for reference in baselines.values():
            user_player(env, reference)(env, np.random.default_rng(0))(findings.opening)
    if findings.unpaired:
        remedy = "Draw all its randomness from the seed" * (findings.unpaired == IGNORES_SEED) or "Clear all its state"
        log.warning(
            "In %s, %s. So results are unpaired, and an episode cannot be forked or resumed. %s in reset().",
            *(label, findings.unpaired, remedy),
        )
    if findings.shares_state:
        log.warning(
            "Instances of %s share state, so episodes side by side disturb one another. Tests play one at a time, but "
            "training does not unless algo.envs=1. Keep all state on the instance, and not on its class or module.",
            label,
        )
    if findings.one_episode:
        log.warning(
            "In a short trial, the seed made no difference to %s, so its test episodes may repeat those of training. "
            "If it is meant to vary, draw from the seed given to reset().",
            label,
        )


def _check_costs(settings: OutsideSettings, named: Mapping[str, str], accounted_for: Collection[str]) -> None:
    """A cost may be reported only when it is incurred, so a name is refused only where another was surely meant."""
    reported = costs_of(settings, named)
    others = {name.lower(): name for name in sorted(reported) if name not in accounted_for}
    for name, key in named.items():
        if name in reported:
            continue
        if meant := get_close_matches(name.lower(), others, n=1) or list(others.keys() & {"cost"}):
            raise UsageError(
                f"{key}: {settings.label} reports no cost named '{name}'. Did you mean '{others[meant[0]]}'?\n"
                f"If '{name}' is only rare, add +algo.cost_limits.{others[meant[0]]}=null."
            )
        log.warning(
            "%s: random play of %s met no cost named '%s', so this may have no effect. It met: %s.",
            *(key, settings.label, name, ", ".join(sorted(reported)) or "none"),
        )
