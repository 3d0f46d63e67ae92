import csv
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console
from scipy import stats

from opsarena.evaluation.results import compare, write_results
from opsarena.evaluation.statistics import interval
from opsarena.report.table import comparison_table


def episodes(returns, **columns):
    ones = np.ones(len(returns))
    return {"return": returns, "length": ones, "decisions": ones, "illegal": 0 * ones, **columns}


def test_the_interval_is_close_to_students_on_normal_data():
    values = np.random.default_rng(0).normal(size=400)
    ours, theirs = interval(values), stats.ttest_1samp(values, 0).confidence_interval()
    assert (ours["low"], ours["high"]) == pytest.approx(theirs, abs=0.01)


@pytest.mark.parametrize("successes", [0, 3, 50])
def test_successes_and_failures_get_wilsons_interval(successes):
    ours = compare({"trained": episodes(1.0 * (np.arange(50) < successes))})["policies"]["trained"]["return"]
    assert (ours["low"], ours["high"]) == pytest.approx(stats.binomtest(successes, 50).proportion_ci(method="wilson"))


def test_a_return_that_is_always_zero_among_others_is_no_proportion():
    result = compare({"trained": episodes(np.arange(9.0)), "noop": episodes(np.zeros(9))})
    assert result["policies"]["noop"]["return"] == {"mean": 0, "low": 0, "high": 0}


def test_unpaired_episodes_that_happen_to_agree_prove_nothing():
    luck = np.arange(-25.0, 26)
    lead = compare({"trained": episodes(luck + 1), "other": episodes(luck)}, paired=False)["versus"]["other"]
    assert (lead["low"], lead["high"]) == pytest.approx(stats.ttest_ind(luck + 1, luck).confidence_interval())


def test_pairing_finds_a_lead_that_the_separate_intervals_hide():
    luck = np.random.default_rng(0).normal(size=50) * 10
    result = compare({"trained": episodes(luck + 1), "other": episodes(luck)})
    assert result["policies"]["trained"]["return"]["low"] < result["policies"]["other"]["return"]["mean"]
    assert result["versus"] == {"other": pytest.approx({"mean": 1, "low": 1, "high": 1})}


def test_the_lead_is_in_score_only_if_every_episode_has_one():
    ones = np.ones(2)
    graded, partly = episodes(ones, score=ones), episodes(ones, score=np.array([1, np.nan]))
    assert compare({"trained": graded, "other": graded})["measure"] == "score"
    assert compare({"trained": graded, "other": partly})["measure"] == "return"


def test_names_stay_text():
    name = "=1+1 [red]x[/red]"
    played = {name: episodes(np.ones(2))}
    result = {"env": "[bold]e", "episodes": 2, "mode": "greedy", **compare(played)}
    console = Console(record=True, width=200)
    console.print(comparison_table(result))
    assert name in console.export_text()
    write_results(Path(), result, played)
    assert next(csv.DictReader(Path("episodes.csv").read_text().splitlines()))["policy"] == f"'{name}"
