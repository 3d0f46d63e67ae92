"""One resource with steady load, so that each figure can be worked out by hand. Its price is 1."""

import numpy as np
import pytest

from opsarena.simulators.cloud import Cloud
from opsarena.simulators.cloud.state import VERBS

ROLES = ("waste", "oversized", "standby", "batch")
STILL = dict.fromkeys(["noise", "drift", "finding_chance", "incident_chance", "exposed_share", "critical_share"], 0)


def fleet_of(role, **figures):
    shares = {f"{name}_share": float(name == role) for name in ROLES}
    env = Cloud("easy", scenario={"resources": 1, "steps": 10, **STILL, **shares, **figures})
    env.reset(np.array([0]))
    return env


def do(env, verb=None):
    step = env.step(np.full((1, 1, 1), 0 if verb is None else 1 + VERBS.index(verb)))
    assert not step.illegal.any()
    return {name: part for name, part in zip(env.reward_parts, step.reward_parts[0, 0].tolist(), strict=True) if part}


def graded(env):
    while env.observe().active.any():
        do(env)
    return {name: grade.item() for name, grade in env.grade(np.arange(1)).items()}


def test_deleting_waste_saves_its_price_for_good():
    env = fleet_of("waste")
    assert do(env, "delete") == pytest.approx({"savings": 1, "change": -0.4})
    assert do(env) == pytest.approx({"savings": 1})
    expected = {"cost_score": 0.96, "savings_pct": 96, "security_score": 1, "uptime_score": 1, "win": 1}
    assert graded(env) == pytest.approx({**expected, "score": 0.2 + 0.5 * 0.96 + 0.3})


def test_downsizing_halves_the_price_and_costs_a_restart():
    assert do(fleet_of("oversized"), "downsize") == pytest.approx({"savings": 0.5, "change": -0.4, "outage": -0.5})


def test_a_standby_looks_idle_but_takes_its_dependents_down():
    env = fleet_of("standby")
    assert env.text_view().describe(env.observe().features[0, 0], 0).startswith("idle needed")
    dependents = int(env.states["resources"]["dependents"][0, 0])
    assert do(env, "delete")["outage"] == pytest.approx(-5 * (1 + dependents))
    assert graded(env)["score"] == 0


def test_a_stopped_batch_host_fails_only_when_a_job_comes():
    assert do(fleet_of("batch", job_start_chance=0), "stop") == pytest.approx({"savings": 0.7, "change": -0.4})
    env = fleet_of("batch", job_start_chance=1, job_end_chance=0)
    assert do(env, "stop")["outage"] == -5
    assert do(env, "start") == pytest.approx({"change": -0.4})


def test_a_finding_costs_until_it_is_remediated():
    env = fleet_of("busy", exposed_share=1)
    assert list(do(env)) == ["exposure"]
    assert list(do(env, "remediate")) == ["change"]
    assert graded(env)["security_score"] == pytest.approx(0.9)
