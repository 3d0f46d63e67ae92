"""Print the parameters of Cloud Arena's heuristic and blind rule."""

from itertools import permutations

from benchmarks.tuning import mean_score
from opsarena.simulators.cloud import Cloud
from opsarena.simulators.cloud.baselines import Thresholds, by_preference, triage
from opsarena.simulators.cloud.state import VERBS
from opsarena.simulators.tuning import coordinate_search

GRID = {
    "lookahead": [0.0, 2.0, 5.0, 10.0],
    "spike_weight": [0.0, 0.5, 1.0],
    "park_above": [1.0, 1.5, 2.0, 3.0, 9.0],
    "downsize_below": [0.25, 0.3, 0.35, 0.4, 0.45, 0.5],
    "upsize_above": [0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 1.0, 1.1],
    "overload_worth": [0.5, 1.0, 1.5, 2.0, 3.0, 5.0],
    "finding_worth": [0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 1.5],
    "least_gain": [0.0, 0.2, 0.4, 0.8, 1.6],
}
START = Thresholds(5.0, 0.5, 0.4, 0.95, 1.0, 0.5, 9.0, 0.4)


def tune(task):
    env = Cloud(task, size=1000)

    def heuristic(thresholds):
        return mean_score(env, lambda seen: triage(seen.features, seen.mask, thresholds))

    def blind(verbs):
        return mean_score(env, lambda seen: by_preference(seen.mask, verbs, env.task.resources))

    orders = [order for length in range(4) for order in permutations(VERBS, length)]
    print(task, *coordinate_search(heuristic, START, GRID), max(orders, key=blind))


if __name__ == "__main__":
    for name in Cloud.tasks:
        tune(name)
