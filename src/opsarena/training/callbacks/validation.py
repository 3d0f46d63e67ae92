"""Periodic validation, which draws the learning curve and chooses `best/`."""

import logging
import math
from collections.abc import Callable
from typing import Any

from lightning import Callback, Trainer

from opsarena import ranks
from opsarena.algos.progress import Metrics, Progress
from opsarena.envs.episode_stats import Episodes
from opsarena.envs.limits import excess
from opsarena.evaluation.evaluator import Evaluator
from opsarena.evaluation.results import known_means, measure_of
from opsarena.evaluation.statistics import interval
from opsarena.policies.base import Policy

log = logging.getLogger(__name__)


class Validation(Callback):
    """At the start, and at the end of each epoch. The ranks share the episodes, and all reach the same verdict."""

    def __init__(self, evaluator: Evaluator, keep_best: Callable[[], None]) -> None:
        self.evaluator, self.keep_best = evaluator, keep_best
        players = {} if ranks.index() else evaluator.baselines
        played = {name: evaluator.play(players[name]) for name in players if name not in ("planner", "oracle")}
        self._played = ranks.from_first(played)
        self.measure = measure_of(*self._played.values())
        self.curve: list[dict[str, float]] = []
        self.best = [-math.inf, -math.inf]

    @property
    def baselines(self) -> dict[str, float]:
        return {name: float(episodes[self.measure].mean()) for name, episodes in self._played.items()}

    def on_train_start(self, trainer: Trainer, algorithm: Any) -> None:
        if not algorithm.progress.iterations:
            self.on_train_epoch_end(trainer, algorithm)

    def on_train_epoch_end(self, trainer: Trainer, algorithm: Any) -> None:
        algorithm.report(self.run(algorithm.policy, algorithm.progress))

    def run(self, policy: Policy, progress: Progress) -> Metrics:
        episodes = self.evaluator.play_policy(policy)
        if self.measure == "score" and measure_of(episodes) != "score":
            if self.curve:
                log.warning("An episode had no score. The learning curve and best/ start again, and go by return.")
            self.measure, self.curve, self.best = "return", [], [-math.inf, -math.inf]
        point = interval(episodes[self.measure], episodes.get("block"))
        self.curve.append({"env_steps": progress.env_steps, **point})  # type: ignore[dict-item]
        rank = [-_total_excess(episodes, progress.cost_limits), point["mean"]]  # meeting the limits comes first
        if rank > self.best:
            self.best = rank
            self.keep_best()
        shown = {name: column for name, column in episodes.items() if name in ("return", self.measure) or "/" in name}
        metrics = known_means(shown) | {"low": point["low"], "high": point["high"]}
        metrics |= {f"baselines/{name}": level for name, level in self.baselines.items()}
        return {f"validation/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"curve": self.curve, "best": self.best, "measure": self.measure}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.curve, self.best, self.measure = state["curve"], state["best"], state.get("measure", self.measure)


def _total_excess(episodes: Episodes, limits: dict[str, float]) -> float:
    costs = {name: float(episodes[key].mean()) for name in limits if (key := f"costs/{name}") in episodes}
    return sum(max(0.0, excess(cost, limits[name])) for name, cost in costs.items())
