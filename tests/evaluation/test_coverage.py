"""A quick share of `benchmarks/coverage.py`. Each bound allows for 2.5 standard errors of the simulation."""

import runpy

import pytest

from opsarena.evaluation.across_seeds import FEWEST_RUNS
from support.runs import ROOT

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/coverage.py"))
CASES = [
    *((name, case, max(BENCHMARK["EPISODES"]), 3000) for name, case in BENCHMARK["OVER_EPISODES"].items()),
    *(
        (f"{name}: {statistic}", case, FEWEST_RUNS[statistic], 800)
        for statistic, cases in BENCHMARK["ACROSS_SEEDS"].items()
        for name, case in cases.items()
    ),
]


@pytest.mark.parametrize(
    ("case", "size", "simulations"), [pytest.param(*rest, id=name) for name, *rest in CASES if "hard" not in name]
)
def test_an_interval_holds_the_truth_93_to_97_percent_of_the_time(case, size, simulations):
    slack = 2.5 * (0.95 * 0.05 / simulations) ** 0.5
    assert 0.93 - slack <= BENCHMARK["coverage"](case, size, simulations) <= 0.97 + slack
