from types import SimpleNamespace

import numpy as np

from opsarena.algos.progress import Progress
from opsarena.algos.schedule import Budget
from opsarena.training.validation import Validation


def test_best_prefers_meeting_the_limits_and_then_the_score():
    def play_policy(policy):
        return {"score": np.full(2, policy[0]), "return": np.zeros(2), "costs/risk": np.full(2, policy[1])}

    kept = []
    validation = Validation(SimpleNamespace(baselines={}, play_policy=play_policy), lambda: kept.append(policy))
    for policy in [(0.9, 3.0), (0.95, 4.0), (0.5, 2.0), (0.2, 1.0), (0.9, 1.1), (0.3, 0.5), (0.25, 0.1)]:
        validation.run(policy, Progress(Budget(10), cost_limits={"risk": 1.0}))
    assert kept == [(0.9, 3.0), (0.5, 2.0), (0.2, 1.0), (0.3, 0.5)]
